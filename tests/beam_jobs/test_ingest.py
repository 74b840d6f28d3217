"""What an ingest that was interrupted keeps, and what it reads again."""

import pytest

from shardmill._beam_jobs import ingest
from shardmill._flows.plan.ingest_plan import planning
from shardmill.errors import TransientError
from shardmill.reading.chunks import read_chunk
from shardmill.reading.typed_rows import PartitionReader
from shardmill.spec.load import make_spec
from shardmill.storage.fingerprints import Fingerprints
from shardmill.store.artifacts import Store
from shardmill.store.records import IngestInfo
from tests.support.data.reading import saved, shrink_pieces
from tests.support.runs.in_turn import each_in_turn
from tests.support.servers import postgres_server

postgres, database = postgres_server.postgres, postgres_server.database
IDS = list(range(1000, 4000))


class Killed(BaseException):
    pass


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Lists a source anew and ingests it. Gives the partition of each piece read, and the stored ids."""
    shrink_pieces(monkeypatch, 3000)
    monkeypatch.setattr(ingest, "run_in_beam", each_in_turn)
    read = PartitionReader.read

    def run(source, runner="direct", dies=lambda names: False):
        names = []

        def watched(reader, piece):
            names.append(reader._partition.name)
            if dies(names):
                raise Killed
            return read(reader, piece)

        monkeypatch.setattr(PartitionReader, "read", watched)
        document = {
            "name": "t",
            "sources": source | {"split": "train"},
            "features": {"id": "keep", "x": "number"},
        }
        spec = make_spec(document | {"runner": {"type": runner}}, tmp_path)
        with planning(spec, Store(spec), Fingerprints()) as plan:
            ingest.ingest(spec, [task for task in plan.tasks if not task.slot.find()])
        stored = [task.slot.find() for task in plan.tasks]
        chunks = [each.folder / chunk.file for each in stored for chunk in each.info_as(IngestInfo).chunks]
        return names, sorted(int(n) for chunk in chunks for n in read_chunk(chunk)["id"].to_pylist())

    return run


@pytest.fixture
def table(database):
    database.execute(
        "CREATE TABLE t AS SELECT n AS id, 1 AS x, n / 1000 AS day FROM generate_series(1000, 3999) n"
    )
    return {"database": database.url, "table": "t", "partition_by": "day"}


def reverse_rows(database):
    """The rows and so the keys stay the same, but each piece now has others."""
    database.execute(
        "CREATE TABLE u AS SELECT * FROM t ORDER BY id DESC; DROP TABLE t; ALTER TABLE u RENAME TO t"
    )


def amid_the_last_day(names):
    return sum("day='3'" in name for name in names) == 2


@pytest.mark.server
@pytest.mark.parametrize("runner", ["direct", "flink"])
def test_a_new_snapshot_keeps_finished_partitions_and_no_piece_of_others(attempt, table, database, runner):
    with pytest.raises(Killed):
        attempt(table, runner, amid_the_last_day)
    reverse_rows(database)
    names, ids = attempt(table, runner)
    assert {name[-9:] for name in names} == {"[day='3']"}
    assert ids == IDS


@pytest.mark.server
def test_a_finished_partition_whose_chunk_was_overwritten_is_read_again(attempt, table, tmp_path):
    with pytest.raises(Killed):
        attempt(table, dies=amid_the_last_day)
    for chunk in tmp_path.glob("**/00000-00000-train.arrow"):
        chunk.write_bytes(chunk.read_bytes()[::-1])
    assert attempt(table)[1] == IDS


@pytest.mark.server
def test_a_piece_from_a_worker_of_an_earlier_attempt_is_never_joined(attempt, table, database, tmp_path):
    with pytest.raises(Killed):
        attempt(table, "flink", lambda names: len(names) == 2)
    left = {path: path.read_bytes() for path in tmp_path.glob("**/ingest/*/00000*")}
    reverse_rows(database)

    def late_worker(names):
        if amid_the_last_day(names):
            for path, content in left.items():
                path.write_bytes(content)

    with pytest.raises(TransientError, match="day='1'"):
        attempt(table, "flink", late_worker)
    assert attempt(table, "flink")[1] == IDS


def test_small_files_are_finished_as_they_are_read(attempt, tmp_path):
    for number in range(3):
        saved(tmp_path, f"id,x\n{number},1\n", f"{number}.csv")
    with pytest.raises(Killed):
        attempt({"path": "*.csv"}, dies=lambda names: len(names) == 3)
    assert len(list(tmp_path.glob("**/artifact.json"))) == 2
    assert attempt({"path": "*.csv"}) == (["2.csv"], [0, 1, 2])


def test_the_finished_pieces_of_a_file_are_kept(attempt, tmp_path):
    saved(tmp_path, "id,x\n" + "".join(f"{n},1\n" for n in IDS))  # 21,000 bytes of rows, so 7 pieces
    with pytest.raises(Killed):
        attempt({"path": "t.csv"}, dies=lambda names: len(names) == 3)
    assert attempt({"path": "t.csv"}) == (["t.csv"] * 5, IDS)


def test_a_finished_piece_that_fails_its_checksum_is_read_again(attempt, tmp_path):
    saved(tmp_path, "id,x\n" + "".join(f"{n},1\n" for n in IDS))
    with pytest.raises(Killed):
        attempt({"path": "t.csv"}, dies=lambda names: len(names) == 3)
    (chunk,) = tmp_path.glob("**/00000-00000-train.arrow")
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert attempt({"path": "t.csv"}) == (["t.csv"] * 6, IDS)
