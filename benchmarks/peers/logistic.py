"""Fit scikit-learn's logistic regression on texts or on vectors, with its penalty chosen on the eval split.

Usage: python logistic.py PATH, in the peers' environment. PATH is a folder with clinc150's CSV files, whose
texts become word and character TF-IDF, or an .npz file of each split's vectors and labels. Prints the test
accuracy and the wall seconds.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union

SPLITS = ("train", "eval", "test")
INVERSE_PENALTIES = (1, 10, 100)


def from_texts(folder: Path) -> list[tuple[Any, Any]]:
    parts = [pd.read_csv(folder / f"{split}.csv", keep_default_na=False) for split in SPLITS]
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    both = make_union(words, characters).fit(parts[0]["text"])
    return [(both.transform(part["text"]), part["intent"]) for part in parts]


def from_vectors(path: Path) -> list[tuple[Any, Any]]:
    with np.load(path) as arrays:
        return [(arrays[f"{split}_vectors"], arrays[f"{split}_labels"]) for split in SPLITS]


def main(path: Path) -> dict[str, float]:
    started = time.perf_counter()
    train, held_out, test = from_texts(path) if path.is_dir() else from_vectors(path)
    models = (LogisticRegression(C=each, max_iter=1000).fit(*train) for each in INVERSE_PENALTIES)
    best = max(models, key=lambda model: model.score(*held_out))
    return {"accuracy": best.score(*test), "C": best.C, "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
