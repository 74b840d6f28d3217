"""Numbers that are stored as codes give the same columns as any others."""

import numpy as np
import pyarrow as pa

from shardmill.arrays import is_coded
from shardmill.features.encoding import Encoder
from shardmill.features.fitted import Fitted, FittedFeature
from shardmill.features.fitting import feature_columns, other_columns
from shardmill.labels.registry import fit_label
from shardmill.reading.chunks import compacted, read_chunk, write_chunk
from shardmill.spec.label import LabelSpec
from shardmill.statistics import Moments


def test_a_feature_a_label_and_a_weight_of_small_counts(tmp_path):
    x, label, weight = np.random.default_rng(0).integers(0, 300, (3, 5000)).astype(float)
    x[::7] = np.nan
    rows = pa.record_batch({"x": x, "label": label, "weight": weight})
    write_chunk(tmp_path / "rows", compacted(rows, rows.schema.names))
    stored = read_chunk(tmp_path / "rows", as_stored=True)
    assert all(map(is_coded, stored.columns))

    fit = FittedFeature(type="number", log=True, scale="z_score", mean=4.0, std=2.0)
    target = fit_label(LabelSpec(column="y", task="regression"), {"train": {}}, Moments.of(label))
    columns = (*feature_columns("x", fit), *other_columns(target, True, {}))
    arrays = Encoder(Fitted(features={"x": fit}, label=target, columns=columns), tmp_path)(stored)
    np.testing.assert_array_equal(arrays["x"], np.nan_to_num((np.log1p(x) - 4) / 2).astype(np.float32))
    np.testing.assert_array_equal(arrays["label"], label)
    np.testing.assert_array_equal(arrays["weight"], weight)
