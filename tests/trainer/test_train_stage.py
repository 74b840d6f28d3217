"""How `train.class_weight` is read."""

import pytest

from shardmill._trainer.base import Team
from shardmill._trainer.train_stage import _wait_for_result, class_weights
from shardmill.errors import SpecError, TransientError
from shardmill.spec.load import parse_yaml
from shardmill.spec.training import TrainSpec
from shardmill.store.artifacts import Slot
from shardmill.store.records import Record


def test_class_weights():
    classes, rows = ["cat", "dog", "eel"], [90, 10, 0]
    assert class_weights(TrainSpec(class_weight="balanced"), classes, rows) == pytest.approx((50 / 90, 5, 1))
    assert class_weights(TrainSpec(class_weight={"dog": 3}), classes, rows) == (1, 3, 1)
    with pytest.raises(SpecError, match="no class 'dogs'. Did you mean 'dog'"):
        class_weights(TrainSpec(class_weight={"dogs": 3}), classes, rows)
    with pytest.raises(SpecError, match="would weigh 0"):
        class_weights(TrainSpec(class_weight={"cat": 0, "dog": 0}), classes, rows)


def test_a_weighted_class_may_be_spelt_as_in_the_data():
    def weights(written, *classes):
        return class_weights(TrainSpec(class_weight=parse_yaml(written, "spec")), list(classes), [9, 1])

    for name in ("true", "True", "TRUE"):
        assert weights(f"{{{name}: 5}}", "false", "true") == (1, 5)
    assert weights("{0: 2, 1.0: 5}", "0", "1") == (2, 5)
    assert weights("{007: 2, 1.50: 5}", "007", "1.50") == (2, 5)
    with pytest.raises(SpecError, match="the class 'true' is given twice"):
        weights("{True: 5, TRUE: 2}", "false", "true")


def test_a_worker_that_has_left_is_a_fault_only_while_the_result_is_missing(tmp_path):
    class Deserted(Team):
        def from_chief(self, number=0):
            raise TransientError("Another worker has stopped.")

    slot = Slot(tmp_path, "train", {})
    with pytest.raises(TransientError):
        _wait_for_result(Deserted(), slot)
    slot.fresh_folder()
    slot.commit(Record())
    assert _wait_for_result(Deserted(), slot) is None
