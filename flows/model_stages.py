"""The stages from shards to a published model."""

from shardmill.errors import DataError

from . import keys
from .context import Context, StageResult
from .display import plural
from .publishing import MODEL, Published, check_gate


def train(run: Context) -> StageResult:
    if not (rows := run.summary["rows"])["eval"]:
        raise DataError(
            f"None of the {rows['read']:,} rows is in the eval split, which training needs. "
            "Raise `split.eval`, or stop with `--until materialize`."
        )
    upstream = run.artifacts["analyze"], run.artifacts["materialize"]
    artifact, ran = run.ensure(
        "train",
        run.store.slot("train", keys.train(run.spec, upstream[1])),
        lambda slot: run.execute("_trainer.train_stage:train", run.spec, slot, *upstream),
    )
    info = artifact.info
    run.summary |= {"training": str(artifact.folder), "device": info["device"]}
    early = f", stopped early (best: {info['best_epoch']})" if info["stopped_early"] else ""
    return StageResult(ran, f"{plural(info['epochs'], 'epoch')} on {info['device']}{early}")


def evaluate(run: Context) -> StageResult:
    upstream = [run.artifacts[stage] for stage in ("analyze", "materialize", "train")]
    chunks = [
        each.used.folder / chunk["file"]
        for each in run.partitions
        for chunk in each.used.info["chunks"]
        if chunk["split"] == "eval"
    ]
    artifact, ran = run.ensure(
        "evaluate",
        run.store.slot("evaluate", keys.evaluate(run.spec, upstream[2])),
        lambda slot: run.execute("_trainer.evaluate_stage:evaluate", run.spec, slot, *upstream, chunks),
    )
    run.summary["model"] = str(artifact.folder / MODEL)
    run.summary |= {key: artifact.info[key] for key in ("metrics", "test_metrics") if key in artifact.info}
    metrics = artifact.info["metrics"]
    headline = next(name for name in ("auc", "accuracy", "rmse") if name in metrics)
    return StageResult(ran, f"{headline} {metrics[headline]:.4g}")


def publish(run: Context) -> StageResult:
    published, evaluated = Published(run.store), run.artifacts["evaluate"]
    check_gate(run.spec, evaluated)
    if ran := "publish" in run.forced or not published.holds(evaluated):
        published.publish(evaluated)
    folder = published.folder()
    assert folder is not None
    run.summary["published_model"] = str(folder)
    return StageResult(ran, f"version {folder.name}")
