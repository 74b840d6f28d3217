"""Usage: python on_jax.py JOBS. Runs pickled calls of the train stage in one process, to import JAX once."""

import pickle
import sys
from pathlib import Path
from unittest import mock

from shardmill import progress
from shardmill._trainer.train_stage import train
from shardmill.errors import ShardmillError


def run(arguments, stop_at=None, reader_fault=None):
    """Return the stage's notes, and then its error if it has one."""
    if reader_fault:

        def batches(*_, **__):
            yield from ()
            raise reader_fault

        with mock.patch("shardmill.Dataset.batches", batches):
            return run(arguments)
    notes = []

    def listen(event):
        if isinstance(event, progress.Note):
            notes.append(event.text)
        if stop_at and (arguments[1].folder / f"checkpoints/{stop_at:012}.npz").exists():
            raise ShardmillError("stopped")

    progress.listen(listen)
    try:
        train(*arguments)
    except ShardmillError as error:
        notes.append(str(error))
    return "\n".join(notes)


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    results = {name: run(*job) for name, job in pickle.loads(jobs.read_bytes()).items()}
    jobs.write_bytes(pickle.dumps(results))
