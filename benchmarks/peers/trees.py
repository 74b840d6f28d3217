"""Fit LightGBM and CatBoost at their defaults on all cores, stopped early on the eval split.

Usage: python trees.py FOLDER [PEER...], in the peers' environment. FOLDER holds what `tables.py` writes for
one table. Prints each peer's test error (log loss, or RMSE), its AUC if it has one, and its wall seconds.
"""

import json
import sys
import time
from pathlib import Path

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

ROUNDS, PATIENCE = 2000, 50
CORES = joblib.cpu_count()

Split = tuple[pd.DataFrame, pd.Series]


def read(folder: Path) -> tuple[str, list[Split]]:
    """Return the task, and the train, eval and test rows. A missing category is one of its own."""
    spec = json.loads((folder / "pipeline.yaml").read_text())
    kinds = {name: each if isinstance(each, str) else each["type"] for name, each in spec["features"].items()}
    categories = {name: kind for name, kind in kinds.items() if kind == "category"}
    parts = [pd.read_csv(folder / f"{part}.csv", dtype=categories) for part in ("train", "eval", "test")]
    for name in categories:
        filled = [part[name].cat.add_categories("").fillna("") for part in parts]
        values = list(dict.fromkeys(value for each in filled for value in each.unique()))
        for part, each in zip(parts, filled, strict=True):
            part[name] = each.cat.set_categories(values)
    return spec["label"]["task"], [(part[list(kinds)], part[spec["label"]["column"]]) for part in parts]


def fit_lightgbm(task: str, train: Split, held_out: Split) -> lightgbm.LGBMModel:
    kind = lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier
    model = kind(n_estimators=ROUNDS, verbose=-1, n_jobs=CORES)
    return model.fit(
        *train, eval_set=[held_out], callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)]
    )


def fit_catboost(task: str, train: Split, held_out: Split) -> catboost.CatBoost:
    kind = catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    categories = list(train[0].select_dtypes("category"))
    model = kind(cat_features=categories, verbose=0, thread_count=CORES, allow_writing_files=False)
    return model.fit(*train, eval_set=held_out, early_stopping_rounds=PATIENCE)


PEERS = {"LightGBM": fit_lightgbm, "CatBoost": fit_catboost}


def scores(folder: Path, peers: list[str]) -> dict[str, dict[str, float]]:
    task, (train, held_out, (x, y)) = read(folder)
    found = {}
    for peer in peers:
        started = time.perf_counter()
        model = PEERS[peer](task, train, held_out)
        found[peer] = {"seconds": time.perf_counter() - started}
        if task == "regression":
            found[peer]["error"] = root_mean_squared_error(y, model.predict(x))
            continue
        probabilities = model.predict_proba(x)
        found[peer]["error"] = log_loss(y, probabilities, labels=np.asarray(model.classes_))
        if task == "binary":
            found[peer]["auc"] = roc_auc_score(y, probabilities[:, 1])
    return found


if __name__ == "__main__":
    print(json.dumps(scores(Path(sys.argv[1]), sys.argv[2:] or list(PEERS))))
