"""Gather the partitions' shards into one dataset folder, which can be copied elsewhere as it is."""

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from shardmill.dataset.columns import stored_columns
from shardmill.dataset.shards import MANIFEST, Manifest, Shard, Split, index_path
from shardmill.features.fitted import Fitted
from shardmill.files import describe_file, link_or_copy, write_json
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.store import Artifact, Slot


def assemble_dataset(spec: Spec, slot: Slot, analyzed: Artifact, partitions: Sequence[Artifact]) -> None:
    folder, fitted = slot.fresh_folder(), Fitted.load(analyzed.folder)
    classes = list(fitted.label.classes) if fitted.label and fitted.label.classes else None
    files, splits = {}, {}
    for split in SPLITS:
        (folder / split).mkdir()
        parts = [
            (each, info) for each in partitions for info in each.info["shards"] if info["split"] == split
        ]
        shards = []
        for number, (artifact, info) in enumerate(parts):
            source, target = artifact.folder / info["file"], folder / split / f"part-{number:05}.tfrecord"
            names = []
            for old, new in ((source, target), (index_path(source), index_path(target))):
                link_or_copy(old, new)  # a hard link takes no space
                names.append(PurePath(split, new.name).as_posix())
                files[names[-1]] = artifact.record["files"][old.name]
            shards.append(Shard(path=names[0], index=names[1], rows=info["rows"], **files[names[0]]))
        class_rows = sum(
            (np.array(info["class_rows"]) for _, info in parts), np.zeros(len(classes or ()), int)
        )
        rows = sum(shard.rows for shard in shards)
        splits[split] = Split(rows=rows, class_rows=class_rows.tolist() if classes else None, shards=shards)
    manifest = Manifest(
        layout=spec.dataset.layout,
        task=fitted.label.task if fitted.label else None,
        classes=classes,
        columns=stored_columns(fitted.columns, spec.dataset.float_dtype),
        splits=splits,
    )
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"), indent=1)
    shards = [shard for each in splits.values() for shard in each.shards]
    info = {"shards": len(shards), "bytes": sum(shard.bytes for shard in shards)}
    slot.commit(info, {**files, MANIFEST: describe_file(folder / MANIFEST)})
