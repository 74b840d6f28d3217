"""CSV and TSV files. Every cell is read as text, and typed later by the feature that uses it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from shardmill import limits, progress
from shardmill.arrays import flags
from shardmill.errors import DataError, listing
from shardmill.sources.base import PIECE_BYTES, RAGGED, Batch, FileSource, Partition, Reject, match_columns
from shardmill.sources.compression import is_compressed
from shardmill.sources.csv.layout import CsvLayout, find_layout
from shardmill.sources.csv.quotes import QuotedSpans, count_lines
from shardmill.sources.csv.totals import totals_start
from shardmill.sources.memo import once_per_partition
from shardmill.sources.text_files import encoding_of, not_text, open_utf8, refuse_lost_blocks
from shardmill.spec.sources import OPTIONS, SourceSpec

# Arrow parses twice as fast in blocks that fit the processor's cache.
BLOCK_BYTES = limits.MIB

_BLANKS = " \t\n\v\f\r\x1a"  # the last is the end-of-file mark of DOS
_CellsAndRagged = tuple[pa.RecordBatch, list[arrow_csv.InvalidRow]]


@dataclass(frozen=True)
class _Piece:
    """A run of whole rows. It carries the layout, so that a worker need not find that again."""

    layout: CsvLayout
    start_byte: int
    start_line: int
    size: int | None  # None: the whole file, which can only be streamed


class CsvSource(FileSource):
    """Delimited text. The encoding, the delimiter and the header's line are detected for each file."""

    name = "csv"
    stored_name = "CsvSource"
    suffixes: ClassVar[tuple[str, ...]] = (".csv", ".tsv", ".tab", ".zip")
    libraries = ("charset-normalizer",)
    hand_typed = True
    line_word: ClassVar[str] = "line"  # for the places of rejected rows

    def syntax(self, partition: Partition) -> SourceSpec:
        """Return the source's options, with what is known of the file's text before any of it is parsed."""
        encoding = encoding_of(self, partition)
        return self.spec.model_copy(
            update={"encoding": "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding}
        )

    def open_text(self, partition: Partition, encoding: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the table's text as UTF-8."""
        return open_utf8(self, partition, encoding)

    def is_streamed(self, partition: Partition) -> bool:
        """Return whether the text can be read only from its start."""
        return is_compressed(partition.location) or self._layout(partition).encoding != "utf-8"

    def schema(self, partition: Partition) -> pa.Schema:
        return pa.schema([(name, pa.string()) for name in self._layout(partition).names])

    def pieces(self, partition: Partition) -> list[_Piece]:
        layout = self._layout(partition)
        if layout.pads_rows and self.spec.pad_rows is None:
            _warn_of_short_rows(self.spec.path)
        if self.is_streamed(partition) or partition.location.stat().st_size <= PIECE_BYTES:
            return [_Piece(layout, layout.start_byte, layout.start_line, None)]
        return [piece for piece, _ in self._cut(partition, layout)]

    def read(self, partition: Partition, piece: _Piece, columns: Sequence[str]) -> Iterator[Batch]:
        if piece.size is None:
            runs = self._cut(partition, piece.layout)
            run = next(runs, None)
            while run:
                (part, data), run = run, next(runs, None)
                yield (self._parse if run else self._parse_last)(partition, part, data[: part.size], columns)
        else:
            with partition.location.open("rb") as file:
                file.seek(piece.start_byte)
                data = file.read(piece.size)
                parse = self._parse if file.read(1) else self._parse_last
            yield parse(partition, piece, data, columns)

    def missing_column_hint(self, partition: Partition, name: str) -> str | None:
        names = self._layout(partition).names
        if len(self.wanted) < 2 or match_columns(self.wanted, names, partition.name):
            return None
        return (
            f"No line near its top names the columns in use; the first reads {listing(names)}. "
            "If it has no header, give `column_names`; otherwise check `delimiter` and `encoding`."
        )

    # Finding a small file's layout costs more than reading it, and every step asks for it.
    @once_per_partition(kept=2**16)
    def _layout(self, partition: Partition) -> CsvLayout:
        syntax = self.syntax(partition)
        wanted = [name for name in self.wanted if name not in partition.values]
        with self.open_text(partition, syntax.encoding or "utf-8") as stream:
            return find_layout(partition.name, stream, syntax, wanted)

    def _spans(self, data: bytes, layout: CsvLayout) -> QuotedSpans:
        return QuotedSpans(data, layout.delimiter, self.spec.trim is not False, layout.quotes)

    def _cut(self, partition: Partition, layout: CsvLayout) -> Iterator[tuple[_Piece, bytes]]:
        """Yield the file in runs of whole rows: where each lies, and bytes that start with it."""
        start, line, rest = layout.start_byte, layout.start_line, b""
        with self.open_text(partition, layout.encoding) as stream:
            stream.read(start)
            while fresh := stream.read(PIECE_BYTES):
                data = rest + fresh
                refuse_lost_blocks(partition.name, data, line)
                end = self._spans(data, layout).last_row_end() if len(fresh) == PIECE_BYTES else len(data)
                if end:
                    yield _Piece(layout, start, line, end), data
                start, line, rest = start + end, line + count_lines(data, end), data[end:]
                if len(rest) > limits.RECORD_BYTES:
                    raise DataError(
                        f"{partition.name}, line {line + 1}: the row is longer than the limit of "
                        f"{limits.RECORD_BYTES // limits.MIB} MiB. Look for a quote that is never closed. "
                        "If the file quotes no cell, add `quotes: none`."
                    )
            if rest:
                yield _Piece(layout, start, line, len(rest)), rest

    def _parse_last(self, partition: Partition, run: _Piece, data: bytes, columns: Sequence[str]) -> Batch:
        """Parse the file's last run of rows, and reject a row of totals at its end."""
        start = totals_start(data, run.layout.delimiter)
        if start is None or self._spans(data[:start], run.layout).unclosed is not None:
            return self._parse(partition, run, data, columns)
        batch = self._parse(partition, run, data[:start] or b"\n", columns)
        place = f"{self.line_word} {run.start_line + count_lines(data[:start]) + 1}"
        totals = Reject(place, "is a row of totals", value=data[start:].decode().strip())
        return replace(batch, rejects=[*batch.rejects, totals])

    def _parse(self, partition: Partition, run: _Piece, data: bytes, columns: Sequence[str]) -> Batch:
        """Parse the bytes of a run of rows.

        Rows with too few or too many cells are rejected. Blank rows and repeated headers are dropped.
        """
        layout, line = run.layout, run.start_line
        spans = self._spans(data, layout)
        self._check_quotes(partition, run, spans)
        if not data.isascii():
            try:
                data.decode()
            except UnicodeDecodeError as error:
                where = f"{partition.name}, line {line + spans.line_at(error.start) + 1},"
                raise not_text(where, layout.encoding, error) from None

        wanted = set(columns)
        positions = [n for n, name in enumerate(layout.names) if name in wanted]
        rows, ragged = _split_cells(spans, layout, positions)
        filler = _filler_rows(rows, layout)
        # The columns in use only name suspects. The whole row decides, so that the features have no say.
        if filler.size and len(positions) < len(layout.names):
            filler = _filler_rows(_split_cells(spans, layout, range(len(layout.names)))[0], layout)
        count = rows.num_rows + len(ragged)
        if filler.size:
            rows = rows.take(np.delete(np.arange(rows.num_rows), filler))

        @functools.cache
        def kept() -> np.ndarray:
            return np.delete(np.delete(np.arange(count), [row.number - 1 for row in ragged]), filler)

        def place(record: int) -> str:
            return f"{self.line_word} {line + spans.row_lines[record] + 1}"

        rejects = []
        for row in ragged:
            if row.text.strip(f" \t\x1a{layout.delimiter}"):
                reason = RAGGED.format(row.actual_columns, row.expected_columns)
                rejects.append(Reject(place(row.number - 1), reason, value=row.text))
        return Batch(rows, lambda index: place(kept()[index]), rejects, layout.delimiter == ";")

    def _check_quotes(self, partition: Partition, run: _Piece, spans: QuotedSpans) -> None:
        """Refuse quotes that would lose rows or characters, and name the rule that the file may follow."""
        is_guessed = self.spec.quotes is None and "quotes" in OPTIONS[self.name]
        if is_guessed and (position := spans.escaped()) is not None:
            fault = "a backslash stands before a quote. If it escapes the quote, as in Spark's files, add "
            fault += "`quotes: backslash` to the source, and otherwise `quotes: doubled`."
        elif (position := spans.stray()) is not None:
            fault = "a quote opens a cell and is not closed at the cell's end, so it would swallow the rows "
            fault += 'below. Close it, or write it as "". If the file quotes no cell, add `quotes: none`.'
        elif is_guessed and (position := spans.swallowing(len(run.layout.names))) is not None:
            fault = "a quote opens a cell that takes in the lines below, though each looks like a whole row. "
            fault += "If the file quotes no cell, add `quotes: none`, and otherwise `quotes: doubled`."
        else:
            return
        raise DataError(f"{partition.name}, line {run.start_line + spans.line_at(position) + 1}: {fault}")


@functools.cache  # once for all the files of a source
def _warn_of_short_rows(path: str | None) -> None:
    text = (
        f"{path}: many rows end early, and the cells that they leave off are read as empty. "
        "Add `pad_rows: true` to the source if that is right, or `pad_rows: false` to reject such rows."
    )
    progress.emit(progress.Note(text, warning=True, once=True))


def _split_cells(spans: QuotedSpans, layout: CsvLayout, positions: Sequence[int]) -> _CellsAndRagged:
    """Return the rows' cells at `positions`, and the rows that have too few or too many."""
    data = spans.for_arrow(len(layout.names) * layout.pads_rows)
    quoted = bool(spans.opens.size)
    # Arrow drops the LF of a CRLF that falls between two blocks, even inside quotes.
    if not (quoted and b"\r" in data):
        with contextlib.suppress(pa.ArrowInvalid):  # a row is longer than a block
            return _split_in_blocks(data, BLOCK_BYTES, quoted, layout, positions)
    return _split_in_blocks(data, len(data) + 1, quoted, layout, positions)


def _split_in_blocks(
    data: bytes, block_bytes: int, quoted: bool, layout: CsvLayout, positions: Sequence[int]
) -> _CellsAndRagged:
    ragged = []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    all_keys = list(map(str, range(len(layout.names))))  # positions, because a header's names may repeat
    keys = [str(position) for position in positions] or ["0"]
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=block_bytes, column_names=all_keys),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=layout.quotes != "none" and '"',
            newlines_in_values=quoted,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(keys, pa.string()),
            include_columns=keys,
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    cells = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
    return pa.record_batch(cells, [layout.names[int(key)] for key in keys]), ragged


def _filler_rows(rows: pa.RecordBatch, layout: CsvLayout) -> np.ndarray:
    """Return the indices of the rows that are no data: blank ones, and the header where files were joined.

    In a file of only one column, a cell that equals the column's name may well be data, and stays.
    """
    first = pc.utf8_trim(rows.column(0), f"{_BLANKS}\ufeff")
    signs = pa.array([None, "", rows.schema.names[0].strip(f"{_BLANKS}\ufeff")], first.type)
    blank = header = np.flatnonzero(flags(pc.is_in(first, signs)))
    if not blank.size:
        return blank
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if blank.size:
            cells = pc.utf8_trim(column.take(blank), _BLANKS).fill_null("")
            blank = blank[pc.equal(cells, "").to_numpy(zero_copy_only=False)]
        if header.size:
            cells = pc.utf8_trim(column.take(header), " \ufeff").fill_null("")
            header = header[pc.equal(cells, name).to_numpy(zero_copy_only=False)]
    return np.union1d(blank, header) if len(layout.names) > 1 else blank
