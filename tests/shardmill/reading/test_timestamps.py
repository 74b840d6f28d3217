"""How cells become seconds since 1970."""

import gzip
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from shardmill.errors import DataError
from tests.support.data.cells import from_csv, from_parquet
from tests.support.data.reading import read, saved, shrink_pieces


def at(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def timestamp(**options):
    return {"type": "timestamp", **options}


def test_iso_times_and_offsets(tmp_path):
    cells = {
        "2024-03-04": at(2024, 3, 4),
        "2024-03-04 05:06": at(2024, 3, 4, 5, 6),
        "2024-03-04T05:06:07.250Z": at(2024, 3, 4, 5, 6, 7, 250_000),
        "2024-03-04T05:06:07.500000000": at(2024, 3, 4, 5, 6, 7, 500_000),
        "2024-03-04T05:06:07+02:00": at(2024, 3, 4, 3, 6, 7),
        "2024-03-04 05:06:07 -0130": at(2024, 3, 4, 6, 36, 7),
        "2024-03-04 05:06:07 UTC": at(2024, 3, 4, 5, 6, 7),
        "9999-12-31": at(9999, 12, 31),
        "NA": None,
    }
    assert from_csv(tmp_path, cells, "timestamp").columns["x"] == list(cells.values())


@pytest.mark.parametrize(
    "spelling",
    [
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y%m%d", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"),
        *("%d %b %Y", "%B %d, %Y", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%a, %d %b %Y %H:%M:%S %z"),
    ],
)
def test_usual_spellings(tmp_path, spelling):
    times = [datetime(2024, 3, day, 15 * ("%M" in spelling), tzinfo=UTC) for day in (4, 25)]
    result = from_csv(tmp_path, [time.strftime(spelling) for time in times], "timestamp")
    assert result.columns["x"] == [time.timestamp() for time in times]


def test_an_ambiguous_date_names_the_option(tmp_path):
    cells = ["01/01/2024", "03/04/2024"]
    with pytest.raises(DataError, match="line 3.*'03/04/2024'.*format: '%d/%m/%Y'.*format: '%m/%d/%Y'"):
        from_csv(tmp_path, cells, "timestamp")
    assert from_csv(tmp_path, cells, timestamp(format="%d/%m/%Y")).columns["x"][1] == at(2024, 4, 3)


def test_dates_in_both_orders_are_refused(tmp_path):
    with pytest.raises(DataError, match="day or the month first"):
        from_csv(tmp_path, ["25/03/2024", "03/04/2024", "03/25/2024"], "timestamp")


def test_one_telling_date_among_many_settles_the_order(tmp_path):
    cells = [f"{month}/{day}/2024" for month in range(1, 13) for day in range(1, 13)]
    cells.insert(5, "1/25/2024")
    assert from_csv(tmp_path, cells, "timestamp").columns["x"][1] == at(2024, 1, 2)


@pytest.mark.parametrize("cell", ["03/04/24", "31/02/2024", "2024-04-03", "now", "today"])
def test_a_format_is_strict(tmp_path, cell):
    result = from_csv(tmp_path, ["03/04/2024", cell], timestamp(format="%d/%m/%Y"))
    assert result.columns["x"] == [at(2024, 4, 3)]
    assert [each.reason for each in result.rejects] == ["is not a time in the format %d/%m/%Y"]


@pytest.mark.parametrize("cell", ["2023-02-29", "2024-13-01", "soon", "0000-00-00", "17"])
def test_what_is_not_a_time_is_rejected(tmp_path, cell):
    result = from_csv(tmp_path, ["2024-03-04", cell], "timestamp")
    assert result.columns["x"] == [at(2024, 3, 4)]
    assert [each.value for each in result.rejects] == [cell]


def test_a_time_zone_applies_only_to_times_without_one(tmp_path):
    feature = timestamp(timezone="Europe/Paris")
    cells = ["2024-01-01 12:00", "2024-07-01 12:00", "2024-07-01T12:00Z"]
    expected = [at(2024, 1, 1, 11), at(2024, 7, 1, 10), at(2024, 7, 1, 12)]
    assert from_csv(tmp_path, cells, feature).columns["x"] == expected
    assert from_parquet(tmp_path, [datetime(2024, 1, 1, 12), None], feature).columns["x"] == [
        expected[0],
        None,
    ]
    zoned = pa.array([int(expected[2])], pa.timestamp("s", "Asia/Tokyo"))
    assert from_parquet(tmp_path, zoned, feature).columns["x"] == expected[2:]


def test_typed_dates(tmp_path):
    for cells in ([date(2024, 3, 4), None], [20240304, None]):
        assert from_parquet(tmp_path, cells, "timestamp").columns["x"] == [at(2024, 3, 4), None]


def test_plain_numbers_need_a_unit(tmp_path):
    for reader, cell in ((from_csv, "1700000000500"), (from_parquet, 1700000000500)):
        with pytest.raises(DataError, match="is a plain number. Give the feature a `unit`"):
            reader(tmp_path, [cell], "timestamp")
        assert reader(tmp_path, [cell], timestamp(unit="ms")).columns["x"] == [1700000000.5]
        assert len(reader(tmp_path, [cell], timestamp(unit="s")).rejects) == 1


def test_dates_that_fit_both_orders_do_not_bind_later_batches(tmp_path, monkeypatch):
    shrink_pieces(monkeypatch, 44)
    text = "x\n" + "01/01/2024\n" * 4 + "01/02/2024\n01/25/2024\n"
    result = read(saved(tmp_path, gzip.compress(text.encode()), "t.csv.gz"), {"x": "timestamp"})
    assert result.columns["x"][3:] == [at(2024, 1, 1), at(2024, 1, 2), at(2024, 1, 25)]
