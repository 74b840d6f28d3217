"""Far outliers are left out of a number's scale only where they would flatten its other values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import shardmill
from shardmill.features.fitted import FittedFeature
from shardmill.features.fitting import fit_features
from shardmill.features.number import scaled, scaled_in_graph
from shardmill.spec.load import make_spec
from shardmill.statistics import summarize, write_partials
from tests.support.runs.building import build
from tests.support.waiting import listening

USUAL = np.random.default_rng(0).normal(10, 2, 3000)


@pytest.fixture
def fit(tmp_path):
    def fit(values, stored="float32", **options):
        features = {"x": {"type": "number", **options}}
        spec = make_spec({"name": "test", "sources": [{"path": "x.csv"}], "features": features}, tmp_path)
        paths = [tmp_path / "first", tmp_path / "second"]
        for path, part in zip(paths, np.array_split(values, 2), strict=True):
            write_partials(path, {"x": summarize(pa.array(part))})
        with listening() as notes:
            fitted = fit_features(spec.features, paths, tmp_path, tmp_path, float_dtype=stored)["x"]
        return FittedFeature.model_validate_json(fitted.model_dump_json()), "\n".join(notes)

    return fit


@pytest.mark.parametrize("scale", ["z_score", "min_max"])
@pytest.mark.parametrize(
    ("outliers", "stored"),
    [
        ([1e30], "float32"),
        ([9999999999] * 150, "float32"),
        ([-3e38, 3e38] * 50, "float32"),
        ([-1e30] * 5000, "float32"),
        ([-999999] * 150, "float16"),
    ],
)
def test_outliers_that_would_flatten_the_rest_are_left_out(fit, outliers, stored, scale):
    fitted, notes = fit(np.append(USUAL, outliers), stored, scale=scale)
    assert f"features.x is scaled without its far outliers, such as {outliers[0]:.15g}, " in notes
    assert (fitted.mean, fitted.std) == pytest.approx((USUAL.mean(), USUAL.std()), rel=0.02)
    assert np.corrcoef(scaled(USUAL, fitted).astype(stored), USUAL)[0, 1] > 0.9999
    rising = np.array([-1e300, -1e30, -99, 9, 11, 99, 1e10, 1e30, 1e300])
    held = scaled(rising, fitted).astype(stored)
    assert np.isfinite(held).all() and (np.diff(held) > 0).all()
    values = np.concatenate([[np.nan], rising, USUAL])
    ours, served = scaled(values, fitted), scaled_in_graph(tf.constant(values), fitted).numpy()
    np.testing.assert_allclose(ours, served, rtol=2e-7)
    assert ours[0] == served[0] and ours[0] not in ours[1:]


@pytest.mark.parametrize(
    "values",
    [
        np.append(USUAL, [-999999] * 150),
        np.exp(USUAL * 1.5),
        np.exp(USUAL) * (USUAL > 14),
        1.7e9 + USUAL,
        np.append(np.full(100, 7.0), 1e30),
    ],
)
def test_any_other_column_is_scaled_by_all_its_values(fit, values):
    fitted, notes = fit(values)
    assert not notes and "own" not in fitted.model_dump()
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(scaled(values, fitted), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("options", [{"log": True}, {"scale": "quantiles"}, {"scale": "none"}])
def test_a_scale_that_outliers_do_not_flatten_keeps_them(fit, options):
    fitted, notes = fit(np.append(USUAL, [1e30] * 100), **options)
    assert not notes and fitted.high == pytest.approx(np.log(1e30) if fitted.log else 1e30)


def test_a_missing_value_differs_from_a_real_one_that_equals_the_mean(fit):
    fitted, notes = fit(np.append(np.repeat([1.0, 2.0, 3.0], 340), [1e30] * 4))
    assert notes and len(set(scaled(np.array([1, 2, 3, np.nan]), fitted))) == 4


def test_a_value_far_beyond_the_train_split_stays_finite(fit):
    fitted, values = fit(USUAL / 1000)[0], np.array([-3e38, 3e38, 1e300])
    ours = scaled(values, fitted)
    assert np.isfinite(ours).all()
    np.testing.assert_array_equal(ours, scaled_in_graph(tf.constant(values), fitted))


def test_unscaled_values_that_storing_would_round_get_a_warning(fit):
    fitted, notes = fit(1.7e9 + USUAL, scale="none")
    assert "features.x has `scale: none`, and float32 rounds its values by up to" in notes
    assert scaled(np.array([1.7e9]), fitted) == np.float32(1.7e9)
    assert "float16 rounds" in fit(2000 + USUAL, "float16", scale="none")[1]
    assert not fit(2000 + USUAL.round(), "float16", scale="none")[1]


def test_float16_shards_get_a_fit_of_their_own_if_outliers_would_flatten_them(tmp_path):
    pq.write_table(pa.table({"x": np.append(USUAL, [-999999] * 150)}), tmp_path / "x.parquet")
    spec = {"sources": [{"path": "x.parquet", "split": "train"}], "features": {"x": "number"}}
    for stored, is_refitted in (("float32", False), ("float16", True)):
        with listening() as notes:
            run = build(tmp_path, spec | {"dataset": {"float_dtype": stored}})
        assert any("is scaled without its far outliers" in each for each in notes) == is_refitted
        (batch,) = shardmill.Dataset.open(run.summary["dataset"]).batches("train", 4096)
        assert np.corrcoef(batch["x"][: len(USUAL)], USUAL)[0, 1] > 0.9999
