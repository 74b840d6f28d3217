"""The code of the page on extending, applied to a copy of the source as the page says, and then used."""

import math
import random
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import shardmill
from tests.support import ROOT
from tests.support.manual import DOCS, blocks, prose
from tests.support.runs.commands import run_spec
from tests.support.runs.commands import shardmill as command

PAGE = DOCS / "extending.md"


def patched(text, diff):
    """Add each hunk's `+` lines at the one place where its other lines stand."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "\n" + "".join(line[1:] for line in lines if not line.startswith("+"))
        assert text.count(before) == 1, before
        text = text.replace(before, "\n" + "".join(line[1:] for line in lines))
    return text


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A copy of the source and the tests with the page's changes, laid out as an install is."""
    root = tmp_path_factory.mktemp("clone")
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in {**folders, "tests": "tests"}.items():
        shutil.copytree(
            ROOT / folder, root / package.replace(".", "/"), ignore=shutil.ignore_patterns("fixtures")
        )
    shutil.copy(ROOT / "pyproject.toml", root)
    for block in blocks(PAGE):
        if block.file:
            file, body = root / block.file, block.text.partition("\n")[2]
            assert file.exists() == (block.language == "diff")
            file.write_text(patched(file.read_text(), body) if file.exists() else body)
    return root


def write_days(path, seed, count):
    """Write rows as the page's spec reads them, and return them. Boats sail in a north wind, by day."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        wind, hour = round(rng.uniform(0, 360), 1), round(rng.uniform(0, 24), 1)
        sailed = math.cos(math.radians(wind)) - math.cos(hour * math.pi / 12) > 0
        rows.append(
            (
                wind if number % 50 else "",
                hour,
                rng.choice(["Zürich", "Zürich", "New York"]),
                "yes" if sailed else "no",
            )
        )
    path.parent.mkdir(exist_ok=True)
    lines = [("wind", "hour", "site", "sailed"), *rows]
    path.write_text("".join("{:<6}{:<6}{:<10}{:<6}\n".format(*line) for line in lines), encoding="utf-8")
    return rows


def waves(angle, full_turn):
    if angle == "":
        return [0, 0]
    return [math.sin(math.tau * angle / full_turn), math.cos(math.tau * angle / full_turn)]


def test_the_files_that_the_page_names_exist():
    named = re.findall(r"`((?:shardmill|flows|trainer|tests)/[\w/.]+)`", prose(PAGE))
    assert named
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_changes_apply_and_pass_the_linter(clone):
    changed = [block.file for block in blocks(PAGE) if (block.file or "").endswith(".py")]
    for check in (["check"], ["format", "--diff"]):
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *check, *changed], cwd=clone, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.training
def test_the_feature_type_passes_its_contract(clone):
    (line,) = [block.text for block in blocks(PAGE) if block.text.startswith("python -m pytest")]
    done = subprocess.run([sys.executable, *line.split()[1:]], cwd=clone, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout  # it is 5 if no test was selected


@pytest.mark.training
def test_a_spec_with_both_trains_a_model_that_takes_raw_angles(clone, server, tmp_path):
    import keras

    environment = {**server, "PYTHONPATH": str(clone)}
    shutil.copy(clone / "pipeline.yaml", tmp_path)
    rows = write_days(tmp_path / "data" / "days.fwf", seed=0, count=2000)
    done = run_spec(tmp_path, env=environment)
    assert done.summary["outcome"] == "done", done.stderr

    # The shards hold every row once, as the sines and cosines that are worked out here.
    data = shardmill.Dataset.open(done.summary["dataset"])
    stored = [batch for split in ("train", "eval") for batch in data.batches(split)]
    found = np.vstack([np.column_stack([each["wind"], each["hour"], each["label"]]) for each in stored])
    expected = np.array(
        [[*waves(wind, 360), *waves(hour, 24), sailed == "yes"] for wind, hour, _, sailed in rows]
    )

    def in_order(table):
        return table[np.lexsort(table.astype(np.float32).round(3).T)]

    np.testing.assert_allclose(in_order(found), in_order(expected), atol=1e-6)

    # From raw cells, the published model answers as the trained network does from those same values.
    new = write_days(tmp_path / "new.fwf", seed=1, count=200)
    done_scoring = command(
        tmp_path, "predict", "pipeline.yaml", "new.fwf", "-o", "scores.parquet", env=environment
    )
    assert done_scoring.returncode == 0, done_scoring.stderr
    served = pq.read_table(tmp_path / "scores.parquet")["probability"].to_numpy()
    ids = {"Zürich": 2, "New York": 3}  # the commoner one comes first
    network = keras.saving.load_model(Path(done.summary["training"], "model.keras"))
    logits = network(
        {
            "wind": np.array([waves(row[0], 360) for row in new], np.float32),
            "hour": np.array([waves(row[1], 24) for row in new], np.float32),
            "site": np.array([ids[row[2]] for row in new], np.int32),
        }
    )
    np.testing.assert_allclose(served, 1 / (1 + np.exp(-np.ravel(logits))), atol=1e-5)
    assert roc_auc_score([row[3] == "yes" for row in new], served) > 0.95
