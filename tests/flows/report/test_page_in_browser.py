"""The page of each kind of run, as a browser with no network shows it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver.common.by import By

from shardmill._flows.cli.rollback import roll_back
from shardmill._flows.plan.summary import RunSummary
from shardmill._flows.report.history import report_path
from shardmill._flows.report.page import write_report
from shardmill.errors import SpecError
from shardmill.spec.load import make_spec
from shardmill.store.artifacts import Artifact
from tests.support.runs.reporting import CITIES, MARKUP, SCRIPT, SPEC, reported, write_day
from tests.support.servers.browser import chromium

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """One spec's life: two published models, a quiet night, refused data and a refused model."""
    folder, runs = tmp_path_factory.mktemp("nights"), SimpleNamespace()
    write_day(folder, 1)
    runs.first = reported(folder, SPEC)
    write_day(folder, 2)
    runs.second = reported(folder, SPEC)
    runs.quiet = reported(folder, SPEC)
    write_day(folder, 3, price_unit=100)
    runs.refused, runs.refused_again = reported(folder, SPEC), reported(folder, SPEC)
    (folder / "data/day-3.csv").unlink()
    worse = {"train": {"steps": 1, "learning_rate": 1e-6}, "gate": [{"metric": "auc", "min": 0.9}]}
    runs.held = reported(folder, {**SPEC, **worse})
    return runs


@pytest.fixture(scope="module")
def driver():
    with chromium() as driver:
        driver.execute_cdp_cmd("Network.enable", {})
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


def show(driver, path):
    """Open a page, and hold it to what every report promises. Returns a reader of its visible text."""
    driver.get("about:blank")
    driver.get_log("performance"), driver.get_log("browser")
    driver.get(path.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in driver.get_log("performance")]
    asked = [
        each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
    assert driver.get_log("browser") == []  # where a breach of the policy would show
    assert driver.title.startswith("shop: ") and not driver.find_elements(
        By.CSS_SELECTOR, "script, [onerror]"
    )
    assert driver.execute_script("return [...document.images].every(each => each.naturalWidth > 0)")
    query = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText.trim())"
    return lambda selector: driver.execute_script(query, selector)


def table(texts, selector):
    return [[cell.strip() for cell in row.split("\t")] for row in texts(f"{selector} tr")]


@pytest.mark.training
def test_a_published_run_leads_with_both_models_scores(driver, nights):
    texts, summary = show(driver, nights.second.page), nights.second.summary
    assert nights.second.page == report_path(nights.second.store.home, nights.second.cache.run_name)
    assert texts("main > :first-child h1")[0].endswith("Version 2 is published")
    new, old = summary["metrics"]["auc"], summary["published_metrics"]["auc"]
    assert texts("#scores tr:first-child th") == ["", "This model", "Version 1", "Change"]
    shown = table(texts, "#scores")[1]
    assert shown[0] == "ROC AUC" and list(map(float, shown[1:3])) == pytest.approx([new, old], abs=1e-4)
    assert texts("#stages th") == list(summary["stages"]) and set(texts("#stages .status")) == {"ran"}
    counts = {row[0]: int(row[1].replace(",", "")) for row in table(texts, "#rows")}
    assert sum(counts.values()) == 1802 and (counts["rejected"], counts["eval"]) == (
        2,
        summary["rows"]["eval"],
    )
    assert texts("#model figure h3")[2:] == ["ROC curve", "Precision and recall by threshold", "Calibration"]
    assert sum(map(int, texts("#confusion .cell"))) == summary["rows"]["eval"]
    assert "day-2.csv" in texts(".legend")[0]


@pytest.mark.training
def test_names_and_values_stay_text(driver, nights):
    texts = show(driver, nights.second.page)
    assert table(texts, "#rejects")[1][:4] == ["data/day-2.csv", "line 902", MARKUP, SCRIPT]
    assert f"number, from {MARKUP}" in texts("article .note")
    for values in (texts(".bars th"), texts(".slices th:first-child")):
        assert {*CITIES[:4], r"bell\x07\u202eend"} <= set(values)
        assert max(map(len, values)) <= 80


@pytest.mark.training
def test_the_policy_stops_a_script_that_got_in(driver, nights, tmp_path):
    (path := tmp_path / "page.html").write_text(nights.first.page.read_text().replace("<main>", SCRIPT))
    driver.get(path.as_uri())
    assert driver.title == "shop: Published"
    assert "Content Security Policy" in driver.get_log("browser")[-1]["message"]


@pytest.mark.training
def test_refused_data_comes_first(driver, nights):
    texts = show(driver, nights.refused.page)
    assert "The data was refused" in texts("h1")[0] and "Version 2 is still" in texts("#verdict")[0]
    assert "day-3.csv" in texts(".why")[0]
    assert texts("#stages .status") == ["ran", "refused", *["not reached"] * 5]
    assert texts("article h3")[0] == "price ✕ failed" and not texts("#model")
    assert driver.find_element(By.CSS_SELECTOR, ".findings a").get_attribute("href").endswith("#column-0")


@pytest.mark.training
def test_a_model_that_the_gate_holds_back(driver, nights):
    texts = show(driver, nights.held.page)
    assert "did not pass the gate" in texts("h1")[0] and texts(".why") == [nights.held.summary["error"]]
    changes = {row[0]: row[3] for row in table(texts, "#scores")[1:]}
    assert changes["ROC AUC"].startswith("−") and changes["Loss"].startswith("+")
    assert all(changes[name].endswith("worse") for name in ("ROC AUC", "PR AUC", "Accuracy", "Loss"))


@pytest.mark.training
def test_a_run_after_a_rollback_says_what_is_live(driver, nights, tmp_path):
    folder = shutil.copytree(nights.first.spec.folder, tmp_path / "copy")
    roll_back(make_spec({"name": "shop", **SPEC}, folder), None)
    texts = show(driver, reported(folder, SPEC).page)
    assert "This model was rolled back" in texts("h1")[0] and "Version 3 is still" in texts("#verdict")[0]
    assert texts("#scores tr:first-child th")[2] == "Version 3"


@pytest.mark.training
def test_the_trend_leaves_out_runs_that_only_repeat(driver, nights):
    assert "Nothing changed" in show(driver, nights.quiet.page)("h1")[0]
    texts = show(driver, nights.held.page)
    outcomes = [row[1][1:] for row in table(texts, ".runs")[1:]]
    assert outcomes == ["Not published", "Data refused", "Published", "Published"]
    assert len(texts("#trend img")) == 2


@pytest.mark.training
def test_a_phone_needs_no_sideways_scrolling(driver, nights):
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        for run in (nights.second, nights.refused):
            show(driver, run.page)
            assert driver.execute_script("return document.documentElement.scrollWidth") == 360
            too_wide = (
                "return [...document.querySelectorAll('.scroll')].filter(e => e.scrollWidth > e.clientWidth)"
            )
            assert [each.text for each in driver.execute_script(too_wide)] == []
    finally:
        driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.mark.training
@pytest.mark.parametrize(
    ("label", "figures", "metric"),
    [
        ({"column": "size", "task": "multiclass"}, [], "Accuracy"),
        ({"column": "spent", "task": "regression"}, ["Residuals", "Actual against predicted"], "RMSE"),
    ],
)
def test_other_tasks(driver, tmp_path, label, figures, metric):
    write_day(tmp_path, 1)
    run = reported(tmp_path, {**SPEC, "label": label, "split": {"eval": 0.3, "test": 0.1}})
    texts = show(driver, run.page)
    assert texts("#model figure h3")[2:] == figures and texts(".headline th") == [metric]
    assert texts(".headline td") == [
        f"{run.summary[key][metric.lower()]:.4f}" for key in ("metrics", "test_metrics")
    ]
    assert texts("#confusion th[scope=col]") == (
        [] if figures else ["$mid$", "</style><scr…=1</script>", "_small"]
    )


@pytest.mark.training
def test_the_verdict_names_a_planted_cause_a_useless_column_a_bad_slice_and_a_leak(driver, tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(6000, 3)), columns=["cause", "minor", "useless"])
    rows["region"] = random.choice(["north", "south", "east", "west"], len(rows))
    rows["y"] = (
        3 * rows.cause + rows.minor + random.normal(size=len(rows)) * np.where(rows.region == "east", 2, 0.3)
    )
    rows.assign(hint=rows.y.round(2)).to_csv(tmp_path / "rows.csv", index=False)
    spec = {
        "sources": {"path": "rows.csv"},
        "split": {"eval": 0.3},
        "label": {"column": "y", "task": "regression"},
        "features": {"useless": "number", "minor": "number", "cause": "number", "region": "category"},
        "model": {"type": "linear"},
        "train": {"epochs": 20, "batch_size": 64, "learning_rate": 0.05},
    }
    run = reported(tmp_path, spec, until="evaluate")
    texts, importance = show(driver, run.page), run.summary["importance"]
    # Shuffling a term of variance v adds 2 v to the squared error.
    assert list(importance)[:2] == ["cause", "minor"] and importance["cause"] == pytest.approx(18, rel=0.15)
    assert texts("#matters a") == ["cause", "minor"] and "useless" in texts("#idle")[0] and not texts("#leak")
    assert texts("#weak-spots a") == ["region: east"] and "Against a constant" in texts("#insights dt")
    leaky = reported(tmp_path, spec | {"features": spec["features"] | {"hint": "number"}}, until="evaluate")
    assert "rests on hint" in show(driver, leaky.page)("#leak")[0]
    evaluated = leaky.context.artifacts["evaluate"]
    unskilled = evaluated.record | {"info": evaluated.info | {"beats_constant": False}}
    leaky.context.artifacts["evaluate"] = Artifact(evaluated.folder, unskilled)
    texts = show(driver, write_report(leaky.context))
    assert not texts("#leak") and texts("#matters") == ["No input makes a difference."]


@pytest.mark.training
def test_a_verdict_from_an_earlier_run_is_said_to_be_one(driver, nights):
    assert "when an earlier run checked this data" in show(driver, nights.quiet.page)(".legend")[0]
    assert "There was no baseline" in show(driver, nights.first.page)(".legend")[0]


def test_shards_alone_and_many_columns(driver, tmp_path):
    names = [f"x{number}" for number in range(60)]
    np.savetxt(
        tmp_path / "wide.csv", np.arange(600).reshape(10, 60), "%d", ",", header=",".join(names), comments=""
    )
    spec = {"sources": [{"path": "wide.csv", "split": "train"}], "features": dict.fromkeys(names, "number")}
    texts = show(driver, reported(tmp_path, spec, until="validate").page)
    assert "The data passed its checks" in texts("h1")[0] and not texts("#scores, #model")
    assert len(texts("article img")) == 48 and texts("summary") == ["12 more columns"]
    assert "0 to 540, mean 270" in texts("article")[0]


@pytest.mark.parametrize(
    ("raised", "headline"),
    [
        (OSError("bad \udcff\x1b[0m <b>"), "The run failed in ingest"),
        (SpecError("<b>"), "The spec needs a change"),
    ],
)
def test_a_run_that_ends_early(driver, tmp_path, raised, headline):
    def execute(*_):
        raise raised

    write_day(tmp_path, 1)
    run = reported(tmp_path, SPEC, execute=execute)
    texts = show(driver, run.page)
    assert headline in texts("h1")[0] and not texts("#rows, #data")
    assert texts(".why") in (["<b>"], [r"OSError: bad \udcff\x1b[0m <b>"])
    run.context.summary = RunSummary(error="Interrupted. Finished work is kept.")
    run.context.stop = "interrupted"
    texts = show(driver, write_report(run.context))
    assert "The run was interrupted" in texts("h1")[0] and set(texts("#stages .status")) == {"not reached"}
