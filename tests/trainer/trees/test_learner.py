"""What `model.type: trees` learns, and what it says of its settings."""

import numpy as np
import pytest
from scipy.special import expit

from shardmill._trainer.trees import growing
from shardmill.errors import SpecError
from shardmill.spec.load import make_spec
from tests.support.models.fitting import fit_table

REGRESSION = {"column": "y", "task": "regression"}


def spec_of(features, label=REGRESSION, train=None, **trees):
    return {
        "features": features,
        "label": label,
        "model": {"type": "trees", "trees": trees},
        "train": train or {},
    }


@pytest.mark.training
def test_an_id_of_its_own_for_each_row_does_not_leak_the_label(tmp_path):
    random = np.random.default_rng(0)
    x, shop = random.normal(size=3000), random.integers(60, size=3000)
    truth = x + random.normal(size=60)[shop]
    columns = {"x": x, "shop": shop, "order": np.arange(3000), "y": truth + random.normal(0, 0.5, 3000)}
    fit = fit_table(tmp_path, columns, spec_of({"x": "number", "shop": "category", "order": "category"}))
    assert np.std(fit.scores - truth[2400:]) < 0.3
    assert fit.info.stopped_early and fit.run.results["train"].detail.startswith(f"{fit.info.epochs} rounds")


@pytest.mark.training
def test_weights_and_class_weights_move_the_odds(tmp_path):
    # In each shop half of the rows are positive, and in the second one those weigh three times as much.
    shop, y = np.arange(2000) % 2, np.arange(2000) // 2 % 2
    columns = {"shop": shop, "y": y, "w": 1000.0 * (1 + 2 * shop * y)}
    label, train = {"column": "y", "task": "binary", "weight": "w"}, {"class_weight": {"1": 2}}
    fit = fit_table(tmp_path, columns, spec_of({"shop": "category"}, label, train, rounds=60))
    np.testing.assert_allclose(expit(fit.scores[:2]), [2 / 3, 6 / 7], atol=0.02)


@pytest.mark.training
def test_a_gap_that_training_never_met_counts_as_the_mean(tmp_path):
    x = np.random.default_rng(0).normal(size=1000)
    test = {"x": [None, 3.0], "y": [0.0, 3.0]}
    fit = fit_table(tmp_path, {"x": x, "y": x}, spec_of({"x": "number"}, rounds=40), test)
    assert abs(fit.scores[0]) < 0.2 and fit.scores[1] > 2


@pytest.mark.training
def test_a_sample_gives_the_same_trees_on_any_number_of_threads(tmp_path, monkeypatch):
    random, fits = np.random.default_rng(0), []
    x = random.normal(size=(3, 10_000))
    columns = {"a": x[0], "b": x[1], "y": x[0] * x[1] + x[2]}
    spec = spec_of({"a": "number", "b": "number"}, train={"epochs": 3}, rows=4000, rounds=20)
    for least in (0, 2**40):
        monkeypatch.setattr(growing, "_VALUES_FOR_THREADS", least)
        (folder := tmp_path / str(least)).mkdir()
        fits.append(fit_table(folder, columns, spec))
    np.testing.assert_array_equal(fits[0].scores, fits[1].scores)
    sampled = fits[0].info.batch_size
    assert 3800 < sampled < 4200 and f"learn from {sampled:,} of the 8,000 train rows" in fits[0].notes
    assert "Trees have no use for `train.epochs`." in fits[0].notes


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ({"type": "trees", "hidden": [8]}, "trees have no `hidden` layers"),
        ({"type": "mlp", "trees": {}}, "`trees` needs `type: auto` or `type: trees`"),
        ({"hidden": [8], "trees": {}}, "`trees` needs `type: auto` or `type: trees`"),
    ],
)
def test_settings_of_another_type_are_refused(tmp_path, model, fault):
    document = spec_of({"x": "number"}) | {"name": "test", "sources": {"path": "t.csv"}, "model": model}
    with pytest.raises(SpecError, match=fault):
        make_spec(document, tmp_path)
