"""The stored form of the history, and the trend through it."""

import json
from types import SimpleNamespace

from shardmill._flows.plan.context import Context
from shardmill._flows.plan.summary import RunSummary
from shardmill._flows.report.history import remember, score_trend, size_trend
from shardmill._flows.report.verdict import Verdict
from shardmill.spec.label import METRICS
from shardmill.spec.load import make_spec
from shardmill.storage.files import hash_json
from tests.support.runs.reporting import SPEC

ROWS = {"read": 10, "train": 6, "eval": 3, "test": 0, "rejected": 1, "unlabelled": 0}
PUBLISHED = Verdict("good", "Published", "", "", is_live=True)


def night(folder, day, verdict, spec=SPEC, **summary):
    """Remember a run. Return the runs that its page would show, and the text of its own record."""
    context = Context(make_spec({"name": "shop", **spec}, folder))
    context.cache.run_name, context.summary = f"2024-03-0{day}T020000.000000", RunSummary(**summary)
    runs = remember(context, verdict)
    return runs, (context.store.home / "history" / f"{context.cache.run_name}.json").read_text()


def test_a_record_keeps_its_released_form(tmp_path):
    scores = {"metrics": {"loss": 0.5, "auc": 0.75}, "published_metrics": {"auc": 0.5}}
    _, text = night(tmp_path, 1, PUBLISHED, outcome="done", rows=ROWS, log="a.log", **scores)
    head = {"version": 1, "run": "2024-03-01T020000.000000", "label": "73ba17c26e4c6523de891a75beb7b9f3"}
    head["result"] = "58939997c134e3d87de7580898c76ac4"
    verdict = {"word": "Published", "tone": "good", "published": True}
    released, added = (
        {**head, **verdict, "outcome": "done", "rows": ROWS, **scores},
        ["seconds", "settings", "overridden"],
    )
    assert text == json.dumps(released | {key: json.loads(text)[key] for key in added})

    runs, text = night(tmp_path, 2, Verdict("bad", "Failed", "", ""), metrics=None)
    assert list(json.loads(text)) == [*head, *verdict, "outcome", *added]
    assert [(run.word, run.metrics.get("auc")) for run in runs] == [("Published", 0.75), ("Failed", None)]


def test_a_result_is_hashed_as_stores_already_hold_it(tmp_path):
    context = Context(make_spec({"name": "shop", **SPEC}, tmp_path))
    context.summary.outcome = "done"
    context.artifacts = {kind: SimpleNamespace(digest=kind[0]) for kind in ("shards", "materialize")}
    (run,) = remember(context, PUBLISHED)
    assert run.result == hash_json(["done", "Published", {"materialize": "m"}])


def test_scores_for_another_label_stay_out_of_the_trend(tmp_path):
    other = {**SPEC, "label": {"column": "spent", "above": 0}}
    for day, spec in enumerate([SPEC, other, SPEC], 1):
        runs, _ = night(tmp_path, day, PUBLISHED, spec, outcome="done", rows=ROWS, metrics={"auc": day / 4})
    lines = [
        next(each.y for each in chart.series if each.style == "line")
        for chart in (score_trend(runs, METRICS["auc"]), size_trend(runs))
    ]
    assert lines == [[0.25, 0.75], [10, 10, 10]]
