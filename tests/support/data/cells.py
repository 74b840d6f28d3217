"""Read one column of cells as a feature, from a CSV or a Parquet file."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.data.reading import read, saved


def from_csv(folder, cells, feature, delimiter=",", **options):
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    text = f"n{delimiter}x\n" + "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(quoted))
    return read(saved(folder, text), {"n": "number", "x": feature}, **options)


def from_parquet(folder, cells, feature, **options):
    pq.write_table(pa.table({"n": range(len(cells)), "x": cells}), folder / "t.parquet")
    return read(folder / "t.parquet", {"n": "number", "x": feature}, **options)
