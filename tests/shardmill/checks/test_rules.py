"""Declared rules, and what is wrong with a spec's `checks`."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.checks import validation
from shardmill.errors import SpecError
from shardmill.spec.load import load_spec, parse_yaml
from tests.support.runs.checking import Nights, kinds

FEATURES = {
    "price": "number",
    "city": "category",
    "at": {"type": "timestamp", "timezone": "Asia/Tokyo"},
    "sizes": "number_list",
    "tags": "category_list",
    "code": "keep",
}
LABEL = {"column": "bought", "task": "binary"}
ROWS = {
    "price": pa.array([0.1, 5, 900, None, 7], pa.float32()),
    "city": ["Oslo", "Lima", None, "Rome", "Oslo"],
    "at": ["2024-01-01 00:00", "2024-01-02 00:00", "2023-12-31 23:00", None, "2024-01-01 00:00"],
    "sizes": [[1, 2], [], [-1, -2], [3], [1]],
    "tags": [["a"], ["b", "z", "z"], [], ["a"], ["a"]],
    "code": [1, 2, None, 3, 1],
    "bought": [True, False, True, False, None],
}


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("price", {"min": 0.1, "max": 900}, None),
        (
            "price",
            {"max": 4.5},
            "'price' is above 4.5 in 2 rows, such as 5, which breaks checks.rules.price.max",
        ),
        ("price", {"min": 1}, "is below 1 in 1 row"),
        ("price", {"allowed": [0.1, 5, 900]}, None),
        ("price", {"allowed": [0.1, 5]}, "not allowed in 1 row, such as 900"),
        ("price", {"not_null": True}, "is missing in 1 row"),
        ("city", {"allowed": ["Oslo", "Lima", "Rome"]}, None),
        ("city", {"allowed": ["Oslo", "Lima"]}, "in 1 row, such as 'Rome'"),
        ("city", {"not_null": True}, "is missing in 1 row"),
        ("at", {"min": "2023-12-31T23:00", "max": "2024-01-02"}, None),
        ("at", {"min": "2024-01-01"}, "is below 2023-12-31T15:00:00Z in 1 row"),
        ("sizes", {"min": 0}, "in 1 row, such as -1"),
        ("sizes", {"not_null": True}, "is missing in 1 row"),
        ("tags", {"allowed": ["a", "b"]}, "in 1 row, such as 'z'"),
        ("code", {"allowed": [1, 2]}, "in 1 row, such as '3'"),
        ("code", {"not_null": True}, "is missing in 1 row"),
        ("label", {"allowed": ["True", False]}, None),
        ("label", {"not_null": True}, "the label 'bought' is missing in 1 row"),
    ],
)
def test_rules_hold_from_the_first_night(tmp_path, name, rule, words):
    nights = Nights(tmp_path, FEATURES, label=LABEL, split={"eval": 0}, checks={"rules": {name: rule}})
    findings = nights.add(ROWS, "a.parquet")
    assert kinds(findings) == ({("rule", name, "fail")} if words else set())
    if words:
        assert words in nights.refusal and f"checks.rules.{name}.level" in nights.refusal
        assert nights.refusal.startswith("data/a.parquet: ")


def test_one_stray_value_among_many_distinct_ones_in_the_eval_split(tmp_path):
    users = [f"u{n % 3000}" for n in range(9000)]
    sources = [{"path": "data/a.csv", "split": "train"}, {"path": "data/b.csv", "split": "eval"}]
    rules = {"user": {"allowed": users[:3000]}, "x": {"max": 8999}}
    nights = Nights(tmp_path, {"user": "category", "x": "number"}, sources=sources, checks={"rules": rules})
    nights.write("a.csv", {"user": users, "x": np.arange(9000)})
    findings = nights.add({"user": [*users, "stray"], "x": np.arange(9001)}, "b.csv")
    assert kinds(findings) == {("rule", "user", "fail"), ("rule", "x", "fail")}
    assert all(each["text"].startswith("data/b.csv") and "in 1 row" in each["text"] for each in findings)


def test_old_partitions_meet_new_rules_and_are_not_read_for_old_ones(tmp_path, monkeypatch):
    nights = Nights(tmp_path, {"x": "number"}, split={"eval": 0})
    nights.add({"x": [1, 50]}, "a.csv", checks={"rules": {"x": {"max": 99}}})
    checked, check_rules = [], validation.check_rules
    monkeypatch.setattr(
        validation, "check_rules", lambda *given: checked.append(given[2].name) or check_rules(*given)
    )
    assert nights.add({"x": [2]}, "b.csv", checks={"rules": {"x": {"max": 99}}}) == []
    assert checked == ["data/b.csv"]
    for _ in range(2):
        (finding,) = nights.run(checks={"drift": "off", "rules": {"x": {"max": 9, "level": "warn"}}})
        assert (finding["partition"], finding["level"], nights.refusal) == ("data/a.csv", "warn", None)


def test_a_row_that_has_left_the_window_breaks_no_rule(tmp_path):
    keys = {"split": {"eval": 0}, "checks": {"rules": {"x": {"max": 9}}}}
    nights = Nights(tmp_path, {"x": "number", "at": "timestamp"}, **keys)
    assert nights.add({"x": [50, 1], "at": ["2024-01-01", "2024-03-01"]}, "a.csv")
    assert nights.run(sources=[{"path": "data", "window": "7d"}]) == []


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ({"rules": {"prise": {"min": 0}}}, "checks.rules: there is no feature 'prise'. Did you mean 'price'"),
        ({"rules": {"bought": {"not_null": True}}}, "Call that column 'label'"),
        ({"drift": {"columns": {"town": "off"}}}, "checks.drift.columns: there is no feature 'town'"),
        ({"rules": {"city": {"min": 0}}}, "need numbers or timestamps"),
        ({"rules": {"at": {"min": 0}}}, "take times"),
        ({"rules": {"price": {"allowed": ["low"]}}}, "this column holds numbers"),
        ({"rules": {"price": {"min": 2, "max": 1}}}, "`min` is above `max`"),
        ({"rules": {"price": {"min": "low"}}}, "checks.rules.price.min: write a number"),
        ({"rules": {"price": {}}}, "give `min`"),
        ({"rules": {"price": {"notnull": True}}}, "Did you mean 'not_null'"),
        ({"rules": {"price": "not_null"}}, "checks.rules.price: should be a mapping"),
        ({"drift": "loud"}, "checks.drift: write warn, fail or off"),
        ({"drift": {"mising": "warn"}}, "Did you mean 'missing'"),
        ({"drift": {"columns": {"price": {"scale": {"treshold": 2}}}}}, "Did you mean 'threshold'"),
        ({"drift": {"rows": {"threshold": 0.5}}}, "checks.drift.rows.threshold: should be greater than 1"),
    ],
)
def test_a_mistake_in_the_checks_is_a_spec_error(tmp_path, checks, words):
    with pytest.raises(SpecError) as raised:
        Nights(tmp_path, FEATURES, label=LABEL, checks=checks).add(ROWS)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("key", "text", "off", "level"),
    [
        ("checks.drift", "warn", False, "warn"),
        ("checks.drift", "off", True, "warn"),
        ("checks.drift", "false", True, "warn"),
        ("checks.drift", "true", False, "fail"),
        ("checks.drift.scale", "warn", False, "warn"),
        ("checks.drift.columns.x.scale.level", "False", True, "warn"),
    ],
)
def test_levels_through_overrides(tmp_path, key, text, off, level):
    (tmp_path / "spec.yaml").write_text("{name: a, sources: {path: a.csv}, features: {x: number}}")
    limit = load_spec(tmp_path / "spec.yaml", {key: parse_yaml(text, "--set")}).checks.drift.limit(
        "scale", "x"
    )
    assert (limit.is_off, limit.level(1000)) == (off, level)
