"""The contract that every learner keeps. A new learner adds a `model` to `MODELS`."""

import shutil
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from shardmill import progress
from shardmill._trainer.base import CHECKPOINTS
from shardmill._trainer.evaluate_stage import evaluate
from shardmill._trainer.learners import LEARNERS
from shardmill._trainer.neural.networks import NETWORKS
from shardmill._trainer.train_stage import open_inputs, train
from shardmill.spec.base import types_in
from shardmill.spec.load import make_spec
from shardmill.spec.training import LEARNER_OPTIONS, ModelSpec, TrainSpec
from shardmill.store.artifacts import Slot
from shardmill.store.records import EvaluationInfo, TrainInfo
from tests.support.models.recorded_models import spec_of, write_project
from tests.support.runs.building import build
from tests.support.runs.nights import answers

MODELS = {
    "blend": {"type": "auto", "hidden": [8], "trees": {"rounds": 30}},
    "trees": {"type": "trees", "trees": {"rounds": 30, "depth": 2, "learning_rate": 0.1}},
    "neural": {"type": "mlp", "hidden": [8], "dropout": 0.3},
}


def spec_with(model, **train):
    return make_spec(spec_of("") | {"model": model, "train": train}, Path())


def test_the_spec_and_the_registry_name_the_same_learners():
    assert set(LEARNERS) == set(LEARNER_OPTIONS) == set(MODELS)
    assert all(spec_with(model).learner == name for name, model in MODELS.items())
    types = [each for options in LEARNER_OPTIONS.values() for each in options.types]
    assert sorted(types) == sorted(
        filter(lambda each: isinstance(each, str), types_in(ModelSpec.model_fields["type"].annotation))
    )
    assert spec_with({"build": "model.py:build"}).learner == "neural"


def test_every_network_has_a_rate_for_every_optimizer():
    assert set(NETWORKS) == set(LEARNER_OPTIONS["neural"].types)
    optimizers = set(get_args(TrainSpec.model_fields["optimizer"].annotation))
    assert all(set(network.learning_rates) == optimizers for network in NETWORKS.values())


@pytest.mark.parametrize("name", LEARNERS)
def test_the_libraries_are_installed_and_include_the_backend(name):
    usual, on_jax = (spec_with(MODELS[name], backend=each).model_libraries for each in ("tensorflow", "jax"))
    assert all(metadata.version(library) for library in usual)
    assert "jax" in on_jax and "jax" not in usual


@pytest.fixture(scope="module", params=LEARNERS)
def fit(request, tmp_path_factory):
    """An unbroken run of the train stage, and the eval rows."""
    folder = write_project(tmp_path_factory.mktemp(request.param))
    document = spec_of("") | {"model": MODELS[request.param], "features": {"x": "number", "shop": "category"}}
    spec, artifacts = make_spec(document, folder), build(folder, document).artifacts
    upstream = artifacts["analyze"], artifacts["materialize"]
    fitted, task, data = open_inputs(*upstream)

    def slot(name):
        return Slot(folder / "slots", name, {})

    train(spec, slot("unbroken"), *upstream)
    return SimpleNamespace(
        spec=spec,
        slot=slot,
        upstream=upstream,
        trained=slot("unbroken").find(),
        load=lambda trained: LEARNERS[request.param](spec, fitted, task).load(trained),
        batch=next(data.batches("eval", 1000)),
    )


@pytest.mark.training
def test_a_loaded_model_scores_as_it_did_in_training(fit):
    info, batch = fit.trained.info_as(TrainInfo), fit.batch
    scores = fit.load(fit.trained).scores(batch)
    assert scores.shape == batch["label"].shape and roc_auc_score(batch["label"], scores) > 0.85
    loss = log_loss(batch["label"], expit(scores.astype(np.float64)), sample_weight=batch["weight"])
    assert info.eval_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.training
def test_the_weight_files_hold_all_that_was_learnt(fit):
    assert not fit.trained.damage(checksums=True) and not (fit.trained.folder / CHECKPOINTS).exists()
    bare = fit.slot("bare")
    for name in LEARNER_OPTIONS[fit.spec.learner].weight_files:
        bare.folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(fit.trained.folder / name, bare.folder)
    found, expected = (
        fit.load(each).scores(fit.batch)
        for each in (bare.commit(fit.trained.info_as(TrainInfo)), fit.trained)
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.training
def test_an_interrupted_fit_resumes_to_the_same_model(fit):
    slot, events = fit.slot("broken"), []

    def interrupt(event):
        if any(slot.folder.glob(f"{CHECKPOINTS}/**/*.npz")):
            raise KeyboardInterrupt

    before = progress.listen(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(fit.spec, slot, *fit.upstream)
        assert slot.find() is None
        progress.listen(events.append)
        train(fit.spec, slot, *fit.upstream)
    finally:
        progress.listen(before)
    assert any("Resuming" in event.text for event in events if isinstance(event, progress.Note))
    assert slot.find().info_as(TrainInfo).history == fit.trained.info_as(TrainInfo).history
    np.testing.assert_array_equal(*(fit.load(each).scores(fit.batch) for each in (slot.find(), fit.trained)))


@pytest.mark.training
def test_the_graph_and_the_export_give_the_same_scores(fit):
    predictor = fit.load(fit.trained)
    scores = predictor.scores(fit.batch)
    np.testing.assert_allclose(tf.function(predictor.scores_in_graph)(fit.batch), scores, atol=1e-5)

    slot = fit.slot("evaluated")
    evaluate(fit.spec, slot, *fit.upstream, fit.trained, [])
    assert slot.find().info_as(EvaluationInfo).beats_constant
    rows = pq.read_table(fit.spec.folder / "eval.parquet").to_pylist()
    served = answers(slot.folder / "model", [row | {"shop": str(row["shop"])} for row in rows])
    # The shards hold the rows in an order of their own.
    np.testing.assert_allclose(np.sort(served["probability"]), np.sort(expit(scores)), atol=1e-5)
