"""Usage: python read_rates.py DATASET. One shuffled epoch through each reader, counted as the peers count."""

import json
import sys
import time

import tensorflow as tf

import shardmill


def main(folder: str) -> None:
    data = shardmill.Dataset.open(folder)
    started = time.perf_counter()
    rows = sum(len(batch["label"]) for batch in data.batches("train", 4096, shuffle=True))
    rates = {"Dataset.batches": rows / (time.perf_counter() - started)}

    batches = shardmill.input_fn(data, "train", 4096, shuffle=True)
    started = time.perf_counter()
    rows = int(batches.reduce(0, lambda total, batch: total + tf.size(batch[1])))
    print(json.dumps({**rates, "input_fn": rows / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main(sys.argv[1])
