"""The materialize stage: write each partition's shards, and gather them into one dataset folder."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardmill.dataset.columns import stored_columns
from shardmill.dataset.shards import MANIFEST, Manifest, Shard, Split, index_path
from shardmill.features.fitted import Fitted
from shardmill.reading.jobs import EncodeTask, MaterializeTask
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SPLITS
from shardmill.storage.files import describe_file, for_each, link_or_copy, write_json
from shardmill.store.artifacts import Artifact, Slot
from shardmill.store.records import DatasetInfo, ShardsInfo
from shardmill.wording import plural, size

from ..plan import keys
from ..plan.baseline import Baseline
from .stage import Stage, StageResult, Step, Steps, per_partition
from .train import TrainingData


class Materialize(Stage):
    """Has Beam make the vectors and shards that are missing. Once the dataset is whole, it is accepted."""

    name = "materialize"
    kinds = ("shards", "vectors", "materialize")
    done_word, done_headline = "Shards made", "The shards are ready"

    def steps(self) -> Steps:
        spec, analyzed, ingested = self.spec, self.context.artifacts["analyze"], self.context.ingested
        if (encoding := self._encoding_step()).slots:
            yield encoding
        stored, slots, tasks = iter(encoding.artifacts), [], {}
        for each in ingested:
            vectors = {name: next(stored) for name in spec.encoders}
            slots.append(
                slot := self.store.slot("shards", keys.shards(spec, each, analyzed, [*vectors.values()]))
            )
            tasks[slot.key] = MaterializeTask(each, slot, {name: one.folder for name, one in vectors.items()})

        def write(empty: list[Slot]) -> None:
            new = [tasks[slot.key] for slot in empty]
            self.context.execute("_beam_jobs.materialize:materialize", spec, analyzed, new)

        def explain(empty: list[Slot]) -> list[str]:
            return self.changed_settings() or [f"{plural(len(empty), 'partition')} without shards"]

        self._writing = Step(slots, write, explain, is_repeatable=True)
        yield self._writing
        shards = self._writing.artifacts
        dataset = self.store.slot("materialize", keys.materialize(shards))
        yield Step([dataset], lambda _: _assemble(spec, dataset, analyzed, shards), is_repeatable=True)

    def _encoding_step(self) -> Step:
        """Return the step that has a slot for each partition, and within that for each encoded feature."""
        spec, analyzed = self.spec, self.context.artifacts["analyze"]
        fits = Fitted.load(analyzed.folder).features if spec.encoders else {}
        tasks = [
            EncodeTask(each, name, self.store.slot("vectors", keys.vectors(each, name, fits[name])))
            for each, name in itertools.product(self.context.ingested, spec.encoders)
        ]
        by_key = {task.slot.key: task for task in tasks}

        def encode(empty: list[Slot]) -> None:
            self.context.execute(
                "_beam_jobs.encode:encode", spec, analyzed, [by_key[one.key] for one in empty]
            )

        def explain(empty: list[Slot]) -> list[str]:
            return [f"{plural(len({slot.inputs['data'] for slot in empty}), 'partition')} to encode"]

        return Step([task.slot for task in tasks], encode, explain, is_repeatable=True, is_latest=False)

    def finish(self) -> StageResult:
        context, dataset = self.context, self.context.artifacts["materialize"]
        if context.is_build:
            Baseline(context).accept()
        if self.spec.label:
            TrainingData.of(context).save(self.spec, self.store)
        context.summary.dataset = str(dataset.folder)
        info = dataset.info_as(DatasetInfo)
        return per_partition(self._writing, f"{size(info.bytes)} in {plural(info.shards, 'shard')}", self.ran)

    def settings(self) -> keys.Inputs:
        return keys.shards_settings(self.spec)


def _assemble(spec: Spec, slot: Slot, analyzed: Artifact, partitions: Sequence[Artifact]) -> None:
    """Gather the partitions' shards into one folder with a manifest.

    On a disk the folder holds hard links, which take no space. An object store has none, so there the
    manifest points at the shards where they lie. Only `rows` shards are copied, because other programs find
    them by a glob.
    """
    folder, fitted = slot.fresh_folder(), Fitted.load(analyzed.folder)
    classes = list(fitted.label.classes) if fitted.label and fitted.label.classes else None
    borrows = not isinstance(folder, Path) and spec.dataset.layout == "blocks"
    written = [(each, info) for each in partitions for info in each.info_as(ShardsInfo).shards]
    files, splits, links = {}, {}, []
    for split in SPLITS:
        (folder / split).mkdir()
        parts = [(each, info) for each, info in written if info.split == split]
        shards = []
        for number, (artifact, info) in enumerate(parts):
            source, target = artifact.folder / info.file, folder / split / f"part-{number:05}.tfrecord"
            names = []
            for old, new in ((source, target), (index_path(source), index_path(target))):
                if borrows:
                    names.append("/".join(["..", "..", *old.parts[-3:]]))
                else:
                    links.append((old, new))
                    names.append(f"{split}/{new.name}")
                    files[names[-1]] = artifact.files[old.name]
            described = artifact.files[source.name]
            shards.append(Shard(path=names[0], index=names[1], rows=info.rows, **described))
        class_rows = sum((np.array(info.class_rows) for _, info in parts), np.zeros(len(classes or ()), int))
        rows = sum(shard.rows for shard in shards)
        splits[split] = Split(rows=rows, class_rows=class_rows.tolist() if classes else None, shards=shards)
    for_each(folder, lambda link: link_or_copy(*link), links)
    manifest = Manifest(
        layout=spec.dataset.layout,
        task=fitted.label.task if fitted.label else None,
        classes=classes,
        columns=stored_columns(fitted.columns, spec.dataset.float_dtype),
        splits=splits,
    )
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"), indent=1)
    shards = [shard for each in splits.values() for shard in each.shards]
    dataset = DatasetInfo(shards=len(shards), bytes=sum(shard.bytes for shard in shards))
    if borrows:  # so that `gc` keeps them
        dataset = dataset.model_copy(update={"borrows": [each.folder.name for each in partitions]})
    slot.commit(dataset, {**files, MANIFEST: describe_file(folder / MANIFEST)})
