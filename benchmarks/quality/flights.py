"""The test AUC of `examples/flights`, against that of the same spec without its tables."""

import json
import runpy
import shutil
from collections.abc import Iterator

from harness.bench import ENVIRONMENT, HERE, SHARDMILL, WORK, Row
from harness.measure import measure
from shardmill.spec.load import parse_yaml

EXAMPLE = HERE.parent / "examples" / "flights"


def rows() -> Iterator[Row]:
    shutil.rmtree(folder := WORK / "flights", ignore_errors=True)
    runpy.run_path(str(EXAMPLE / "unpack.py"))["main"](folder / "data")
    spec = parse_yaml((EXAMPLE / "pipeline.yaml").read_bytes(), "the example")
    own = {
        name: each
        for name, each in spec["features"].items()
        if not isinstance(each, dict) or "from" not in each
    }
    scores = []
    for each in (spec, spec | {"tables": None, "features": own}):
        (folder / "spec.yaml").write_text(json.dumps(each))
        command = [SHARDMILL, "run", folder / "spec.yaml", "--until", "evaluate", "--json"]
        scores.append(
            json.loads(measure(command, env=ENVIRONMENT, memory=False).stdout)["test_metrics"]["auc"]
        )
    joined, alone = scores
    yield Row("Late flights, test AUC", f"{joined:.3f}", "", joined, 0.7, unit="", digits=3)
    yield Row(
        "…gain from the tables", "", f"without them, {alone:.3f}", joined - alone, 0.06, unit="", digits=3
    )
