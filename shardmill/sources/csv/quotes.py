"""Find the quoted cells of CSV bytes without parsing them, so that a file can be cut between rows.

The rule is Arrow's: a quote opens a cell only at the cell's start, and `""` inside one is a quote. So a run
of an even number of quotes changes nothing. An odd run at a cell's start toggles between inside and outside,
and any other odd run leaves us outside, as a closing quote or as a bare one (`5" disk`).

Files that follow another rule are rewritten to this one, for Arrow to parse.
"""

from functools import cached_property

import numpy as np

from shardmill.spec.sources import Quotes

_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
# Text has commas of its own, so a line or two of a cell such as an address can look like rows by chance.
_LEAST_SWALLOWED_WITH_COMMAS = 3
_CACHED_BYTES = 2**18  # a comparison of so many stays in the processor's cache


class QuotedSpans:
    """The quoted cells of `data`, which must begin at the start of a row.

    `opens` and `closes` are the positions of their quotes. With `padded`, spaces may stand before an opening
    quote.
    """

    def __init__(self, data: bytes, delimiter: str, padded: bool, quotes: Quotes = "doubled") -> None:
        self._data, self._delimiter = data, ord(delimiter)
        # The escapes are blanked out, so that positions stay as they are.
        scanned = data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if quotes == "backslash" else data
        self._bytes, self._has_escapes = np.frombuffer(scanned, np.uint8), scanned is not data
        self._separates = np.zeros(256, bool)
        self._separates[[ord(delimiter), _LF, _CR]] = True
        self._padded = padded and delimiter != " "
        self.opens = self.closes = self._padding = np.empty(0, np.int64)
        if quotes != "none" and b'"' in data:
            self._scan()

    def _scan(self) -> None:
        """Apply the module's rule to all runs of quotes at once, and note the spaces before opening ones."""
        quotes = np.flatnonzero(self._bytes == _QUOTE)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) != 1)
        starts, lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
        before = self._skip_spaces(starts - 1, -1) if self._padded else starts - 1
        at_cell_start = self._is_separator(before)
        odd = lengths % 2 == 1
        toggles = np.cumsum(odd & at_cell_start)
        at_last_reset = np.maximum.accumulate(np.where(odd & ~at_cell_start, toggles, 0))
        inside_after = (toggles - at_last_reset) % 2 == 1
        inside_before = np.concatenate([[False], inside_after[:-1]])
        self.opens = starts[inside_after & ~inside_before]
        self.closes = (starts + lengths - 1)[inside_before & ~inside_after]
        padded = at_cell_start & ~inside_before & (before < starts - 1)
        widths = (starts - 1 - before)[padded]
        self._padding = np.repeat(starts[padded] - np.cumsum(widths), widths) + np.arange(widths.sum())

    def _is_separator(self, positions: np.ndarray) -> np.ndarray:
        """Return whether each position holds a delimiter or a line end, or lies outside the data."""
        beyond = (positions < 0) | (positions >= len(self._bytes))
        return beyond | self._separates[self._bytes.take(positions, mode="clip")]

    def _skip_spaces(self, positions: np.ndarray, step: int) -> np.ndarray:
        """Move each position past any spaces, forwards if `step` is 1 and backwards if it is -1."""
        within = (positions >= 0) & (positions < len(self._bytes))
        moving = np.flatnonzero(within & (self._bytes.take(positions, mode="clip") == _SPACE))
        if moving.size:
            edges = np.flatnonzero(np.diff(self._bytes == _SPACE, prepend=False, append=False))
            run_end = np.searchsorted(edges, positions[moving], "right")
            positions[moving] = edges[run_end] if step > 0 else edges[run_end - 1] - 1
        return positions

    @property
    def unclosed(self) -> int | None:
        """The position of a quote that is still open at the end of the data, or None."""
        return int(self.opens[-1]) if len(self.opens) > len(self.closes) else None

    @cached_property
    def _closed_early(self) -> np.ndarray:
        """The numbers of the cells that go on after their closing quote, as `"Best" glaze` does."""
        return np.flatnonzero(~self._is_separator(self._skip_spaces(self.closes + 1, 1)))

    @property
    def is_sound(self) -> bool:
        """Whether each quote that opens a cell is closed at that cell's end."""
        return self.unclosed is None and not self._closed_early.size

    def escaped(self) -> int | None:
        """Return the position of the first quote that closes a cell early and has a backslash before it."""
        early = self.closes[self._closed_early]
        return next(iter(early[self._bytes[early - 1] == ord("\\")].tolist()), None)

    def swallowing(self, width: int) -> int | None:
        """Return the position of a quote that runs over line ends, if the data may as well quote nothing.

        That is so if each line that a quoted cell touches is by itself a whole row of `width` cells.
        """
        if width < 2 or not self.closes.size:
            return None
        firsts, lasts = np.searchsorted(self._line_ends, [self.opens[: len(self.closes)], self.closes])
        least = _LEAST_SWALLOWED_WITH_COMMAS if self._delimiter == ord(",") else 1
        if not (spanning := np.flatnonzero(lasts - firsts >= least)).size:
            return None
        fits = self.lines_that_fit(width)
        misfits_before = np.concatenate([[0], np.cumsum(~fits)])
        needs_quotes = (misfits_before[lasts + 1] > misfits_before[firsts]).any()
        return None if needs_quotes else int(self.opens[spanning[0]])

    def lines_that_fit(self, width: int) -> np.ndarray:
        """Return for each line whether it is empty or has `width` cells, if quotes mean nothing."""
        edges = np.concatenate([[-1], self._line_ends, [len(self._bytes)]])
        delimiters = np.diff(np.searchsorted(np.flatnonzero(self._bytes == self._delimiter), edges))
        starts = self._bytes.take(edges[:-1] + 1, mode="clip")
        return (delimiters == width - 1) | (starts == _LF) | (starts == _CR)

    def stray(self) -> int | None:
        """Return the position of the first stray quote that would swallow rows, or None.

        Such a quote runs over a line end and is closed in the middle of a cell, or is never closed.
        """
        if (suspects := self._closed_early).size:
            lines = np.searchsorted(self._line_ends, [self.opens[suspects], self.closes[suspects]])
            if (spanning := suspects[lines[0] != lines[1]]).size:
                return int(self.opens[spanning[0]])
        return self.unclosed

    def last_row_end(self) -> int:
        """Return the length of the whole rows in the data. A final CR may be half a CRLF, and ends none."""
        limit = len(self._data) - self._data.endswith(b"\r")
        while True:
            feed = self._data.rfind(b"\n", 0, limit)
            end = max(feed, self._data.rfind(b"\r", feed + 1, limit))
            opened = int(np.searchsorted(self.opens, end))
            if end < 0 or opened == np.searchsorted(self.closes, end):
                return end + 1
            limit = int(self.opens[opened - 1])

    def for_arrow(self, least_cells: int = 0) -> bytes:
        """Return the data as Arrow must be given it, with empty cells added to rows of under `least_cells`.

        `a, "b"` becomes `a,"b"`, since Arrow takes a quote after a space for text. A cell that goes on after
        its closing quote is quoted as a whole, so that it keeps all its characters.
        """
        data, dropped = np.frombuffer(self._data, np.uint8), self._padding
        if self._has_escapes:
            escapes = np.flatnonzero(data != self._bytes)[::2]
            escapes = escapes[self._is_quoted(escapes)]
            of_quote, data = data[escapes + 1] == _QUOTE, data.copy()
            data[escapes[of_quote]], dropped = _QUOTE, np.union1d(dropped, escapes[~of_quote])
        quotes, delimiters = self._quotes_to_add(), self._delimiters_to_add(least_cells)
        if not (self._has_escapes or dropped.size or quotes.size or delimiters.size):
            return self._data
        places = np.append(quotes, delimiters)
        added = np.repeat([_QUOTE, self._delimiter], [quotes.size, delimiters.size])
        return np.insert(np.delete(data, dropped), places - np.searchsorted(dropped, places), added).tobytes()

    def _is_quoted(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.opens, positions) > np.searchsorted(self.closes, positions)

    def _quotes_to_add(self) -> np.ndarray:
        """Return the places around each cell that was closed early, and those of the quotes within it."""
        if not (early := self._closed_early).size:
            return early
        separators = np.append(np.flatnonzero(self._separates[self._bytes]), len(self._bytes))
        starts, ends = self.opens[early], separators[np.searchsorted(separators, self.closes[early])]
        quotes = np.flatnonzero(self._bytes == _QUOTE)
        within = np.searchsorted(starts, quotes, "right") > np.searchsorted(ends, quotes, "right")
        return np.concatenate([starts, quotes[within], ends])

    def _delimiters_to_add(self, least_cells: int) -> np.ndarray:
        """Return the end of each row that is not empty, once for each cell that it lacks."""
        if not least_cells:
            return np.empty(0, np.int64)
        separators = np.flatnonzero(self._separates[self._bytes])
        separators = separators[~self._is_quoted(separators)]
        is_end = np.append(self._bytes[separators] != self._delimiter, True)
        ends = np.append(separators, len(self._bytes))[is_end]
        cells = np.diff(np.flatnonzero(is_end), prepend=-1)
        return np.repeat(ends, np.maximum(least_cells - cells, 0) * (np.diff(ends, prepend=-1) > 1))

    def line_at(self, position: int) -> int:
        """Return the number of lines that end before the position."""
        return int(np.searchsorted(self._line_ends, position))

    @cached_property
    def _line_ends(self) -> np.ndarray:
        feeds = self._bytes == _LF
        return np.flatnonzero(feeds | ((self._bytes == _CR) & ~np.append(feeds[1:], False)))

    @cached_property
    def row_lines(self) -> np.ndarray:
        """The number of lines before each row. Empty lines are not rows."""
        ends = self._line_ends
        outside = np.flatnonzero(~self._is_quoted(ends))
        starts, lines = np.append(0, ends[outside] + 1), np.append(0, outside + 1)
        first_bytes = self._bytes.take(starts, mode="clip")
        return lines[(starts < len(self._bytes)) & (first_bytes != _LF) & (first_bytes != _CR)]


def count_lines(data: bytes, end: int | None = None) -> int:
    """Return the number of line ends before the position `end`, whether they are LF, CRLF or CR."""
    counted = np.frombuffer(data, np.uint8)[:end]
    parts = (counted[start : start + _CACHED_BYTES] for start in range(0, len(counted), _CACHED_BYTES))
    feeds = sum(int(np.count_nonzero(part == _LF)) for part in parts)
    return feeds + data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end) if b"\r" in data else feeds
