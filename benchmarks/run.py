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

import cached
import lookups
import memory
import peers
import predicting
import quality
import quality_adult
import quality_clicks
import quality_flights
import quality_text
import quality_tuning
import readers
import serving
import shapes
import speed
import training
from bench import HERE, clicks, run_cold

SECTIONS = {
    "training": training.rows,
    "peers": peers.rows,
    "cached": cached.rows,
    "polars": speed.polars_rows,
    "start": speed.start_rows,
    "awkward": speed.awkward_rows,
    "libraries": speed.library_rows,
    "input_fn": speed.reader_rows,
    "predict": predicting.rows,
    "scale": speed.scale_rows,
    "memory": memory.rows,
    "shapes": shapes.rows,
    "readers": readers.rows,
    "lookups": lookups.rows,
    "serving": serving.rows,
    "quality": quality.rows,
    "flattery": quality.flattery_rows,
    "tuning": quality_tuning.rows,
    "importance": quality_tuning.importance_rows,
    "adult": quality_adult.rows,
    "flights": quality_flights.rows,
    "text": quality_text.rows,
    "clicks": quality_clicks.auc_rows,
    "clicks-memory": quality_clicks.memory_rows,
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
