"""Ingest and validate night after night, with the real readers and writers but without Beam's start-up."""

import itertools
import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from shardmill.checks import validation
from shardmill.spec.load import make_spec
from tests.support.runs.building import Build
from tests.support.runs.in_turn import in_turn


class Nights:
    """`accepted` is the last verdict that refused nothing, unless that night was only a trial."""

    def __init__(self, folder, features, **keys):
        self.folder, self.accepted, self._numbers = folder, None, itertools.count()
        self.document = {"name": "test", "sources": [{"path": "data"}], "features": features, **keys}

    def write(self, name, columns):
        path = self.folder / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pq.write_table)(pa.table(columns), path)
        return path

    def run(self, accept=True, **keys):
        """The findings."""
        self.spec = make_spec(self.document | keys, self.folder)
        run = Build(self.spec, in_turn, "validate")
        run.run_stage("ingest")
        slot = run.store.slot("validate", {"night": next(self._numbers)})
        validation.validate(self.spec, slot, run.partitions, self.accepted)
        self.verdict = slot.find()
        self.refusal = self.verdict.info["refusal"]
        if accept and not self.refusal:
            self.accepted = self.verdict
        return self.verdict.info["findings"]

    def add(self, columns, name=None, **keys):
        self.write(name or f"{next(self._numbers):03}.parquet", columns)
        return self.run(**keys)

    def try_out(self, columns, name="trial.parquet", **keys):
        path = self.write(name, columns)
        findings = self.run(accept=False, **keys)
        path.unlink()
        return findings

    @property
    def histograms(self):
        return json.loads((self.verdict.folder / "histograms.json").read_text())


def kinds(findings):
    return {(each["check"], each["column"], each["level"]) for each in findings}
