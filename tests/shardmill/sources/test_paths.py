"""Each row counts once, whatever links and leftovers lie in a folder."""

import pytest

from shardmill.errors import SpecError
from shardmill.sources.paths import named_splits
from tests.support.data.reading import read, saved
from tests.support.runs.building import build
from tests.support.waiting import listening

X = {"x": "number"}


def test_links_to_a_file_or_a_folder_add_no_rows(tmp_path):
    first = saved(tmp_path, "x\n1\n", "data/march/a.csv")
    saved(tmp_path, "x\n2\n", "data/march/b.csv")
    (tmp_path / "data/0.csv").symlink_to(first)
    (tmp_path / "data/march/hard.csv").hardlink_to(first)
    (tmp_path / "data/latest").symlink_to("march")
    (tmp_path / "data/march/up").symlink_to("..")
    assert read(tmp_path / "data", X).columns == {"x": [1, 2]}


def test_two_sources_cannot_share_a_file_through_a_link(tmp_path):
    (tmp_path / "b.csv").symlink_to(saved(tmp_path, "x\n1\n", "a.csv"))
    with pytest.raises(SpecError, match=r"b.csv is matched twice \(once as a.csv\)"):
        build(tmp_path, {"sources": [{"path": "a.csv"}, {"path": "b.csv"}], "features": X})


def test_a_wildcard_does_not_lead_into_unfinished_output(tmp_path):
    saved(tmp_path, "x\n1\n", "_out/day/a.csv")
    saved(tmp_path, "x\n2\n", "_out/_temporary/a.csv")
    assert read({"path": f"{tmp_path}/_out/*/*.csv"}, X).columns == {"x": [1]}
    assert read({"path": f"{tmp_path}/_out/_temp*/*.csv"}, X).columns == {"x": [2]}


def test_names_tell_splits_only_by_whole_words():
    names = ["train/d/train-0.csv", "train/d/valid/0.csv", "train/d/x_test.csv", "train/d/contest.csv"]
    assert named_splits(names) == {"train": names[:1], "eval": names[1:2], "test": names[2:3]}
    assert named_splits(["latest.csv", "test.csv"]) == {}


def test_training_on_a_test_file_gets_a_warning(tmp_path):
    for number, name in enumerate(["train.csv", "test.csv"]):
        saved(tmp_path, f"x\n{number}\n", name)
    with listening() as notes:
        build(tmp_path, {"sources": [{"path": "*.csv", "split": "train"}], "features": X}, "ingest")
    assert "held-out data, but trained on like the rest: 'test.csv'" in "".join(notes)
