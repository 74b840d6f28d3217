"""`shardmill run` against a real Prefect server."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.support.runs.commands import SPEC, make_project, run_spec, shardmill

STAGES = ["ingest", "validate", "analyze", "materialize", "train", "evaluate", "publish"]


def task_runs(server, count):
    """The newest flow run and its task runs, once the server has recorded `count` of them as ended."""
    with httpx.Client(base_url=server["PREFECT_API_URL"], trust_env=False) as api:
        (flow_run,) = api.post("/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()
        for _ in range(300):
            runs = api.post(
                "/task_runs/filter", json={"flow_runs": {"id": {"any_": [flow_run["id"]]}}}
            ).json()
            if sum(run["state_type"] in ("COMPLETED", "FAILED") for run in runs) == count:
                return flow_run, {run["name"]: run for run in runs}
            time.sleep(0.1)
    raise AssertionError(f"the server recorded {runs}")


@pytest.fixture(scope="module")
def first(tmp_path_factory, server):
    folder = make_project(tmp_path_factory.mktemp("shop"))
    done = run_spec(folder, env=server)
    assert done.returncode == 0, done.stderr
    done.folder, done.recorded = folder, task_runs(server, 7)
    return done


@pytest.fixture
def project(first, tmp_path):
    """A copy of the finished project, store and all."""
    return Path(shutil.copytree(first.folder, tmp_path / "moved"))


def test_first_run_makes_everything(first):
    summary = first.summary
    assert (summary["version"], summary["outcome"], summary["error"]) == (1, "done", None)
    assert first.statuses == dict.fromkeys(STAGES, "ran")
    assert summary["stages"]["ingest"]["partitions_ran"] == 2
    rows = dict(summary["rows"])
    assert rows.pop("read") == sum(rows.values()) == 1200
    assert summary["metrics"]["auc"] > 0.9
    for key in ("rejected", "transform", "dataset", "model", "published_model"):
        assert Path(summary[key]).is_absolute() and Path(summary[key]).exists()
    assert Path(summary["published_model"], "saved_model.pb").is_file()


def test_terminal_has_a_line_a_stage_and_no_library_noise(first):
    lines = first.stderr.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("✓")] == STAGES
    assert "on CPU" in first.stderr or "on GPU" in first.stderr
    assert not [
        line for line in lines if any(word in line for word in ("WARNING", "INFO", ".cc:", "apache_beam"))
    ]
    assert "apache_beam" in Path(first.summary["log"]).read_text()


def test_prefect_has_the_stages_as_a_chain(first):
    flow_run, runs = first.recorded
    assert (flow_run["name"], flow_run["state_name"]) == ("shop", "Completed")
    assert {name: run["state_name"] for name, run in runs.items()} == dict.fromkeys(STAGES, "Completed")
    for before, stage in itertools.pairwise(STAGES):
        assert [link["id"] for link in runs[stage]["task_inputs"]["after"]] == [runs[before]["id"]]


def test_second_run_is_cached_also_in_prefect(first, project, server):
    again = run_spec(project, env=server)
    assert (again.returncode, again.summary["outcome"]) == (0, "unchanged")
    assert again.summary["metrics"] == first.summary["metrics"]
    assert {run["state_name"] for run in task_runs(server, 7)[1].values()} == {"Cached"}


def test_cached_python_run_loads_no_heavy_library(project, server):
    script = (
        "import json, sys, shardmill;"
        "outcome = shardmill.run('pipeline.yaml', until='materialize')['outcome'];"
        "rows = shardmill.Dataset.open('pipeline.yaml').num_rows('train');"
        "heavy = {'tensorflow', 'keras', 'apache_beam'} & set(sys.modules);"
        "print(json.dumps([outcome, rows > 900, sorted(heavy)]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=project, env=server, capture_output=True, text=True
    )
    assert json.loads(done.stdout) == ["unchanged", True, []], done.stderr


def test_changing_epochs_starts_at_train(project, server):
    done = run_spec(project, "--set", "train.epochs=1", "--set", "gate=[]", env=server)
    assert [stage for stage, status in done.statuses.items() if status == "ran"] == STAGES[4:]
    assert Path(done.summary["published_model"]).name == "2"


def test_force_and_until(project, server):
    done = run_spec(project, "--force", "materialize", "--until", "materialize", env=server)
    assert done.statuses == {
        "ingest": "cached",
        "validate": "cached",
        "analyze": "cached",
        "materialize": "ran",
    }
    assert "model" not in done.summary and "metrics" not in done.summary


def test_failed_gate_exits_4_and_keeps_the_published_model(project, server):
    pointer = project / ".shardmill/specs/shop/published.json"
    before = pointer.read_bytes()
    done = run_spec(project, "--set", "gate=[{metric: auc, min: 0.9999}]", env=server)
    assert (done.returncode, done.summary["outcome"]) == (4, "not_published")
    assert "below the gate's 0.9999" in done.summary["error"]
    assert pointer.read_bytes() == before


def test_too_many_rejects_exit_3_before_training_and_without_a_retry(project, server):
    (project / "data/part-02.csv").write_text("price,city,bought\n1,Oslo,no\ncheap,Lima,yes\n")
    done = run_spec(project, env=server)
    assert (done.returncode, done.summary["outcome"]) == (3, "data_refused")
    assert done.statuses == {"ingest": "ran", "validate": "failed"}
    for part in ("data/part-02.csv", "line 3", "'price'", "'cheap'", "max_rejected"):
        assert part in done.stderr
    (reject,) = map(json.loads, Path(done.summary["rejected"]).read_text().splitlines())
    assert (reject["partition"], reject["place"], reject["value"]) == ("data/part-02.csv", "line 3", "cheap")
    validate = task_runs(server, 2)[1]["validate"]
    assert (validate["state_name"], validate["run_count"]) == ("Failed", 1)


def test_misspelt_column_exits_2_with_the_near_name(tmp_path, server):
    done = run_spec(make_project(tmp_path, spec=SPEC.replace("price:", "prize:")), env=server)
    assert (done.returncode, done.summary["outcome"]) == (2, "bad_spec")
    assert "no column 'prize'. Did you mean 'price'?" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "train.epoch=3"], "Did you mean 'epochs'?"),
        (["--set", "train"], "KEY=VALUE"),
        (["--until", "materialise"], "Did you mean 'materialize'?"),
        (["--until", "train", "--set", "label=null"], "the spec has no label"),
        (["--until", "ingest", "--force", "train"], "this run ends at ingest"),
        (["--set", "model.build=net.py:build"], "there is no file"),
        (["--nonsense"], "unrecognized arguments"),
    ],
)
def test_bad_request_exits_2_with_json(tmp_path, server, arguments, words):
    done = run_spec(make_project(tmp_path), *arguments, env=server)
    assert (done.returncode, done.summary["outcome"], done.statuses) == (2, "bad_spec", {})
    assert words in done.summary["error"] and done.stderr.count(words) == 1


def test_without_json_standard_output_is_empty(tmp_path):
    done = shardmill(tmp_path, "run", "absent.yaml")
    assert (done.returncode, done.stdout) == (2, "")
    assert "absent.yaml" in done.stderr


@pytest.mark.server
def test_a_spec_may_be_a_dictionary_and_its_first_rows_a_frame(server, tmp_path):
    code = """
import pathlib, numpy, shardmill
sources = [{"path": pathlib.Path("rows.csv"), "split": "train"}]
tags = {"type": "category_list", "top_k": numpy.int64(5)}
features = {"id": "keep", "size": {"type": "number", "scale": "none"}, "tags": tags}
spec = {"name": "notebook", "sources": sources, "features": features}
assert shardmill.run(spec, overrides={"dataset.layout": "blocks"})["outcome"] == "done"
data = shardmill.Dataset.open(spec)
head = data.head(rows=2)
assert head[["id", "size"]].to_dict("list") == {"id": ["a", "b"], "size": [1, 2]}
assert [list(each) for each in head["tags_mask"]] == [[True, True], [True, False]]
assert len(data.head()) == 3 and list(data.head("eval")) == list(head) and data.head(rows=0).empty
try:
    shardmill.run(spec | {"featurs": {}})
except shardmill.ShardmillError as error:
    assert error.summary["outcome"] == "bad_spec" and "Did you mean 'features'" in str(error)
    print("refused")
"""
    (tmp_path / "rows.csv").write_text('id,size,tags\na,1,"[1, 2]"\nb,2,[1]\nc,3,\n')
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=server).strip() == b"refused"
    )
