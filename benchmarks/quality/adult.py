"""The default model's AUC on Adult's own test file, with the spec that `shardmill init` drafts."""

import json
from collections.abc import Iterator

from harness.bench import ENVIRONMENT, HERE, SHARDMILL, WORK, Row
from harness.measure import measure
from harness.models import public_data, train, write_spec
from shardmill.spec.load import parse_yaml

_EXAMPLE = HERE.parent / "examples/adult/pipeline.yaml"


def rows() -> Iterator[Row]:
    """Draft a spec from adult.data, add adult.test as its test split, and yield the AUC there."""
    if not (data := public_data("adult")):
        return
    draft = WORK / "adult/draft.yaml"
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    # The files have no header, so `init` is told the columns' names and nothing else.
    example = parse_yaml(_EXAMPLE.read_text(), "example")
    source = {"path": str(data / "adult.data"), "format": "csv"}
    source["column_names"] = example["sources"][0]["column_names"]
    command = [SHARDMILL, "init", json.dumps(source), "--label", "income", "-o", draft]
    measure(command, env=ENVIRONMENT, memory=False)

    spec = parse_yaml(draft.read_text(), "draft")
    # adult.test opens with a line of junk, and ends its labels with a full stop.
    spec["sources"].append(
        spec["sources"][0] | {"path": str(data / "adult.test"), "skip_rows": 1, "split": "test"}
    )
    spec["label"]["positive"] = example["label"]["positive"]
    ours = train(write_spec(draft.parent, spec))
    auc = ours.metrics["auc"]
    yield Row(
        "Adult as drafted, AUC", f"{auc:.4f} in {ours.seconds:.1f} s", "", auc, 0.927, unit="", digits=4
    )
