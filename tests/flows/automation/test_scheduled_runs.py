"""What `shardmill schedule` hands down to its runs."""

import os

import pytest

from shardmill._flows.automation.scheduled_runs import all_overrides, hand_down, identify
from shardmill.spec.load import load_spec
from tests.support.runs.commands import SPEC


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The path of a spec that is being served, with two overrides."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    path, overrides = tmp_path / "pipeline.yaml", {"train.epochs": 3, "schedule.notify": "slack-webhook/team"}
    path.write_text(SPEC)
    hand_down(path, load_spec(path, overrides), overrides)
    return path


def test_a_runs_own_overrides_come_last(served):
    found = all_overrides(str(served), {"train": {}, "train.epochs": 5})
    assert list(found.items()) == [
        ("schedule.notify", "slack-webhook/team"),
        ("train", {}),
        ("train.epochs", 5),
    ]
    assert all_overrides("another.yaml", None) == {}


def test_a_spec_is_identified_even_when_it_cannot_be_loaded(served):
    def identity(path, overrides=None):
        found = identify({"spec": str(path), "overrides": overrides})
        return found.name, found.notify

    assert identity(served, {"name": "stall"}) == ("stall", "slack-webhook/team")
    assert identity(served, {"no_such_key": 1}) == ("shop", "slack-webhook/team")
    served.write_text("name: [")
    assert identity(served) == ("shop", "slack-webhook/team")
    assert identity(served.with_name("absent.yaml")) == ("absent.yaml", None)
