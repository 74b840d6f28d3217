"""Make Delta and Iceberg tables with their own libraries."""

import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq


def write_delta(table, folder):
    from deltalake import write_deltalake

    shutil.rmtree(folder / "t", ignore_errors=True)
    write_deltalake(folder / "t", table[::-1])
    write_deltalake(folder / "t", table, mode="overwrite")
    return folder / "t"


def new_iceberg_table(schema, folder, warehouse=None, **properties):
    """An empty table `stock.t` under `folder`, or under the URL `warehouse`."""
    from pyiceberg.catalog.sql import SqlCatalog

    warehouse = warehouse or folder.as_uri()
    catalog = SqlCatalog("local", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace("stock")
    return catalog.create_table("stock.t", schema)


def write_iceberg(table, folder):
    shutil.rmtree(folder / "stock", ignore_errors=True)
    (folder / "catalog.db").unlink(missing_ok=True)
    made = new_iceberg_table(table.schema, folder)
    made.append(table[::-1])
    made.overwrite(table)
    return folder / "stock" / "t"


def delete_positions(table, positions):
    """Delete rows of a table's only file as Spark does, by a file of deletes. pyiceberg only reads those."""
    from pyiceberg import manifest

    class DeletesWriter(manifest.ManifestWriterV2):
        def content(self):
            return manifest.ManifestContent.DELETES

        @property
        def _meta(self):
            return super()._meta | {"content": "deletes"}

    (task,) = table.scan().plan_files()
    path = Path(task.file.file_path.removeprefix("file://")).with_name("deletes.parquet")
    pq.write_table(pa.table({"file_path": [task.file.file_path] * len(positions), "pos": positions}), path)
    deletes = manifest.DataFile.from_args(
        content=manifest.DataFileContent.POSITION_DELETES,
        file_path=path.as_uri(),
        file_format=manifest.FileFormat.PARQUET,
        partition=task.file.partition,
        record_count=len(positions),
        file_size_in_bytes=path.stat().st_size,
    )
    with (
        mock.patch.object(manifest, "ManifestWriterV2", DeletesWriter),
        table.transaction() as transaction,
        transaction.update_snapshot().fast_append() as snapshot,
    ):
        snapshot.append_data_file(deletes)
