"""Replay 2013 with nightly.yaml: each month's file arrives, and the spec runs."""

import argparse
import csv
import shutil
import zipfile
from collections import defaultdict
from pathlib import Path

import unpack

import shardmill

HERE = Path(__file__).parent
METRES_A_MILE = 1609.344


def write_months(folder: Path) -> None:
    with zipfile.ZipFile(unpack.PACKED / "flights.csv.zip") as zipped:
        header, *lines = zipped.read("flights.csv").splitlines(keepends=True)
    month = header.split(b",").index(b"month")
    by_month = defaultdict(list)
    for line in lines:
        by_month[int(line.split(b",")[month])].append(line)
    folder.mkdir(exist_ok=True)
    for number, rows in by_month.items():
        (folder / f"2013-{number:02}.csv").write_bytes(b"".join([header, *rows]))


def copy_in_metres(source: Path, target: Path) -> None:
    with source.open(newline="") as miles, target.open("w", newline="") as metres:
        rows = csv.DictReader(miles)
        writer = csv.DictWriter(metres, rows.fieldnames)
        writer.writeheader()
        writer.writerows({**row, "distance": round(int(row["distance"]) * METRES_A_MILE)} for row in rows)


def run(night: str) -> str:
    try:
        summary = shardmill.run(HERE / "nightly.yaml")
    except shardmill.ShardmillError as error:
        if error.summary["outcome"] not in ("data_refused", "not_published"):
            raise
        summary = error.summary
    scores = [
        f"{summary[key]['auc']:.3f}" if key in summary else "" for key in ("metrics", "published_metrics")
    ]
    sharded = summary["stages"].get("materialize", {}).get("partitions_ran", "")
    return f"| {night} | `{summary['outcome']}` | {sharded} | {' | '.join(scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, choices=range(1, 13), default=12, help="stop after this month")
    parser.add_argument(
        "--metres", type=int, metavar="MONTH", help="this month first arrives in the wrong unit"
    )
    options = parser.parse_args()

    write_months(HERE / "data")
    arrived = HERE / "data/arrived"
    arrived.mkdir(exist_ok=True)
    table = ["| Night | Outcome | Partitions sharded | AUC | Live model's AUC |", "|---|---|---|---|---|"]
    for month in range(1, options.months + 1):
        file = HERE / f"data/2013-{month:02}.csv"
        if (arrived / file.with_stem(f"2013-{month + 1:02}").name).exists():
            continue  # an earlier replay got further
        if month == options.metres:
            copy_in_metres(file, arrived / file.name)
            table.append(run(f"{file.stem}, in metres"))
        shutil.copyfile(file, arrived / file.name)
        table.append(run(file.stem))
    print("\n".join(table))


if __name__ == "__main__":
    main()
