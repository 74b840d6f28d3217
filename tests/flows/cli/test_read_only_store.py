"""Commands that only read, on a store that may not be written and whose folder has an awkward name."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from shardmill._flows.report.history import report_path
from shardmill.storage.locks import holding
from tests.support.runs.building import build
from tests.support.runs.commands import SHARDMILL, write_part

pytestmark = pytest.mark.training

STORE = "störe [1] 5%d #2 'a' *?"
SPEC = {
    "name": "shop",
    "store": STORE,
    "sources": [{"path": "data/*.csv"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
    "model": {"type": "linear"},
    "train": {"epochs": 1},
    "gate": [],
}
# Without these capabilities, root is bound by a file's mode like anybody else.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-fowner", "--inh-caps=-all"] * (os.geteuid() == 0)


def reading(run, *command):
    (scratch := run.spec.folder / "tmp").mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    line, environment["TMPDIR"] = [*UNPRIVILEGED, *command], str(scratch)
    return subprocess.run(
        line, cwd=run.spec.folder, env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if UNPRIVILEGED and not shutil.which("setpriv"):
        pytest.skip("root needs `setpriv` to give up its right to write")
    write_part((folder := tmp_path_factory.mktemp("project")) / "data/day.csv", 0)
    (folder / "pipeline.yaml").write_text(json.dumps(SPEC))
    run = build(folder, SPEC, "publish")
    (report := report_path(run.store.home, run.cache.run_name)).parent.mkdir()
    report.touch()
    run.store.lock.touch()
    subprocess.run(["chmod", "-R", "a-w", run.store.root], check=True)
    assert reading(run, "touch", run.store.home / "new").returncode == 1
    yield run
    subprocess.run(["chmod", "-R", "u+w", run.store.root], check=True)


def test_predict_scores_the_rows_and_leaves_no_log(run):
    done = reading(run, SHARDMILL, "predict", "pipeline.yaml", "data", "-o", "scores.parquet")
    assert done.returncode == 0 and "!" not in done.stderr, done.stderr
    assert len(pq.read_table(run.spec.folder / "scores.parquet")["prediction"].drop_null()) == 600
    assert not list(run.spec.folder.glob("tmp/*.log"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status", "--json"], '"published_model"'),
        (["report"], ".html"),
        (["verify"], "match their checksums"),
        (["gc", "--dry-run"], "Would free"),
        (["numpy", "arrays"], "Wrote 600 rows"),
    ],
)
def test_the_other_commands_that_only_read(run, arguments, words):
    done = reading(run, SHARDMILL, arguments[0], "pipeline.yaml", *arguments[1:])
    assert done.returncode == 0 and words in done.stdout + done.stderr, done.stderr


def test_a_dataset_is_read(run):
    batches = "shardmill.Dataset.open('pipeline.yaml').batches()"
    script = f"import shardmill; print(sum(len(each['label']) for each in {batches}))"
    assert reading(run, sys.executable, "-c", script).stdout == f"{run.summary['rows']['train']}\n"


def test_a_reader_still_respects_the_lock_of_a_run(run):
    run.store.lock.chmod(0o644)
    with holding(run.store.lock, "", shared=True):
        run.store.lock.chmod(0o444)
        done = reading(run, SHARDMILL, "gc", "pipeline.yaml", "--dry-run")
    assert done.returncode == 1 and "A run is using the store" in done.stderr


def test_verify_reports_damage_that_it_cannot_mark(run):
    files = [run.artifacts["analyze"].folder / "fitted.json", run.store.home / "models/1/saved_model.pb"]
    whole = {path: path.read_bytes() for path in files}
    try:
        for path, content in whole.items():
            path.chmod(0o644)
            path.write_bytes(content[::-1])
        done = reading(run, SHARDMILL, "verify", "pipeline.yaml")
    finally:
        for path, content in whole.items():
            path.write_bytes(content)
    assert done.returncode == 1 and "2 faults. Nothing was marked" in " ".join(done.stderr.split()), (
        done.stderr
    )
