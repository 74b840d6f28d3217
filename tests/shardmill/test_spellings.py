"""A category that programs spell in several ways is one category, and codes that differ stay apart."""

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from shardmill.features.category import CategoryType, token_ids
from shardmill.features.fitted import FittedFeature
from shardmill.spellings import one_spelling, one_spelling_in_graph
from tests.support.data.reading import saved
from tests.support.runs.building import build

SAME = [["7", "7.0", "7,0"], ["-3", "-3.0"], ["true", "True", "TRUE"], ["false", "False", "FALSE"]]
APART = ["007", "007.0", "7.00", "1.1", "1.10", "v7.0", "7.0.0", "tRUE"]
GROUPS = SAME + [[each] for each in APART]
CELLS = [cell for group in GROUPS for cell in group]


def test_both_forms_give_the_first_spelling():
    wanted = [group[0].encode() for group in GROUPS for _ in group]
    assert one_spelling(pa.array(CELLS, pa.large_binary())).to_pylist() == wanted
    assert one_spelling_in_graph(CELLS).numpy().tolist() == wanted


@pytest.mark.parametrize("options", [{}, {"hash_buckets": 10**6}])
def test_shards_have_one_id_for_each_category(tmp_path, options):
    saved(tmp_path, "n\tcode\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(CELLS)), "t.tsv")
    features = {"code": {"type": "category", **options}}
    run = build(tmp_path, {"sources": [{"path": "t.tsv", "split": "train"}], "features": features})
    (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches()
    ids = dict(zip(CELLS, batch["code"].tolist(), strict=True))
    assert [len({ids[cell] for cell in group}) for group in GROUPS] == [1] * len(GROUPS)
    assert len(set(ids.values())) == len(GROUPS)


def test_a_transform_of_the_first_release_still_tells_them_apart():
    fit = FittedFeature(type="category", hash_buckets=10**6)
    tokens = pa.array([b"7", b"7.0"], pa.large_binary()).dictionary_encode()
    assert len(np.unique(token_ids(tokens, None, fit))) == 2
    assert len(np.unique(CategoryType().graph(["7", "7.0"], fit, None)[0])) == 2
