"""What the drift checks tell of, and how a spec and a user steer them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from shardmill.checks import snapshot
from shardmill.checks.drift import drift_since
from shardmill.checks.row_counts import _last_part_files
from shardmill.errors import DataError
from tests.support.runs.building import build
from tests.support.runs.checking import Nights, kinds
from tests.support.runs.commands import shardmill as command
from tests.support.runs.commands import write_part

FEATURES = {"price": "number", "city": "category", "tip": {"type": "number", "column": "Tip Paid"}}
LABEL = {"column": "bought", "task": "binary"}


def day(seed, rows=2000, **changes):
    rng = np.random.default_rng(seed)
    columns = {
        "price": rng.normal(50, 10, rows),
        "city": rng.choice(["Oslo", "Lima", "Pune"], rows),
        "Tip Paid": rng.lognormal(0, 1, rows) * (rng.random(rows) < 0.15),
        "bought": np.where(rng.random(rows) < 0.05, "yes", "no"),
    }
    for name, change in changes.items():
        name = "Tip Paid" if name == "tip" else name
        columns[name] = change(columns.get(name, np.zeros(rows)))
    return columns


def blanked(share):
    return lambda values: pa.array(values, mask=np.arange(len(values)) < share * len(values))


def replaced(share, value):
    return lambda values: np.where(np.arange(len(values)) < share * len(values), value, values)


def three_days(folder):
    # A profile covers all splits, so one split tests the same at half the cost.
    nights = Nights(folder, FEATURES, label=LABEL, split={"eval": 0})
    for seed in range(3):
        nights.write(f"day-{seed}.parquet", day(seed))
    assert nights.run() == []
    return nights


@pytest.fixture
def shop(tmp_path):
    return three_days(tmp_path)


@pytest.fixture(scope="module")
def shared_shop(tmp_path_factory):
    """For tests that only `try_out` a night, which leaves the baseline as it is."""
    return three_days(tmp_path_factory.mktemp("shop"))


@pytest.mark.parametrize(
    ("changes", "found", "words"),
    [
        ({"price": lambda x: x * 1000}, {("scale", "price", "fail")}, "about 1,000 times larger"),
        ({"price": lambda x: x / 1.609}, {("scale", "price", "fail")}, "about 1.6 times smaller"),
        ({"tip": lambda x: x * 100}, {("scale", "tip", "fail")}, "'tip' (column 'Tip Paid') has values"),
        ({"price": lambda x: x + 8}, {("distribution", "price", "warn")}, "a distance of 0.3"),
        ({"price": lambda x: -x}, {("distribution", "price", "fail")}, "a distance of 1.00"),
        ({"price": np.zeros_like}, {("distribution", "price", "fail")}, "always 0"),
        ({"price": blanked(0.3)}, {("missing", "price", "warn")}, "30% of 2,000 rows, against 0%"),
        ({"price": blanked(1)}, {("missing", "price", "fail")}, "'price' is empty"),
        ({"city": blanked(1)}, {("missing", "city", "fail")}, "'city' is empty"),
        ({"bought": blanked(1)}, {("missing", "label", "fail")}, "the label 'bought' is empty"),
        ({"bought": replaced(1, "no")}, {("distribution", "label", "fail")}, "is 'no' in 100%"),
        (
            {"bought": replaced(0.3, "yes")},
            {("distribution", "label", "warn")},
            "the label 'bought' has moved",
        ),
        ({"city": replaced(0.15, "Rome")}, {("unseen", "city", "warn")}, "15% unseen values, such as 'Rome'"),
        ({"city": replaced(1, "Oslo")}, {("distribution", "city", "fail")}, "'Oslo' makes up 100%"),
        (
            {"city": lambda x: np.arange(len(x)).astype(str)},
            {("distribution", "city", "fail"), ("unseen", "city", "warn")},
            "a distance of 1.00",
        ),
        ({"extra": lambda x: x}, {("schema", "extra", "warn")}, "the column 'extra' is new"),
        ({"price": lambda x: x.astype(str)}, {("schema", "price", "warn")}, "holds text, and held numbers"),
    ],
)
def test_a_change_is_named_with_its_partition_and_size(shared_shop, changes, found, words):
    findings = shared_shop.try_out(day(9, **changes))
    assert kinds(findings) == found
    assert findings[0]["text"].startswith("data/trial.parquet: ") and words in findings[0]["text"]
    assert findings[0]["partition"] == "data/trial.parquet"
    if findings[0]["level"] == "fail":
        assert findings[0]["text"] in shared_shop.refusal and "--set checks.drift=warn" in shared_shop.refusal
    else:
        assert shared_shop.refusal is None


def test_a_column_that_vanishes_is_told_once_and_integers_may_become_floats(tmp_path):
    nights = Nights(tmp_path, FEATURES)
    nights.add(day(0, count=lambda x: x.astype(int), extra=lambda x: x))
    (finding,) = nights.add(day(1, count=lambda x: x))
    assert "the column 'extra' is gone" in finding["text"]
    assert nights.add(day(2, count=lambda x: pa.nulls(len(x)))) == []


@pytest.mark.parametrize(
    ("drift", "level"),
    [
        ("warn", "warn"),
        ("off", None),
        (False, None),
        ({"missing": "warn"}, "warn"),
        ({"missing": {"threshold": 0.7}}, None),
        ({"columns": {"price": "off"}}, None),
        ({"columns": {"city": "off"}}, "fail"),
        ({"level": "off", "columns": {"price": {"missing": "fail"}}}, "fail"),
        ({"missing": "off", "columns": {"price": "warn"}}, "warn"),
        ({"missing": {"threshold": 0.1}, "columns": {"price": {"missing": {"threshold": 0.7}}}}, None),
    ],
)
def test_the_most_specific_setting_wins(shared_shop, drift, level):
    findings = shared_shop.try_out(day(9, price=blanked(0.6)), checks={"drift": drift})
    assert kinds(findings) == ({("missing", "price", level)} if level else set())


def test_fail_and_a_lower_threshold_stop_a_small_change(shared_shop):
    slight = day(9, price=lambda x: x + 3)
    assert shared_shop.try_out(slight) == []
    checks = {"drift": {"distribution": {"level": "fail", "threshold": 0.05}}}
    assert kinds(shared_shop.try_out(slight, checks=checks)) == {("distribution", "price", "fail")}


def test_an_accepted_change_may_stay_or_go_and_another_is_still_seen(shop):
    assert shop.add(day(4, price=lambda x: x * 100), checks={"drift": "warn"})
    assert shop.add(day(5, price=lambda x: x * 100)) == shop.add(day(6)) == []
    assert kinds(shop.add(day(7, price=lambda x: x * 10))) == {("distribution", "price", "fail")}


def test_one_bad_partition_is_found_among_good_ones_and_many_make_one_finding(shop):
    for seed in range(10, 20):
        shop.write(
            f"day-{seed}.parquet", day(seed, price=lambda x, seed=seed: x * (100 if seed == 13 else 1))
        )
    assert [each["partition"] for each in shop.run()] == ["data/day-13.parquet"]
    for seed in (15, 16):
        shop.write(f"day-{seed}.parquet", day(seed, price=lambda x: x * 100))
    (finding,) = shop.run()
    assert "Likewise in 2 more partitions" in finding["text"]


def test_partitions_too_small_to_tell_are_judged_together(shop):
    for seed in range(10, 40):
        shop.write(f"day-{seed}.parquet", day(seed, rows=3, price=lambda x: x * 100))
    (finding,) = shop.run(checks={"drift": {"rows": "off"}})
    assert (finding["partition"], finding["level"]) == ("data/day-10.parquet and 29 more", "fail")


def test_twenty_rows_show_another_unit(shared_shop):
    assert ("scale", "price", "fail") in kinds(shared_shop.try_out(day(9, rows=20, price=lambda x: x * 100)))


def test_a_column_that_is_now_read_otherwise_is_not_compared(shop):
    features = FEATURES | {"tip": {"type": "number", "column": "price"}}
    assert kinds(shop.add(day(9, city=blanked(1)), features=features)) == {("missing", "city", "fail")}
    assert shop.histograms["columns"]["tip"]["baseline"] is None


def test_lists_text_images_and_kept_columns(tmp_path):
    def rows(seed, factor=1, words=("good", "bad", "late"), light=200, key="k"):
        rng = np.random.default_rng(seed)
        return {
            "history": [rng.normal(9, 1, n % 4) * factor for n in range(300)],
            "remark": [" ".join(rng.choice(words, 3)) for _ in range(300)],
            "photo": list(rng.integers(0, light, (300, 16), np.uint8)),
            "key": [key and f"{key}{seed}-{n}" for n in range(300)],
        }

    photo = {"type": "image", "shape": [4, 4]}
    nights = Nights(tmp_path, {"history": "number_list", "remark": "text", "photo": photo, "key": "keep"})
    assert nights.add(rows(0)) == nights.add(rows(1)) == []
    findings = nights.add(rows(2, factor=50, words=("bon", "mauvais"), light=1, key=""))
    assert {each["column"] for each in findings if each["level"] == "fail"} == set(rows(0))


def test_json_lines_and_folders_of_images(tmp_path):
    rng = np.random.default_rng(0)
    lines = Nights(tmp_path / "lines", {"x": "number"})
    photos = Nights(
        tmp_path / "photos",
        {"image": {"type": "image", "shape": [4, 4, 3]}},
        sources=[{"path": "data", "format": "images"}],
    )
    for night, factor in enumerate((100, 100, 1)):
        for nights in (lines, photos):
            shutil.rmtree(nights.folder / "data", ignore_errors=True)
            (nights.folder / "data/cats").mkdir(parents=True)
        rows = (json.dumps({"x": rng.uniform(1, 2) * factor}) + "\n" for _ in range(60))
        (lines.folder / f"data/{night}.jsonl").write_text("".join(rows))
        for number in range(60):
            pixels = rng.integers(0, 2 * factor, (4, 4, 3), np.uint8)
            Image.fromarray(pixels).save(photos.folder / f"data/cats/{number}.png")
        found = kinds(lines.run()) | kinds(photos.run())
        assert found == ({("scale", "x", "fail"), ("scale", "image", "fail")} if factor == 1 else set())


def test_the_inputs_of_a_preprocessing_fn(tmp_path):
    (tmp_path / "module.py").write_text("def fn(inputs):\n    return inputs\n")
    nights = Nights(tmp_path, {}, label=LABEL, transform={"preprocessing_fn": "module.py:fn"})
    assert nights.add(day(0), checks={"rules": {"price": {"min": 0}, "city": {"not_null": True}}}) == []
    findings = nights.add(day(1, price=lambda x: x * 9), checks={"rules": {"city": {"allowed": "Oslo"}}})
    assert kinds(findings) == {("scale", "price", "fail"), ("rule", "city", "fail")}


@pytest.mark.parametrize(
    ("history", "name", "rows", "words"),
    [
        (
            [1000, 950, 1050],
            "day-9",
            30,
            "30 rows, and earlier partitions have 950 to 1,050 (32 times fewer)",
        ),
        ([1000, 950, 1050], "day-9", 2000, "1.9 times more"),
        ([1000], "day-9", 0, "it has 0 rows"),
        ([1000, 10, *[1000] * 8], "day-99", 10, "100 times fewer"),
        ([1000], "day-0", 200, "it had 1,000"),
        ([1000], "day-0", 5000, None),
        ([3100, 3100, 3000], "day-9", 2800, None),
        ([1000, 1000, 1000], "part-9", 30, None),
        ([100, 3000, 700], "day-9", 9000, None),
        ([100, 3000, 700], "day-9", 25, None),
        ([5, 6, 5], "day-9", 12, None),
    ],
)
def test_row_counts(tmp_path, history, name, rows, words):
    nights = Nights(tmp_path, FEATURES, split={"eval": 0})
    for number, count in enumerate(history):
        nights.write(f"{name.split('-')[0]}-{number}.parquet", day(number, count))
    nights.run()
    findings = nights.add(day(50, rows), f"{name}.parquet")
    assert kinds(findings) == ({("rows", None, "warn")} if words else set())
    assert not words or words in findings[0]["text"]


def test_the_last_part_file_is_known_in_a_bucket_too():
    parts = [SimpleNamespace(name=f"s3://logs/day=1/part-{number}.csv") for number in range(2)]
    assert _last_part_files(parts) == {"s3://logs/day=1/part-1.csv"}


def test_histograms_match_the_rows(shared_shop):
    old, new = [day(seed) for seed in range(3)], day(9, price=lambda x: x + 5, city=blanked(0.25))
    shared_shop.try_out(new)
    written = shared_shop.histograms
    assert (written["new_partitions"], written["has_baseline"]) == (["data/trial.parquet"], True)
    price, city = written["columns"]["price"], written["columns"]["city"]
    for side, values in (
        ("new", new["price"]),
        ("baseline", np.concatenate([each["price"] for each in old])),
    ):
        counts, _ = np.histogram(values.clip(price["edges"][0], price["edges"][-1]), price["edges"])
        assert price[side] == pytest.approx(counts / len(values), abs=0.01)
    exact = [getattr(new["price"], name)() for name in ("mean", "std", "min", "max")]
    assert [price[name] for name in ("mean", "std", "min", "max")] == pytest.approx(exact)
    assert city["missing"] == {"new": 0.25, "baseline": 0}
    assert city["new"] == pytest.approx(
        [new["city"].to_pylist().count(x) / 1500 for x in city["values"]], abs=1e-6
    )
    assert written["columns"]["label"]["type"] == "label"


def test_a_night_needs_only_the_verdict_before_and_the_new_profiles(shop, monkeypatch):
    read, profile_of = [], snapshot.profile_of
    monkeypatch.setattr(snapshot, "profile_of", lambda each: read.append(each) or profile_of(each))
    shop.add(day(4))
    assert len(read) == 1
    shutil.rmtree(shop.folder / "data")
    shutil.rmtree(shop.folder / ".shardmill/ingest")
    assert kinds(shop.add(day(5, price=blanked(1)))) == {("missing", "price", "fail")}


@pytest.mark.parametrize("drift", ["off", "warn"])
def test_drift_since_sees_a_sudden_change_whatever_the_levels(shop, drift):
    fitted = shop.accepted
    shop.add(day(4), checks={"drift": drift})
    assert drift_since(shop.spec, fitted, shop.accepted) is None
    for seed in range(10, 30):
        shop.write(f"day-{seed}.parquet", day(seed, 300, price=lambda x, seed=seed: x + 30 * (seed == 12)))
    shop.run(checks={"drift": drift})
    reason = drift_since(shop.spec, fitted, shop.accepted)
    assert "data/day-12.parquet" in reason and "'price'" in reason
    assert drift_since(shop.spec, fitted, shop.accepted) == reason
    assert drift_since(shop.spec, shop.accepted, shop.accepted) is None


def test_drift_since_adds_up_steps_that_no_night_notices(shop):
    fitted, refits = shop.accepted, []
    for night in range(1, 13):
        assert shop.add(day(night + 10, price=lambda x, night=night: x + 1.2 * night)) == []
        if drift_since(shop.spec, fitted, shop.accepted):
            fitted = shop.accepted
            refits.append(night)
    assert 4 <= refits[0] <= 7 and len(refits) == 2


def test_a_refused_night_is_accepted_by_one_run_that_only_warns(tmp_path, server):
    spec = {"sources": [{"path": "data"}], "features": {"price": "number"}, "until": "materialize"}
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"name": "test", **spec}))
    write_part(tmp_path / "data/a.csv", 0)
    build(tmp_path, spec)
    (tmp_path / "data/b.csv").write_text(
        "price,city,bought\n" + "".join(f"{5000 + n},a,no\n" for n in range(600))
    )
    refused = command(tmp_path, "run", "pipeline.yaml", "--json", env=server)
    summary = json.loads(refused.stdout)
    assert (refused.returncode, summary["outcome"]) == (3, "data_refused")
    assert "data/b.csv: 'price'" in summary["error"] and "analyze" not in summary["stages"]
    with pytest.raises(DataError, match="checks.drift=warn"):
        build(tmp_path, spec)
    warned = build(tmp_path, spec | {"checks": {"drift": "warn"}})
    assert kinds(warned.summary["findings"]) == {("scale", "price", "warn")}
    assert build(tmp_path, spec).summary["findings"] == []
