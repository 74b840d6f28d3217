"""Usage: python libraries_alone.py [FILE...]. The least that a run asks of its libraries, and no other work.

Without files, that is a flow of four empty tasks on a temporary Prefect server. With files, a child process
meanwhile decodes them in a Beam job, and writes a tf.Transform output that passes their columns through. No
row is typed, counted or written.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from shardmill._flows.automation.entry import spare_server
from shardmill._flows.workers.processes import collect_seldom, importing


def decode(path: str, use_threads: bool = False) -> list[str]:
    """Read a file as Shardmill's sources have Arrow read it, and return its columns' names."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    if path.endswith(".csv"):
        return pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=use_threads)).column_names
    text = [each.name for each in pq.read_schema(path) if each.type == pa.string()]
    return pq.ParquetFile(path, read_dictionary=text).read(use_threads=use_threads).column_names


def work(paths: list[str]) -> None:
    os.environ.update(TF_USE_LEGACY_KERAS="1", CUDA_VISIBLE_DEVICES="")
    with importing():
        import apache_beam as beam
        import tensorflow as tf
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        from shardmill._beam_jobs.preprocessing import _write_graph

    specs = dict.fromkeys(decode(paths[0], use_threads=True), tf.TensorSpec([None], tf.float32))
    options = PipelineOptions([], direct_num_workers=os.cpu_count(), save_main_session=False)
    with beam.Pipeline(FnApiRunner(), options) as pipeline:
        _ = pipeline | beam.Create(paths[1:]) | beam.Map(decode)
    with tempfile.TemporaryDirectory() as folder:
        _write_graph(tf.autograph.experimental.do_not_convert(dict), specs, Path(folder))


def main(paths: list[str]) -> None:
    collect_seldom()
    child = multiprocessing.Process(target=work if paths else None, args=[paths])
    with spare_server() as server:
        child.start()
        import prefect

        from shardmill._flows.automation.prefect_setup import load_engines, logging_to, prefect_server

        @prefect.task
        def stage() -> None:
            child.join()

        @prefect.flow
        def stages() -> None:
            for _ in range(4):
                stage()

        load_engines()
        with logging_to(sys.stderr), prefect_server(sys.stderr, server):
            stages()
    os._exit(child.exitcode or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
