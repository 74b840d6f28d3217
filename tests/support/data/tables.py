"""Write small tables, and read back what a build has made of their rows."""

import csv

from shardmill.reading.chunks import read_chunk
from shardmill.reading.jobs import chunks_of
from shardmill.spec.sources import SPLITS
from tests.support.data.reading import as_python
from tests.support.runs.building import build


def write_csv(path, rows):
    """Write dictionaries as a CSV file, with an empty cell for None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def rows_of(run):
    """The ingested rows with their `split`, by their `id` as a number. A missing number is None."""
    found = {}
    for split in SPLITS:
        for path in chunks_of(run.ingested, split):
            for row in read_chunk(path).to_pylist():
                number = int(row.pop("id"))
                found[number] = {name: as_python(value) for name, value in row.items()} | {"split": split}
    return dict(sorted(found.items()))


def ingested(folder, features, **keys):
    """Ingest `rows.csv`, or the `sources` in `keys`, and return the run."""
    spec = {"sources": {"path": "rows.csv"}, "features": {"id": "keep", **features}, **keys}
    return build(folder, spec, until="ingest")


def column(run, name):
    return [row[name] for row in rows_of(run).values()]


def shards_of(run):
    """The checksums of the dataset's shards, in the order of their names."""
    files = sorted(run.artifacts["materialize"].files.items())
    return [entry["xxh3_128"] for name, entry in files if name.split("/")[0] in SPLITS]
