"""What `model.type: auto` learns, stores and exports."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from shardmill import progress
from shardmill._trainer.base import CHECKPOINTS
from shardmill._trainer.blend import learner
from shardmill._trainer.evaluate_stage import evaluate
from shardmill._trainer.train_stage import open_inputs, train
from shardmill.spec.load import make_spec
from shardmill.store.records import TrainInfo
from tests.support import ROOT
from tests.support.models.fitting import fit_table
from tests.support.runs.nights import FEATURES, answers, make_rows, night, write_rows
from tests.support.runs.reporting import reported
from tests.support.waiting import listening

JAX_PYTHON = ROOT / ".venv-jax/bin/python"
needs_jax = pytest.mark.skipif(not JAX_PYTHON.exists(), reason="`make test` builds .venv-jax")
REGRESSION = {"column": "y", "task": "regression"}
SPEC = {
    "name": "test",
    "sources": [{"path": f"{split}.parquet", "split": split} for split in ("train", "eval")],
    "features": FEATURES | {"wide": {"type": "number_list", "shape": [40]}},
    "label": {"column": "band", "task": "multiclass", "weight": "share"},
    "model": {"type": "auto", "hidden": [16], "trees": {"rounds": 30}},
    "train": {"epochs": 3, "class_weight": "balanced", "checkpoint_every": 10},
}


def rows_of(count, seed):
    random = np.random.default_rng(seed)
    rows = [row | {"wide": random.normal(size=40).tolist()} for row in make_rows(count, seed)]
    return [row | {"price": np.nan} if place % 9 == 0 else row for place, row in enumerate(rows)]


EVAL = rows_of(150, 1)


def eval_loss(probabilities, labels, weights):
    return log_loss(labels, probabilities / probabilities.sum(axis=1, keepdims=True), sample_weight=weights)


def exported_loss(model):
    labels, weights = ([row[name] for row in EVAL] for name in ("band", "share"))
    return eval_loss(answers(model, EVAL)["probability"].astype(np.float64), labels, weights)


@pytest.fixture(scope="module")
def halves():
    """Make every blend half net and half trees, so that a fault in either shows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "_SHARES", np.array([0.5]))
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, halves):
    folder = tmp_path_factory.mktemp("blend")
    write_rows(folder / "train.parquet", rows_of(600, 0))
    write_rows(folder / "eval.parquet", EVAL)
    run = night(folder, SPEC)
    run.upstream, run.trained = (
        (run.artifacts["analyze"], run.artifacts["materialize"]),
        run.artifacts["train"],
    )
    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "auto"),
        ({"model": {"trees": {"rows": 1000}}}, "auto"),
        ({"model": {"hidden": [8]}}, "mlp"),
        ({"model": {"dropout": 0}}, "mlp"),
        ({"features": {"photo": FEATURES["photo"]}}, "cnn"),
        ({"features": {"photo": FEATURES["photo"]}, "model": {"trees": {}}}, "auto"),
    ],
)
def test_the_default_type(tmp_path, changes, expected):
    document = {
        "name": "test",
        "sources": {"path": "t.csv"},
        "features": {"x": "number"},
        "label": REGRESSION,
    }
    assert make_spec(document | changes, tmp_path).model_type == expected


@pytest.mark.training
def test_the_export_of_every_feature_type_has_the_loss_that_training_saw(run):
    blend = run.trained.info_as(TrainInfo).blend
    assert exported_loss(run.summary["published_model"]) == pytest.approx(blend.loss, rel=1e-4)
    assert run.summary["metrics"]["loss"] == pytest.approx(blend.loss, rel=1e-4)
    assert blend.loss < (blend.net_loss + blend.trees_loss) / 2 and run.summary["metrics"]["accuracy"] > 0.65


@pytest.mark.training
def test_the_report_tells_of_both_parts(run):
    page = reported(run.spec.folder, SPEC).page.read_text()
    rounds = run.trained.info_as(TrainInfo).blend.rounds
    assert rounds in (10, 20, 30)  # the best of those at which the eval loss is measured
    assert f"50.0% a net and 50.0% boosted trees, of {rounds} rounds." in page


LOADING = """
import sys
sys.modules["xgboost"] = sys.modules["shardmill"] = None
import keras, numpy as np
model, batch = keras.saving.load_model(sys.argv[1]), np.load(sys.argv[2])
print(model.predict({name: batch[name] for name in model.input}, verbose=0).tolist())
"""


@pytest.mark.training
@pytest.mark.parametrize(
    ("python", "backend"), [(sys.executable, "tensorflow"), pytest.param(JAX_PYTHON, "jax", marks=needs_jax)]
)
def test_keras_alone_loads_the_whole_model(run, tmp_path, python, backend):
    (batch,) = open_inputs(*run.upstream)[2].batches("eval", 1000)
    np.savez(tmp_path / "batch.npz", **batch)
    command = [python, "-P", "-c", LOADING, run.trained.folder / "model.keras", tmp_path / "batch.npz"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KERAS_BACKEND": backend}
    )
    assert done.returncode == 0, done.stderr
    loss = eval_loss(softmax(json.loads(done.stdout), axis=1), batch["label"], batch["weight"])
    assert loss == pytest.approx(run.summary["metrics"]["loss"], rel=1e-4)


@pytest.mark.training
def test_a_fit_that_is_broken_among_the_trees_ends_with_the_same_bytes(run):
    slot = run.store.slot("train", {"test": "broken"})

    def interrupt(event):
        if any(slot.folder.glob(f"{CHECKPOINTS}/trees/*.npz")):
            raise KeyboardInterrupt

    before = progress.listen(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(run.spec, slot, *run.upstream)
    finally:
        progress.listen(before)
    with listening(events=True) as events:
        train(run.spec, slot, *run.upstream)
    assert progress.Note("Resuming the trees at round 10.") in events
    assert sum(each.share for each in events if isinstance(each, progress.Advance)) == pytest.approx(1)
    assert slot.find().files["weights.npz"] == run.trained.files["weights.npz"]


@pytest.mark.training
@needs_jax
def test_what_jax_trains_in_half_precision_is_exported_with_its_loss(run, tmp_path):
    settings = SPEC["train"] | {"backend": "jax", "precision": "mixed_bfloat16"}
    spec = make_spec(SPEC | {"train": settings}, run.spec.folder)
    trained, evaluated = (run.store.slot(kind, {"backend": "jax"}) for kind in ("train", "evaluate"))
    (jobs := tmp_path / "jobs").write_bytes(pickle.dumps({"blend": [(spec, trained, *run.upstream)]}))
    command = ["env", "KERAS_BACKEND=jax", JAX_PYTHON, "-P", ROOT / "tests/support/models/on_jax.py", jobs]
    subprocess.run(command, check=True)
    assert (
        "The trees grow on this machine's CPU, in full precision." in pickle.loads(jobs.read_bytes())["blend"]
    )

    blend, on_tensorflow = (each.info_as(TrainInfo).blend for each in (trained.find(), run.trained))
    assert blend.trees_loss == pytest.approx(on_tensorflow.trees_loss, rel=0.05)
    assert blend.net_loss == pytest.approx(on_tensorflow.net_loss, rel=0.25)
    evaluate(spec, evaluated, *run.upstream, trained.find(), ())
    assert exported_loss(evaluated.folder / "model") == pytest.approx(blend.loss, rel=1e-3)


@pytest.mark.training
def test_sentinels_tails_raw_codes_and_gaps_leave_both_parts_near_the_noise(tmp_path):
    random, rows = np.random.default_rng(0), 4000
    z, is_odd = random.normal(size=(4, rows)), random.random((2, rows)) < [[0.03], [0.25]]
    columns = {
        "sentinel": np.where(is_odd[0], -999_999_999.0, z[0]),
        "tail": np.exp(4 * z[1]),
        "code": 90_000.0 + 1000 * z[2].round(),
        "gaps": np.where(is_odd[1], np.nan, z[3]),
        "y": z[0] * ~is_odd[0] + z[1] + z[2].round() % 2 + np.where(is_odd[1], 3, z[3]),
    }
    columns["y"] += random.normal(0, 0.3, rows)
    features = dict.fromkeys(("sentinel", "tail", "gaps"), "number")
    features["code"] = {"type": "number", "scale": "none"}
    blend = fit_table(tmp_path, columns, {"features": features, "label": REGRESSION}).info.blend
    assert max(blend.net_loss, blend.trees_loss) ** 0.5 < 0.45 and blend.loss**0.5 < 0.37


@pytest.mark.training
def test_text_alone_is_read_with_the_order_of_its_words(tmp_path):
    # Both texts of a pair have the same words, so that only their order tells the label.
    random, names = np.random.default_rng(0), ["ann", "bo", "cy", "di"]
    pairs = [random.choice(4, 2, replace=False) for _ in range(600)]
    columns = {"news": [f"{names[a]} beat {names[b]}" for a, b in pairs], "y": [a < b for a, b in pairs]}
    spec = {"features": {"news": "text"}, "label": {"column": "y", "task": "binary"}, "train": {"steps": 200}}
    fit = fit_table(tmp_path, columns, spec)
    np.testing.assert_allclose(expit(fit.scores), columns["y"][480:], atol=0.3)


@pytest.mark.training
def test_with_many_classes_the_net_works_alone_and_says_so(tmp_path):
    shop = np.arange(1000) % 40
    spec = {"features": {"shop": "category"}, "label": {"column": "y", "task": "multiclass"}}
    fit = fit_table(tmp_path, {"shop": shop, "y": shop}, spec | {"train": {"steps": 200}})
    assert fit.scores.argmax(axis=1).tolist() == shop[800:].tolist()
    assert fit.info.blend is None and "With 40 classes, `auto` grows no trees." in fit.notes
