"""Write a 3 GB TFRecord file, and measure the memory that `shardmill numpy` takes to convert it."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

from harness.measure import measure
from shardmill.dataset.records import frame

SHAPE = (256, 256, 3)
LIMIT_BYTES = 3 * 2**30


def write_records(path: Path, size: float) -> int:
    image = np.random.default_rng(0).random(SHAPE, np.float32)
    encoder, rows = RecordBatchToExamplesEncoder(), 0
    with path.open("wb") as file:
        while file.tell() < size:
            image[-1, -1, -1] = rows
            row = {"image": [[image.tobytes()]], "label": [[rows]], "name": [[b"photo-%d" % rows]]}
            file.write(frame(encoder.encode(pa.record_batch(row))[0]))
            rows += 1
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3.0)
    parser.add_argument("--scratch", help="a folder with room for twice as much")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        records, out = Path(scratch, "images.tfrecord"), Path(scratch, "arrays")
        rows = write_records(records, options.gigabytes * 1e9)
        tensor = f"image=float32:{','.join(map(str, SHAPE))}"
        result = measure(
            [Path(sys.executable).with_name("shardmill"), "numpy", records, out, "--tensor", tensor]
        )
        images = np.load(out / "image.npy", mmap_mode="r")
        np.testing.assert_array_equal(images[:, -1, -1, -1], np.arange(rows))
        np.testing.assert_array_equal(np.load(out / "label.npy"), np.arange(rows))
        print(
            f"{records.stat().st_size / 1e9:.2f} GB, {rows:,} rows: "
            f"{result.seconds:.0f} s, peak {result.peak_bytes / 2**20:.0f} MiB"
        )
    if result.peak_bytes > LIMIT_BYTES:
        raise SystemExit("That is more than 3 GiB.")


if __name__ == "__main__":
    main()
