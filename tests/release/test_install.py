"""The built wheel, run from a project that has `flows/` and `trainer/` packages of its own."""

import json
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import ROOT
from tests.support.runs.commands import SPEC, make_project

MODEL = """
import keras
from trainer.sizes import WIDTH

def build(inputs, info):
    hidden = keras.layers.Dense(WIDTH, activation="relu")(keras.layers.Reshape((1,))(inputs["price"]))
    return keras.layers.Dense(info.outputs)(hidden)
"""


def test_wheel_runs_the_main_job_with_no_prefect_server(tmp_path, prefect_home):
    source, environment = tmp_path / "source", tmp_path / "env"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "examples", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python, (wheel,) = environment / "bin/python", (source / "dist").glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", wheel],
        check=True,
    )
    # The dependencies are borrowed. The checkout is not: a folder named in a .pth file has its own ignored.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    project = make_project(tmp_path / "project", spec=SPEC + "model: {build: model.py:build}\ngate: []\n")
    for package in ("flows", "trainer"):
        (project / package).mkdir()
        (project / package / "__init__.py").write_text("")
    (project / "trainer/sizes.py").write_text("WIDTH = 4\n")
    (project / "model.py").write_text(MODEL)
    (project / "main.py").write_text(
        "import json, flows, trainer, shardmill\n"
        "print(json.dumps([shardmill.__file__, shardmill.run('pipeline.yaml')]))\n"
    )
    done = subprocess.run([python, "main.py"], cwd=project, env=prefect_home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    location, summary = json.loads(done.stdout)
    assert Path(location).is_relative_to(environment)
    assert Path(summary["published_model"], "saved_model.pb").is_file()
    assert "Traceback" not in done.stderr + Path(summary["log"]).read_text()
    # The temporary server had recorded every task's end before it was stopped.
    database = sqlite3.connect(Path(prefect_home["PREFECT_HOME"], "prefect.db"))
    newest = "SELECT id FROM flow_run ORDER BY created DESC LIMIT 1"
    states = database.execute(f"SELECT state_name FROM task_run WHERE flow_run_id = ({newest})").fetchall()
    assert states == [("Completed",)] * 7
    assert subprocess.run([environment / "bin/shardmill", "--version"], capture_output=True).returncode == 0
