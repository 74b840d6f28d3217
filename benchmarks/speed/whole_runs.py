"""Whole runs beside a hand-written Polars script and beside the first release, and one very large run."""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.bench import (
    CURRENT,
    ENVIRONMENT,
    GIB,
    HERE,
    SHARDMILL,
    WORK,
    Install,
    Row,
    clicks,
    rate,
    run_cold,
    run_script,
)
from harness.measure import measure
from harness.models import PEERS_PYTHON
from speed.shapes import SHAPES, spec_for

RELEASE = "818f725"
_MILLION, _FILE_ROWS = 1_000_000, 250_000
_TURNS = 3
_Figure = Callable[[Install], float]


def _log(rows: int) -> Path:
    return clicks(rows, rows // _FILE_ROWS)


def polars_rows(*suffixes: str) -> Iterator[Row]:
    """Yield our time for 20M rows over the script's, from Parquet and from CSV."""
    folder = _log(20 * _MILLION)
    for suffix, title, limit in (("parquet", "Parquet", 1), ("csv", "CSV", 0.45)):
        if suffix in (suffixes or [suffix]):
            with tempfile.TemporaryDirectory(dir=WORK) as output:
                script = [PEERS_PYTHON, HERE / "peers/polars_script.py", folder, output, suffix]
                theirs = measure(script, memory=False).seconds
            ours = run_cold(folder / f"{suffix}.yaml")[0].seconds
            yield Row(
                f"20M rows from {title}",
                f"{ours:.1f} s",
                f"Polars {theirs:.1f} s",
                ours / theirs,
                limit,
                True,
            )


def _released() -> Install:
    """Return the release, which is installed on first use."""
    target = WORK / "release"
    if not target.exists():
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            install = [SHARDMILL.with_name("uv"), "pip", "install", "--quiet", "--python", sys.executable]
            subprocess.run(
                [*install, "--no-deps", "--compile-bytecode", "--target", target, source], check=True
            )
    return Install(target / "bin/shardmill", {"PYTHONPATH": f"{target}{os.pathsep}{HERE}"})


def _in_turns(figure: _Figure, turns: int = _TURNS, peer: Callable[[], float] | None = None) -> list[float]:
    """Return the median figures of this code and of `peer`, by default the release, which take turns."""
    pairs = [(figure(CURRENT), peer() if peer else figure(_released())) for _ in range(turns)]
    return [statistics.median(each) for each in zip(*pairs, strict=True)]


def _timed(title: str, limit: float, seconds: _Figure, turns: int = _TURNS) -> Row:
    ours, theirs = _in_turns(seconds, turns)
    return Row(title, f"{ours:.1f} s", f"{RELEASE} {theirs:.1f} s", ours / theirs, limit, at_most=True)


def _cold(spec: Path) -> _Figure:
    return lambda install: run_cold(spec, install=install)[0].seconds


def _cached(spec: Path) -> _Figure:
    def cached(install: Install) -> float:
        store = f"store={WORK / ('cached' if install is CURRENT else 'cached-release')}"
        command = [install.program, "run", spec, "--until", "materialize", "--json", "--set", store]
        while True:
            run = measure(command, env=ENVIRONMENT | install.variables, memory=False)
            if json.loads(run.stdout)["outcome"] == "unchanged":
                return run.seconds

    return cached


def start_rows() -> Iterator[Row]:
    """Yield the times of a small run and of one that has nothing to do, over the release's."""
    spec = _log(_MILLION) / "parquet.yaml"
    yield _timed("1M rows from Parquet", 0.6, _cold(spec))
    yield _timed("A fully cached run", 0.5, _cached(spec))


def awkward_rows() -> Iterator[Row]:
    """Yield the times of many columns and of many files, over the release's."""
    for title in list(SHAPES)[:2]:
        yield _timed(title, 0.25, _cold(spec_for(*SHAPES[title])), turns=1)


def _libraries_alone(files: list[Path]) -> float:
    script = [sys.executable, HERE / "peers/libraries_alone.py", *files]
    return measure(script, env=ENVIRONMENT, memory=False).seconds


def library_rows() -> Iterator[Row]:
    """Yield our times over those of `libraries_alone.py`, which no tuning of Shardmill could shorten."""
    small, large = _log(_MILLION), _log(20 * _MILLION)
    runs = {"A fully cached run": (_cached(small / "parquet.yaml"), [], _TURNS)}
    cold = {
        "1M rows from Parquet": (small / "parquet.yaml", "*.parquet", _TURNS),
        **{title: (spec_for(*SHAPES[title]), "part*", 1) for title in list(SHAPES)[:2]},
        "20M rows from Parquet": (large / "parquet.yaml", "*.parquet", 1),
        "20M rows from CSV": (large / "csv.yaml", "*.csv", 1),
    }
    for title, (spec, pattern, turns) in cold.items():
        runs[title] = _cold(spec), sorted(spec.parent.glob(pattern)), turns
    for title, (seconds, files, turns) in runs.items():
        ours, alone = _in_turns(seconds, turns, functools.partial(_libraries_alone, files))
        yield Row(title, f"{ours:.1f} s", f"the libraries alone {alone:.1f} s", ours / alone, None)


def reader_rows() -> Iterator[Row]:
    """Yield the rate of a shuffled `input_fn` over the release's, on the same shards of 20M rows."""
    spec = _log(20 * _MILLION) / "parquet.yaml"
    dataset = run_cold(spec, keep=True)[1]["dataset"]
    ours, theirs = _in_turns(
        lambda install: run_script("speed/read_rates.py", dataset, settings=install.variables)["input_fn"]
    )
    yield Row("`input_fn`, shuffled", rate(ours), f"{RELEASE} {rate(theirs)}", ours / theirs, 1.8)


def scale_rows(copies: str = "10") -> Iterator[Row]:
    """Yield the time and the memory of so many times 20M rows, over those of 20M.

    Each copy of the files is a set of hard links in a folder of its own, so the sources take no more room.
    """
    source, runs = _log(20 * _MILLION), []
    for count in (1, int(copies)):
        shutil.rmtree(folder := WORK / "scale", ignore_errors=True)
        for number in range(count):
            # The folder's name becomes a column, so no copy is taken for another's cached rows.
            (copy := folder / f"copy={number}").mkdir(parents=True)
            for path in source.glob("*.parquet"):
                (copy / path.name).hardlink_to(path)
        spec = Path(shutil.copy(source / "parquet.yaml", folder))
        run, summary = run_cold(spec, "--set", "sources.0.path=*/*.parquet", memory=True)
        assert summary["rows"]["read"] == count * 20 * _MILLION
        runs.append(run)
    (small, large), title = runs, f"{20 * int(copies)}M rows from Parquet"
    few, many = (each.peak_bytes / GIB for each in runs)
    yield Row("Peak memory, 20M rows from Parquet", f"{few:.2f} GiB", "", few, 1.5, True, " GiB")
    times = f"{large.seconds:.0f} s", f"20M rows {small.seconds:.0f} s"
    yield Row(title, *times, large.seconds / small.seconds, 1.1 * int(copies), at_most=True)
    yield Row(
        "…its peak memory", f"{many:.2f} GiB", f"20M rows {few:.2f} GiB", many / few, 1.25, at_most=True
    )
