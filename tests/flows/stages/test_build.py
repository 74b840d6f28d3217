"""The stages as plain functions: what is cached, and what is refused."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.errors import DataError, SpecError
from tests.support.runs import building
from tests.support.runs.canned import canned
from tests.support.runs.commands import make_project, write_part

build = partial(building.build, execute=canned)

SPEC = {
    "sources": [{"path": "data/*.csv"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
}


def ran(run):
    return [stage for stage, result in run.results.items() if result.ran]


def test_every_row_is_accounted_for(tmp_path):
    make_project(tmp_path, parts=1)
    (tmp_path / "data/more.csv").write_text("price,city,bought\n1,Oslo,\nx,Lima,yes\n2,Oslo\n3,Pune,no\n")
    run = build(tmp_path, {**SPEC, "split": {"eval": 0.2, "test": 0.1}, "checks": {"max_rejected": 0.5}})
    rows, data = run.summary["rows"], shardmill.Dataset.open(run.summary["dataset"])
    assert (rows["read"], rows["rejected"], rows["unlabelled"]) == (604, 2, 1)
    stored = {
        split: sum(len(batch["label"]) for batch in data.batches(split))
        for split in ("train", "eval", "test")
    }
    assert stored == {split: rows[split] for split in stored} and sum(stored.values()) == 601
    rejects = [json.loads(line) for line in Path(run.summary["rejected"]).read_text().splitlines()]
    assert sorted(reject["place"] for reject in rejects) == ["line 3", "line 4"]


def test_a_big_file_in_pieces_keeps_its_order_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.sources.csv.source.PIECE_BYTES", 2000)
    (tmp_path / "big.csv").write_text("x,note\n" + "".join(f'{n},"a\nb"\n' for n in range(3000)))
    spec = {
        "sources": [{"path": "big.csv", "split": "train"}],
        "features": {"x": {"type": "number", "scale": "none"}},
    }
    run = build(tmp_path, {**spec, "dataset": {"shards_per_partition": 7}})
    assert len(list(run.store.root.glob("ingest/*/*.arrow"))) > 10
    assert len(list(Path(run.summary["dataset"]).glob("train/*.tfrecord"))) == 7
    batches = shardmill.Dataset.open(run.summary["dataset"]).batches("train")
    assert np.concatenate([batch["x"] for batch in batches]).tolist() == list(range(3000))


def test_a_spec_without_label_or_eval_rows_ends_at_materialize(tmp_path):
    make_project(tmp_path, parts=1)
    spec = {**SPEC, "sources": [{"path": "data/*.csv", "split": "train"}]}
    assert ran(build(tmp_path, spec, until=None))[-1] == "materialize"
    with pytest.raises(SpecError, match="no rows go to the eval split"):
        build(tmp_path, spec, until="train")


def test_a_column_that_only_a_new_file_lacks_is_bad_data(tmp_path):
    build(make_project(tmp_path), SPEC, until="ingest")
    (tmp_path / "data/late.csv").write_text("cost,city,bought\n1,Oslo,no\n")
    with pytest.raises(DataError, match="late.csv has no column 'price'"):
        build(tmp_path, SPEC, until="ingest")


def test_a_worker_error_keeps_its_kind_and_finishes_nothing(tmp_path):
    write_part(tmp_path / "data/a.csv", 0)
    with (tmp_path / "data/a.csv").open("a") as file:
        file.write('1,"Oslo,no\n2,Lima,yes\n')
    with pytest.raises(DataError, match="a.csv, line 602: a quote opens"):
        build(tmp_path, SPEC)
    assert not list(tmp_path.rglob("artifact.json"))


def test_a_file_in_two_sources_is_refused(tmp_path):
    sources = [{"path": "data/*.csv"}, {"path": "data/part-01.csv", "split": "test"}]
    with pytest.raises(SpecError, match="part-01.csv is matched twice"):
        build(make_project(tmp_path), {**SPEC, "sources": sources})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("price,city,bought\n", "hold no rows"),
        ("", "hold no rows"),
        ("price,city,bought\n1,a,\n", "1 unlabelled"),
    ],
)
def test_nothing_to_train_on(tmp_path, text, words):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=words):
        build(tmp_path, {**SPEC, "sources": [{"path": "a.csv"}]})
