"""An executor for tests of the flows' own logic, which makes real shards and neither fits nor trains."""

from unittest import mock

from shardmill._flows.workers.worker import call_by_name
from shardmill.features.fitted import Fitted
from shardmill.serving.publishing import MODEL
from shardmill.serving.served import Served
from shardmill.store.records import Comparison, EvaluationInfo, TrainInfo

METRICS = {"loss": 0.25, "accuracy": 0.9, "auc": 0.95, "pr_auc": 0.95}


def _train(spec, slot, analyzed, dataset, warm_from=None, *_):
    (slot.fresh_folder() / "variables.npz").write_text(slot.key)
    info = TrainInfo(
        device="CPU",
        started_from=warm_from and int(warm_from.name),
        epochs=1,
        steps=1,
        batch_size=1,
        learning_rate=0.1,
        best_epoch=1,
        stopped_early=False,
        rows_per_second=1,
        input_wait_share=0,
        history=[{"epoch": 1, "step": 1, "train_loss": 0.5, **METRICS}],
    )
    slot.commit(info)


def _evaluate(spec, slot, analyzed, *_):
    (model := slot.fresh_folder() / MODEL).mkdir()
    (model / "saved_model.pb").write_text(slot.key * 4)
    classes = Fitted.load(analyzed.folder).label.classes
    Served(features=spec.features, label=spec.label, classes=classes).save(model)
    slot.commit(EvaluationInfo(metrics=METRICS, beats_constant=True, against_constant=""))


def _compare(slot, *arguments):
    slot.fresh_folder()
    slot.commit(Comparison(rows=arguments[-1], metrics=METRICS, published_metrics=METRICS, loss_by_chance=0))


def _analyze(*arguments):
    """Fit the real statistics, and leave out tf.Transform's graph, which only an export reads."""
    with mock.patch("shardmill._beam_jobs.preprocessing.write_transform"):
        call_by_name("_beam_jobs.analyze:analyze", *arguments)


_CANNED = {"analyze": _analyze, "train": _train, "evaluate": _evaluate, "compare": _compare}


def canned(function, *arguments):
    """Run the Beam jobs, and write a binary model's artifacts without training it."""
    if stand_in := _CANNED.get(function.partition(":")[2]):
        stand_in(*arguments)
    else:
        call_by_name(function, *arguments)
