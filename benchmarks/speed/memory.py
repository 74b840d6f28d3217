"""Peak memory at two sizes, each in a single file."""

from collections.abc import Iterator

from harness.bench import GIB, Row, clicks, run_cold


def rows() -> Iterator[Row]:
    for suffix, name in (("parquet", "Parquet"), ("csv", "one 5 GB CSV")):
        small, large = (
            run_cold(clicks(rows, 1) / f"{suffix}.yaml", memory=True)[0].peak_bytes / GIB
            for rows in (2_000_000, 20_000_000)
        )
        yield Row(
            f"Peak memory, 20M rows, {name}", f"{large:.2f} GiB", "", max(small, large), 3.5, True, " GiB"
        )
        yield Row(
            "…against 2M rows",
            f"{large:.2f} GiB",
            f"{small:.2f} GiB",
            max(small, large) / min(small, large),
            1.25,
            True,
        )
