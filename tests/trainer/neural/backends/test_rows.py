"""Large embedding tables are updated by row."""

import numpy as np
import pytest

from shardmill._trainer.neural.backends import rows
from shardmill._trainer.neural.checkpoints import Checkpoints, State, values_of
from tests.support.models.row_models import (
    BATCH,
    IDS,
    RATE,
    STEPS,
    WIDTH,
    alone,
    steep,
    train,
    twice,
    unsafe,
    write_dataset,
)

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rows"))


def by_hand(data, start, optimizer):
    """Train the model `alone` in NumPy, one row at a time."""
    table, memory = start.astype(float), np.zeros((IDS, WIDTH))
    for step, batch in enumerate(data.batches("train", BATCH, shuffle=True, epochs=2)):
        rate = RATE * (1 + np.cos(np.pi * step / STEPS)) / 2
        errors = 1 / (1 + np.exp(-table[batch["ids"]].sum(axis=(1, 2)))) - batch["label"]
        for row in np.unique(batch["ids"]):
            gradient = errors @ (batch["ids"] == row).sum(axis=1) / BATCH
            if optimizer == "sgd":
                memory[row] = 0.9 * memory[row] + rate * gradient
                table[row] -= memory[row]
            elif optimizer == "adagrad":
                memory[row] += gradient**2
                table[row] -= rate * gradient / np.sqrt(memory[row] + 1e-3 + 1e-7)
            elif optimizer == "rmsprop":
                memory[row] = 0.9 * memory[row] + 0.1 * gradient**2
                table[row] -= rate * gradient / np.sqrt(memory[row] + 1e-7)
            else:
                memory[row] = 0.999 * memory[row] + 0.001 * gradient**2
                table[row] *= 1 - rate * 0.004 * (optimizer == "adamw")
                table[row] -= rate * gradient / np.sqrt(memory[row] / (1 - 0.999 ** (step + 1)))
    return table


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "adagrad", "rmsprop", "sgd"])
def test_each_optimizer_moves_the_rows_that_it_sees_and_no_others(data, optimizer):
    run = train(data, alone, optimizer=optimizer)
    np.testing.assert_allclose(run.after[0], by_hand(data, run.before[0], optimizer), atol=2e-5)
    np.testing.assert_array_equal(run.after[0][30:-2], run.before[0][30:-2])


def test_several_look_ups_of_a_table_give_the_dense_gradient(data, monkeypatch):
    # The first step of SGD is the gradient itself.
    by_row = train(data, twice, steps=1, optimizer="sgd")
    monkeypatch.setattr(rows, "BY_ROW_FROM_WEIGHTS", np.inf)
    dense = train(data, twice, steps=1, optimizer="sgd")
    assert len(by_row.stepper._rows.tables) == 1 and not dense.stepper._rows.tables
    assert np.abs(dense.after[0] - dense.before[0]).max() > 1e-3
    for ours, expected in zip(by_row.after, dense.after, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_tied_regularized_and_constrained_tables_stay_with_the_dense_optimizer(data, monkeypatch):
    found = train(data, unsafe)
    monkeypatch.setattr(rows, "BY_ROW_FROM_WEIGHTS", np.inf)
    np.testing.assert_equal(found.after, train(data, unsafe).after)


def test_float16_unscales_the_rows_and_skips_a_step_that_overflows(data):
    full = train(data, twice, optimizer="sgd")
    half = train(data, twice, optimizer="sgd", precision="mixed_float16")
    assert half.stepper._rows.tables and half.loss != full.loss
    np.testing.assert_allclose(half.after[0], full.after[0], atol=1e-3)

    skipped = train(data, steep, steps=1, precision="mixed_float16")
    np.testing.assert_equal(skipped.after, skipped.before)
    assert not skipped.stepper._rows.memories[0].numpy().any()
    assert skipped.stepper._optimizer.dynamic_scale.numpy() == 2**14


def test_a_checkpoint_resumes_to_the_same_weights(data, tmp_path):
    unbroken, broken, resumed = (train(data, twice, steps).stepper for steps in (STEPS, 2, 0))
    Checkpoints(tmp_path, broken.variables).save(State(step=2), [])
    state, _ = Checkpoints(tmp_path, resumed.variables).restore()
    with resumed.reading(data, state.step):
        resumed.take(STEPS - 2, 0.0)
    np.testing.assert_equal(values_of(resumed.variables), values_of(unbroken.variables))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_checkpoint_of_dense_updates_is_not_misread(data, tmp_path, monkeypatch, optimizer):
    by_row = train(data, twice, 0, optimizer=optimizer).stepper
    monkeypatch.setattr(rows, "BY_ROW_FROM_WEIGHTS", np.inf)
    dense = train(data, twice, 0, optimizer=optimizer)
    Checkpoints(tmp_path, dense.stepper.variables).save(State(step=2), dense.after)
    assert Checkpoints(tmp_path, by_row.variables).restore() == (State(), [])


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_xla_changes_no_result(data, monkeypatch, precision):
    plain = train(data, twice, optimizer="adagrad", precision=precision)
    monkeypatch.setattr("shardmill._trainer.neural.backends.tf_devices.accelerators", lambda: ["CPU:0"])
    compiled = train(data, twice, optimizer="adagrad", precision=precision)
    assert compiled.stepper._compiles and compiled.stepper._rows.tables
    np.testing.assert_allclose(
        compiled.after[0], plain.after[0], atol=1e-5 if precision == "float32" else 1e-2
    )
