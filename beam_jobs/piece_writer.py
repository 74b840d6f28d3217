"""Write typed rows as chunks by split with their statistics, and join the records of a partition's pieces."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from shardmill.arrays import is_missing
from shardmill.checks.profiles import ColumnProfile, ProfileSum, describe_rows, read_profile, write_profile
from shardmill.labels.fitted import check_class_count, class_name
from shardmill.reading.chunks import compacted, write_chunk
from shardmill.reading.fields import TIME, Reading
from shardmill.reading.images import image_form
from shardmill.reading.tokens import kept_dtype
from shardmill.reading.typed_rows import TypedRows
from shardmill.spec.sources import SPLITS
from shardmill.statistics import summarize, token_counts, write_partials
from shardmill.storage.files import FileEntry, StorePath, writing
from shardmill.store.artifacts import Slot
from shardmill.store.records import (
    Chunk,
    IngestInfo,
    Matches,
    Record,
    RowCounts,
    Settled,
    merge_kept,
    sum_counts,
)
from shardmill.tables.reach import moments_of

_MERGED_PROFILE = "merged.profile"


class Written(Record):
    """The files that were written for one piece, and what they hold."""

    files: dict[str, FileEntry]
    info: IngestInfo


class PieceWriter:
    """Writes the batches of one piece into a partition's folder.

    Each file is written whole or not at all, so two attempts at one piece may run at once. A table's rows get
    no statistics, and neither do rows that need lookups until `is_looked_up` says that they have had them.
    """

    def __init__(self, folder: StorePath, reading: Reading, is_looked_up: bool = False) -> None:
        self._folder, self._reading, self._is_final = folder, reading, is_looked_up or reading.is_final
        self._filtered, self._settled = 0, Settled()
        self._files: dict[str, FileEntry] = {}
        self._rows = Counter(dict.fromkeys(RowCounts.model_fields, 0))
        self._chunks: list[Chunk] = []
        self._rejects: list[str] = []
        self._labels: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}
        self._kept: list[dict[str, list[str]]] = []
        self._profile, self._stem = ProfileSum(), ""

    def write(self, stem: str, typed: TypedRows) -> None:
        """Write a batch's rejects, and one chunk for each split that it has usable, labelled rows of.

        The files' names start with `stem`, which must be unique in the partition.
        """
        usable, self._stem = typed.usable, stem
        self._rows.update(read=typed.read, rejected=len(typed.rejects))
        self._filtered += typed.filtered
        self._settled = Settled.total([self._settled, typed.settled]) if typed.settled else self._settled
        if typed.rejects:
            self._rejects.append(name := f"{stem}.rejected")
            with writing(self._folder / name) as file:
                file.write("".join(json.dumps(asdict(each)) + "\n" for each in typed.rejects).encode())
            self._files[name] = file.entry
        if "label" in typed.rows.schema.names:
            unlabelled = usable & is_missing(typed.rows["label"])
            if count := int(unlabelled.sum()):
                self._rows["unlabelled"] += count
                self._profile.add({"label": ColumnProfile(count, count)})
            usable = usable & ~unlabelled
        for position, split in enumerate(SPLITS):
            chosen = usable & (typed.splits == position)
            if chosen.any():
                rows = typed.rows if chosen.all() else typed.rows.filter(chosen)
                write = self._write_chunk if self._is_final else self._write_for_lookups
                self._chunks.append(write(f"{stem}-{split}", split, rows))
                self._rows[split] += rows.num_rows

    def _write_for_lookups(self, stem: str, split: str, rows: pa.RecordBatch) -> Chunk:
        file = f"{stem}.arrow"
        self._files[file] = write_chunk(self._folder / file, rows)
        chunk = Chunk(split=split, file=file, rows=rows.num_rows, string_bytes=0)
        return _with_times(chunk, rows).model_copy(update={"moments": moments_of(rows, self._reading)})

    def _write_chunk(self, stem: str, split: str, rows: pa.RecordBatch) -> Chunk:
        present = set(rows.schema.names)
        fields = [field for field in self._reading.fields if field.name in present]
        stored = compacted(rows, {field.name for field in fields if field.kind == "number"})
        file, string_bytes = f"{stem}.arrow", 0
        self._files[file] = write_chunk(self._folder / file, stored)
        for field in fields:
            cells = rows[field.name]
            if field.kind == "keep" and (dtype := kept_dtype(cells)):
                self._kept.append({field.name: [dtype]})
                string_bytes += cells.nbytes if dtype in ("text", "bytes") else 0
            elif field.kind == "image":
                self._kept.append({field.name: [image_form(cells)]})
            # A `preprocessing_fn` may replace the label, so its classes are counted after the transform.
            elif field.name == "label" and field.kind == "token" and not self._reading.optional:
                self._labels[split] += count_classes(cells)
                check_class_count(len(self._labels[split]), field.column)
        chunk = _with_times(
            Chunk(split=split, file=file, rows=rows.num_rows, string_bytes=string_bytes), rows
        )
        partials = {}
        if split == "train":
            partials = {each.name: summarize(stored[each.name]) for each in fields if each.has_statistics}
            chunk = chunk.model_copy(update={"partials": (name := f"{stem}.partials")})
            self._files[name] = write_partials(self._folder / name, partials)
        self._profile.add(describe_rows(rows, fields, partials))
        return chunk

    def finish(self) -> Written:
        """Write the profile of all the rows, if there were any, and return what was written."""
        profile = None
        if columns := self._profile.total():
            profile = f"{self._stem}.profile"
            self._files[profile] = write_profile(self._folder / profile, columns)
        info = IngestInfo(
            rows=RowCounts(**self._rows),
            chunks=self._chunks,
            rejects=self._rejects,
            labels={split: dict(counts) for split, counts in self._labels.items()},
            kept=merge_kept(self._kept),
            profile=profile,
        )
        return Written(
            files=self._files, info=_with_any(info, filtered=self._filtered, settled=self._settled)
        )


def _with_times(chunk: Chunk, rows: pa.RecordBatch) -> Chunk:
    """Return the chunk with the span of its rows' times, if they are placed in time."""
    if TIME not in rows.schema.names:
        return chunk
    times = rows[TIME].to_numpy()
    return chunk.model_copy(update={"times": (float(times.min()), float(times.max()))})


def _with_any(info: IngestInfo, **optional: object) -> IngestInfo:
    """Set those of the optional fields that have a value, so that the others stay out of the stored JSON."""
    return info.model_copy(update={name: value for name, value in optional.items() if value})


def count_classes(labels: pa.DictionaryArray) -> Counter[str]:
    """Return the number of rows of each class."""
    tokens, counts = token_counts(labels)
    totals: Counter[str] = Counter()
    for token, count in zip(tokens.to_pylist(), np.asarray(counts).tolist(), strict=True):
        totals[class_name(token)] += count
    return totals


def commit_pieces(slot: Slot, pieces: Sequence[Written]) -> list[StorePath]:
    """Make one artifact of a partition's pieces, in order, and return the files that are left to delete.

    Those are the pieces' profiles, where there are several, since their sum replaces them.
    """
    infos = [piece.info for piece in pieces]
    files = {name: entry for piece in pieces for name, entry in piece.files.items()}
    profiles = [each.profile for each in infos if each.profile]
    profile, spare = (_MERGED_PROFILE, profiles) if len(profiles) > 1 else (next(iter(profiles), None), [])
    if spare:
        total = ProfileSum()
        for name in spare:
            total.add(read_profile(slot.folder / name))
            del files[name]
        files[_MERGED_PROFILE] = write_profile(slot.folder / _MERGED_PROFILE, total.total())
    info = IngestInfo(
        rows=RowCounts.total(each.rows for each in infos),
        chunks=[chunk for each in infos for chunk in each.chunks],
        rejects=[name for each in infos for name in each.rejects],
        labels={split: sum_counts(each.labels[split] for each in infos) for split in SPLITS},
        kept=merge_kept(each.kept for each in infos),
        profile=profile,
    )
    tables = dict.fromkeys(name for each in infos for name in each.matches)
    matches = {name: Matches.total([each.matches[name] for each in infos if each.matches]) for name in tables}
    filtered, settled = sum(each.filtered for each in infos), Settled.total([each.settled for each in infos])
    info = _with_any(info, filtered=filtered, matches=matches, settled=settled)
    # The key alone stands for the content: the same inputs always give the same rows.
    slot.commit(info, files, digest=slot.key)
    return [slot.folder / name for name in spare]
