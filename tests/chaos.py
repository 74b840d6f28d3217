"""Usage: python -m tests.chaos KILLS [FIRST]

Kills a run, or its worker, at seeded random moments. Each time, the next run must end with the shards and
metrics of a clean run, and the published model must load. FIRST starts at that kill, to repeat a failure.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.support.runs.commands import SHARDMILL, SPEC, make_project, run_spec, write_part

# The lookups are a part of ingest, and get kills of their own.
STAGES = ["ingest", "lookup", "validate", "analyze", "materialize", "train", "evaluate", "publish"]
WITH_TABLES = """  size: {type: number, from: cities}
  usual: {type: number, from: sales, column: price, aggregate: mean, over: 1h}
derive: {sold: &time "to_timestamp(price * 600)"}
time: sold
tables:
  cities: {sources: {path: cities.csv}, key: city}
  sales: {sources: {path: data/*.csv}, derive: {sold: *time}, key: city, time: sold}
train: {checkpoint_every: 10, epochs: 3"""


def result_of(done):
    assert done.returncode == 0, done.stderr
    folder = Path(done.summary["dataset"])
    shards = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/part-*")}
    return shards, done.summary["metrics"]


def check_published(project):
    import tensorflow as tf

    home = project / ".shardmill/specs/shop"
    pointed = home / "models" / str(json.loads((home / "published.json").read_text())["version"])
    # TensorFlow Serving takes the highest number, whatever the pointer says.
    for folder in {pointed, max(home.glob("models/[0-9]*"), key=lambda path: int(path.name))}:
        model = tf.saved_model.load(str(folder))
        numbers = dict.fromkeys(["price", "size", "usual"], tf.constant([1.0], tf.float64))
        answer = model.signatures["serving_default"](city=tf.constant(["Lima"]), **numbers)
        assert answer["prediction"].numpy().tolist() == [b"yes"]


def started(project, env):
    command = [SHARDMILL, "run", "pipeline.yaml", "--set", "stages.train.retries=1"]
    return subprocess.Popen(command, cwd=project, env=env, stderr=subprocess.DEVNULL)


def wait_for_stage(process, project, stage):
    """Until the stage has begun its own work, imports aside. Returns when that was."""
    store = project / ".shardmill"
    pattern = {"materialize": "shards/*", "publish": "evaluate/*/artifact.json"}.get(stage, f"{stage}/*")
    known = set(store.glob(pattern))
    while process.poll() is None and set(store.glob(pattern)) == known:
        time.sleep(0.002)
    return time.monotonic()


def kill_during(stage, delay, victim, project, env):
    """Who was killed, or None if the run had ended by then."""
    process = started(project, env)
    wait_for_stage(process, project, stage)
    time.sleep(delay)
    killed = None
    with contextlib.suppress(psutil.NoSuchProcess):
        workers = [
            each for each in psutil.Process(process.pid).children() if "worker_main" in str(each.cmdline())
        ]
        if victim == "worker" and workers:
            workers[0].kill()
            killed = "worker"
        else:
            process.kill()
    return "run" if process.wait() == -signal.SIGKILL else killed


def chaos(folder, env, kills, first=1):
    """Yields a line for each kill that was survived."""
    # Yesterday's run has published a model, and today there is more data.
    base = make_project(folder / "base", spec=SPEC.replace("train: {epochs: 2", WITH_TABLES))
    (base / "cities.csv").write_text("city,size\nOslo,0.7\nLima,10\n")
    result_of(run_spec(base, env=env))
    for part in range(2, 8):
        write_part(base / f"data/part-{part:02}.csv", part, rows=2000)

    clean = Path(shutil.copytree(base, folder / "clean"))
    process = started(clean, env)
    starts = [wait_for_stage(process, clean, stage) for stage in STAGES]
    process.wait()
    lengths = dict(zip(STAGES, np.diff([*starts, time.monotonic()]), strict=True))
    expected = result_of(run_spec(clean, env=env))

    for number in range(first, kills + 1):
        rng, stage = random.Random(number), STAGES[(5 * number + 4) % len(STAGES)]
        # Squared, because a stage's work comes first, and the next one's imports after it.
        delay, victim = rng.random() ** 2 * lengths[stage], rng.choice(["run", "worker"])
        project = Path(shutil.copytree(base, folder / "victim"))
        while not (killed := kill_during(stage, delay, victim, project, env)):
            delay /= 2
            shutil.rmtree(project)
            shutil.copytree(base, project)
        check_published(project)
        assert result_of(run_spec(project, env=env)) == expected
        check_published(project)
        shutil.rmtree(project)
        yield f"{number}: killed the {killed} {delay:.2f} s into {stage}; recovered"


if __name__ == "__main__":
    from tests.support.servers.prefect_server import isolated_environment, serving

    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(isolated_environment(Path(scratch))) as environment,
    ):
        for line in chaos(Path(scratch), environment, *map(int, sys.argv[1:])):
            print(line, flush=True)
