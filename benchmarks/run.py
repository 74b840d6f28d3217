"""Usage: python run.py [SECTION...]

Speed and memory:  polars[:parquet|:csv], start, awkward, input_fn, predict[:MODEL[,ROWS]], scale[:COPIES],
                   libraries, training, peers, cached, memory, shapes, readers, lookups[:ROWS], serving
Model quality:     quality[:TABLE,...], flattery[:TABLE,...], adult, text[:plain|:encoder], clicks[:ROWS],
                   clicks-memory[:ROWS], flights, tuning[:TABLE,...], importance[:TABLE,...]

Prints one table. Every ratio is of figures taken in this run, so leave the machine otherwise idle. To train
only our models again, and take the quality sections' peers from the last run, set
SHARDMILL_BENCH_REUSE_PEERS=1. `adult` and `text` read their data from the folder in SHARDMILL_TEST_DATA.
"""

import compileall
import sys

from harness.bench import HERE, clicks, run_cold
from quality import adult, flights, public_tables, text, tuning
from quality import clicks as click_quality
from speed import cached, frameworks, lookups, memory, predicting, readers, serving, shapes, whole_runs
from training import sections as training

SECTIONS = {
    "training": training.rows,
    "peers": frameworks.rows,
    "cached": cached.rows,
    "polars": whole_runs.polars_rows,
    "start": whole_runs.start_rows,
    "awkward": whole_runs.awkward_rows,
    "libraries": whole_runs.library_rows,
    "input_fn": whole_runs.reader_rows,
    "predict": predicting.rows,
    "scale": whole_runs.scale_rows,
    "memory": memory.rows,
    "shapes": shapes.rows,
    "readers": readers.rows,
    "lookups": lookups.rows,
    "serving": serving.rows,
    "quality": public_tables.rows,
    "flattery": public_tables.flattery_rows,
    "tuning": tuning.rows,
    "importance": tuning.importance_rows,
    "adult": adult.rows,
    "flights": flights.rows,
    "text": text.rows,
    "clicks": click_quality.auc_rows,
    "clicks-memory": click_quality.memory_rows,
}


def main(arguments: list[str]) -> int:
    chosen = [each.replace(":", ",").split(",") for each in arguments or SECTIONS]
    if not {name for name, *_ in chosen} <= set(SECTIONS):
        sys.exit(__doc__)
    # An install has bytecode. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled at every start.
    for folder in ("shardmill", "beam_jobs", "trainer", "flows"):
        compileall.compile_dir(HERE.parent / folder, quiet=1)
    run_cold(clicks(1000, 1) / "csv.yaml")  # creates Prefect's database, which a user waits for only once
    print("| Measure | Shardmill | Compared with | Result | Floor | Met |\n|---|---|---|---|---|---|")
    met = True
    for name, *options in chosen:
        for row in SECTIONS[name](*options):
            print(row, flush=True)
            met &= row.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
