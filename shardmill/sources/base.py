"""The `Source` seam, which turns an entry of a spec's `sources` into Arrow batches of raw cells.

A source is read in three sizes. A *partition*, such as one file, is what is cached. A *piece* is the part of
a partition that one worker reads. A *batch* is the part of a piece that is in memory at once.
"""

import functools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

import pyarrow as pa

from shardmill import limits
from shardmill.errors import DataError, ShardmillError, changed_while_read, listing, shown
from shardmill.limits import MIB
from shardmill.sources.compression import uncompressed
from shardmill.sources.paths import display_name, hive_values, table_files
from shardmill.spec.sources import SourceSpec
from shardmill.storage.files import StorePath
from shardmill.storage.fingerprints import Fingerprints, Stamp, stamp

# Large enough that Python's cost per batch vanishes, small enough that a worker needs a few hundred MiB.
PIECE_BYTES = 32 * MIB
# A batch that would decode to more than this is cut into parts of `PIECE_BYTES`.
SWOLLEN_BYTES = 4 * PIECE_BYTES

# Field metadata for a text column of numbers that a program wrote, whose decimal mark is always a point.
EXACT_DIGITS = {b"shardmill": b"exact digits"}
# Field metadata for a column of integers that number classes, and the one that stands for no class.
CLASS_IDS, NO_CLASS = {b"shardmill": b"class ids"}, "-1"

# The name of an extra column, for a batch whose columns depend on the features or on which rows it holds.
# It is a struct. The split hash skips each column that a field is named after. Where a field holds lists of
# (name, value), it takes each of those pairs as a cell of the row instead.
LOOSE_CELLS = "\0loose cells"

# The reason to reject a row that has the wrong number of cells.
RAGGED = "has {} cells, and the table has {} columns"


@dataclass(frozen=True)
class Partition:
    """A part of a source that is ingested and cached on its own, such as one file."""

    name: str  # for people, and unique among a spec's partitions
    fingerprint: str  # changes whenever the content does
    location: Any  # whatever its source needs to read it; for a file, the path
    # Columns that come from its folder names or the spec's `constants`, and not from its content.
    values: dict[str, str | None] = field(default_factory=dict)
    stamps: dict[StorePath, Stamp] = field(default_factory=dict)  # of its files, when they were listed

    def narrowed_to(self, part: str | None) -> Self:
        """Return the partition under a name that tells which `part` of its file is read, such as a sheet."""
        return replace(self, name=f"{self.name} [{' '.join(part.split())}]") if part else self

    def check_unchanged(self) -> None:
        """Raise an error if one of its files has changed or gone since it was listed.

        An object in a bucket passes without a request. Its path is pinned to the listed version, so a read
        of any other version has failed already.
        """
        if any(not path.exists() or stamp(path) != known for path, known in self.stamps.items()):
            raise changed_while_read(self.name)


@dataclass(frozen=True)
class Reject:
    """A row that was set aside because it cannot be read. It is one line of a rejects file."""

    place: str  # such as "line 7"
    reason: str  # a clause whose subject is the column or the row, such as "is not a finite number"
    column: str | None = None  # None where the row as a whole is at fault
    value: str | None = None

    @property
    def clause(self) -> str:
        """What is wrong, with the column and the value."""
        subject = "the row" if self.column is None else f"column {self.column!r}"
        return f"{subject}{'' if self.value is None else f' ({shown(self.value)})'} {self.reason}"


def too_many_rejected(name: str, rejected: int, read: int, limit: float, first: Reject) -> str | None:
    """Return why the partition is refused, or None if its share of rejected rows is within `limit`.

    `first` is its first rejected row, which the message shows as an example.
    """
    if rejected / read <= limit:
        return None
    return (
        f"{name}: {rejected:,} of {read:,} rows cannot be read, more than checks.max_rejected ({limit:g}) "
        f"allows. At {first.place}, {first.clause}. {_likely_cure(first)}"
        "Mend the rows, list the source's spellings of `missing`, or raise the limit."
    )


def _likely_cure(reject: Reject) -> str:
    """Return a sentence that names the option which would make such a row readable, if there is one."""
    if counts := re.fullmatch(RAGGED.format(r"(\d+)", r"(\d+)"), reject.reason):
        is_short = int(counts[1]) < int(counts[2])
        return "If rows leave off their last cells where those are empty, add `pad_rows: true`. " * is_short
    unit = re.fullmatch(
        r"[-(]?([^\d\s.,()+-]+) ?[-\d.,]+\)?|[-\d., ]+?\s?([^\d\s.,()+-]+)", reject.value or ""
    )
    if unit and "number" in reject.reason:
        return f"To read it without its unit, add `units: {{{reject.column!r}: {unit[1] or unit[2]!r}}}`. "
    return ""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a piece, with their cells as the source holds them."""

    rows: pa.RecordBatch
    place: Callable[[int], str]  # says where the row at an index stands in its partition, such as "line 7"
    rejects: Sequence[Reject] = ()  # the rows that could not even be split into cells
    may_use_decimal_comma: bool = False  # so that even `1.234` is in doubt

    def part(self, start: int, count: int) -> "Batch":
        """Return at most `count` of the rows, from `start`. The first part carries the rejects."""
        rows, rejects = self.rows.slice(start, count), () if start else self.rejects
        return replace(self, rows=rows, place=lambda index: self.place(start + index), rejects=rejects)


def numbered_from(first: int, noun: str = "row") -> Callable[[int], str]:
    """Return the `place` of a batch that has `first` rows before it. The places count from 1."""
    return lambda index: f"{noun} {first + index + 1}"


class Source(ABC):
    """One kind of input. An instance reads one entry of a spec's `sources`.

    To add a kind, write a subclass, declare its options in `spec/sources.py` and list it in `registry.py`.
    A kind that reads files starts from `FileSource`.

    The driver calls `partitions`. The instance, the partitions and their pieces are then pickled and sent to
    workers, which call the other methods from many threads. All kinds are imported on every run, so a library
    that is slow to import is imported inside the function that needs it.
    """

    # The kind as `format:` spells it. It is also the key of its options in `spec.sources.OPTIONS`.
    name: ClassVar[str]
    # The kind as cache keys and stored snapshots spell it. Changing it makes users ingest their data again.
    stored_name: ClassVar[str]
    # The lower-case suffixes, with their dots, of the files that it reads when the spec has no `format`.
    suffixes: ClassVar[tuple[str, ...]] = ()
    # The distributions whose upgrade can change what it reads, so that their versions are in its cache keys.
    # Left out are pyarrow, pandas and duckdb, which count for every source, and the decoders of images, which
    # belong to the image features of any source.
    libraries: ClassVar[tuple[str, ...]] = ()
    # Shardmill's extra that installs those libraries, if they are not installed with it.
    extra: ClassVar[str | None] = None
    # The options that may hold a password, which are therefore never stored or shown.
    secret_keys: ClassVar[frozenset[str]] = frozenset()
    # Whether `partitions` is quick when nothing has changed, so that a run may list just to look for news.
    cheap_to_list: ClassVar[bool] = True
    # Whether people type its cells, so that they need trimming and `NA` means missing.
    hand_typed: ClassVar[bool] = False
    # Whether a row may leave out the columns in which it has no value, as a JSON object does.
    omits_missing_cells: ClassVar[bool] = False
    # For `shardmill init`: whether a label is a class even if it is spelt as a number, as a folder's name is.
    labels_are_classes: ClassVar[bool] = False
    # For `shardmill init`: the columns that the source itself adds and that make no feature, each with why.
    non_features: ClassVar[dict[str, str]] = {}

    def __init__(self, spec: SourceSpec, folder: Path, wanted: Sequence[str] = ()) -> None:
        """Remember what to read, and touch nothing yet.

        Relative paths start from `folder`. `wanted` are the columns in use, as the spec spells them. It is
        empty when all are wanted, as for `shardmill init`.
        """
        self.spec = spec
        self.folder = folder
        self.wanted = tuple(wanted)
        # Tells data from the notes beside it. `open_source` widens this to every format, so that a table
        # of another format is refused and not passed over.
        self.is_table: Callable[[PurePath], object] = self.recognizes

    @classmethod
    def recognizes(cls, path: PurePath) -> bool:
        """Return whether the file's name says that it is of this kind, whether compressed or not."""
        return any(each.suffix.lower() in cls.suffixes for each in (path, uncompressed(path)))

    @abstractmethod
    def partitions(self, fingerprints: Fingerprints) -> list[Partition]:
        """List all partitions in a stable order. `fingerprints` hashes files, and remembers their hashes."""

    @abstractmethod
    def schema(self, partition: Partition) -> pa.Schema:
        """Return the partition's columns, without reading much of it. An empty file may have none."""

    @abstractmethod
    def pieces(self, partition: Partition) -> list[Any]:
        """Cut the partition into pieces of about `PIECE_BYTES`, which together hold each row once, in order.

        A piece is any small picklable value but None, such as a range of rows. The pieces must not depend on
        the machine. An interrupted ingest keeps a finished piece whose `repr` is the same the next time.
        """

    @abstractmethod
    def read(self, partition: Partition, piece: Any, columns: Sequence[str]) -> Iterator[Batch]:
        """Yield the piece's rows in batches of about `PIECE_BYTES` at most.

        `columns` are names from `schema`. The cells may be text or typed, since each feature parses its own
        column later. Raise a `DataError` if the partition as a whole is unreadable.
        """

    def close(self) -> None:  # noqa: B027
        """Release what `partitions` holds open for the workers, such as a database snapshot."""

    def missing_column_hint(self, partition: Partition, name: str) -> str | None:
        """Return a likelier cause than a misspelling for the lack of this column, or None."""
        return None


class FileSource(Source):
    """A source that has one partition for each file under `path`, on a disk or in a bucket."""

    def files(self) -> dict[str, StorePath]:
        """Return the files in order, by the names that people see."""
        paths = table_files(self.spec.path or "", self.folder, self.is_table)
        return {display_name(path, self.folder): path for path in paths}

    def partitions(self, fingerprints: Fingerprints) -> list[Partition]:
        partitions = []
        for name, path in self.files().items():
            digest, known = fingerprints.of(path)
            values = {**hive_values(name), **self.spec.constants}
            partitions.append(Partition(name, digest, path, values, {path: known}))
        return partitions


@contextmanager
def damage_explained(name: str, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn a library's `errors` about the file `name` into a `DataError`. Faults of the system pass."""
    caught: tuple[type[Exception], ...] = (*errors, OSError)
    try:
        yield
    except caught as error:
        is_the_systems = isinstance(error, MemoryError) or getattr(error, "errno", None)
        if is_the_systems or isinstance(error, ShardmillError):
            raise
        raise DataError(f"{name} is not a readable {what} ({error}). Export it again.") from None


@functools.lru_cache(maxsize=limits.COLUMNS)
def plain_name(name: str) -> str:
    """Return a column name without what differs from one export to the next: letter case and spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def match_columns(wanted: Iterable[str], present: Sequence[str], origin: str) -> dict[str, str]:
    """Return the column that each wanted name means: the same name, or else the same `plain_name`.

    A name that matches none is left out. One that matches several is an error in `origin`.
    """
    by_plain: dict[str, list[str]] = {}
    for name in present:
        by_plain.setdefault(plain_name(name), []).append(name)
    matches = {}
    for name in wanted:
        alike = by_plain.get(plain_name(name), [])
        candidates = [each for each in alike if each == name] or alike
        if len(candidates) > 1:
            raise DataError(
                f"{origin}: the column {name!r} is there more than once ({listing(candidates)}). "
                "Rename all but one."
            )
        if candidates:
            matches[name] = candidates[0]
    return matches
