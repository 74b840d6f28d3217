"""`shardmill predict` on the click log, beside its model alone on tensors that are ready.

Run as a script, this scores so many rows with a spec's trained model, and prints the seconds that it took.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.bench import ENVIRONMENT, SHARDMILL, WORK, Row, clicks, run_script
from harness.measure import measure
from harness.models import write_spec
from quality.clicks import workload
from shardmill._flows.workers.worker import tuning_variables
from workloads.clicks import CHUNK_ROWS

_TRAINING_ROWS = 500_000


def rows(model: str = "auto", count: str = "5_000_000") -> Iterator[Row]:
    """Yield the whole command's time over the model's own."""
    training, total = workload(_TRAINING_ROWS), int(count)
    document = json.loads(training.read_text()) | {"model": {"type": model}, "train": {"epochs": 1}}
    document["sources"] = [
        each | {"path": str(training.parent / each["path"])} for each in document["sources"]
    ]
    spec = write_spec(WORK / f"predict-{model}", document)
    measure([SHARDMILL, "run", spec], env=ENVIRONMENT, memory=False)
    files = sorted(clicks(20_000_000, 80).glob("*.parquet"))[: total // CHUNK_ROWS]
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        (data := Path(folder, "data")).mkdir()
        for each in files:
            (data / each.name).hardlink_to(each)
        command = [SHARDMILL, "predict", spec, data, "-o", Path(folder, "scores.parquet")]
        ours = measure(command, env=ENVIRONMENT, memory=False).seconds
    alone = run_script("speed/predicting.py", spec, total, settings=tuning_variables())["seconds"]
    title = f"`predict` of {total / 1e6:g}M rows, `{model}`"
    yield Row(title, f"{ours:.1f} s", f"the model alone {alone:.1f} s", ours / alone, 2, at_most=True)


def _seconds_alone(path: str, total: int) -> float:
    import tensorflow as tf

    from shardmill._trainer.learners import LEARNERS
    from shardmill._trainer.train_stage import open_inputs
    from shardmill.spec.load import load_spec
    from shardmill.store.artifacts import Store, open_artifact

    store = Store(spec := load_spec(path))
    analyzed, dataset, trained = (
        open_artifact(store.latest(each)) for each in ("analyze", "materialize", "train")
    )
    fitted, task, data = open_inputs(analyzed, dataset)
    predictor = LEARNERS[spec.learner](spec, fitted, task).load(trained)
    size, names = predictor.batch_rows, [each.name for each in fitted.columns if each.is_input]
    some = itertools.islice(data.batches("train", size), 50)
    batches = [{name: tf.constant(batch[name]) for name in names} for batch in some]
    score = tf.function(predictor.scores_in_graph).get_concrete_function(batches[0])
    score(batches[0])
    started = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), total // size):
        score(batch)
    return time.perf_counter() - started


if __name__ == "__main__":
    print(json.dumps({"seconds": _seconds_alone(sys.argv[1], int(sys.argv[2]))}))
