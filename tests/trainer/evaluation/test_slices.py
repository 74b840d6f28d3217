"""Metrics by slice, against scikit-learn on the rows that each slice names."""

import json
import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.support.runs.building import build
from tests.support.runs.nights import answers, make_rows, write_rows

pytestmark = pytest.mark.training


def test_slices_hold_the_rows_that_their_names_say(tmp_path):
    rows = make_rows(500, 1, ("", "<b>Oslo</b>", *(f"town {number}" for number in range(25))))
    rows = [row | {"visits": len(row["tags"]) * 5} for row in rows]
    write_rows(tmp_path / "train.parquet", rows[:200])
    write_rows(tmp_path / "eval.parquet", rows := rows[200:])
    features = {
        "price": "number",
        "city": {"type": "category", "hash_buckets": 2},
        "tags": "category_list",
        "visits": "keep",
        "when": "timestamp",
    }
    spec = {
        "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
        "label": {"column": "amount", "above": 50, "weight": "share"},
        "features": features,
        "model": {"type": "linear"},
        "train": {"epochs": 1},
        "report": {"slices": list(features)},
    }
    folder = build(tmp_path, spec, "evaluate").artifacts["evaluate"].folder
    details, probability = (
        json.loads((folder / "details.json").read_text()),
        answers(folder / "model", rows)["probability"],
    )
    slices = {name: {each["value"]: each for each in found} for name, found in details["slices"].items()}

    def check(name, value, belongs):
        own = [n for n, row in enumerate(rows) if belongs(row[name])]
        labels, weights = [rows[n]["amount"] > 50 for n in own], [rows[n]["share"] for n in own]
        assert slices[name][value]["rows"] == len(own)
        assert slices[name][value]["metrics"]["auc"] == pytest.approx(
            roc_auc_score(labels, probability[own], sample_weight=weights)
        )

    check("city", "<b>Oslo</b>", lambda city: city == "<b>Oslo</b>")
    check("city", "(missing)", lambda city: not city)
    check("city", "(other)", lambda city: city and city not in slices["city"])
    check("tags", "town 0", lambda tags: "town 0" in tags)
    check("visits", "10", lambda visits: visits == 10)
    first, second = list(slices["price"])[:2]
    low, high = map(float, re.findall(r"[\d.]+", second))
    check("price", second, lambda price: low <= price < high)
    assert first == f"under {low:g}" and list(slices["visits"]) == ["0", "5", "10", "15"]
    assert len(slices["city"]) == 22 and next(iter(slices["when"])).startswith("under 2023-11-1")
    assert (
        sum(each["rows"] for each in slices["when"].values()) == np.sum(details["confusion"]["counts"]) == 300
    )
