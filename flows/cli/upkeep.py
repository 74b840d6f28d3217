"""`shardmill verify` and `shardmill gc`, on the whole of a spec's store."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shardmill import progress
from shardmill.errors import ShardmillError
from shardmill.serving.publishing import Published
from shardmill.spec.pipeline import Spec
from shardmill.spec.training import LEARNER_OPTIONS
from shardmill.storage.files import PARTIAL_SUFFIX, StorePath, files_in, for_each, read_json
from shardmill.storage.locks import holding, holding_if_allowed
from shardmill.store.artifacts import RECORD, TRIALS, Artifact, Store, files_by_key, open_artifact
from shardmill.store.records import DatasetInfo
from shardmill.wording import plural, size

from ..plan.baseline import Accepted, Pins
from ..stages.registry import STAGE_CLASSES

_RUN_NAME = r"\d{4}-\d\d-\d\dT\d{6}\.\d{6}"
# A trial keeps its record, its report and its log. Its artifacts stay only if a build needs them too.
_OF_A_TRIAL = r"[^/]+/((scratch|runs)/.+|(latest|partitions|lookups|training_data|charts)\.json)"


def _open_store(spec: Spec) -> Store:
    store = Store(spec)
    if not store.exists:
        raise ShardmillError(f"There is no store at {store.root} yet.")
    return store


def _artifact_folders(store: Store) -> Iterator[StorePath]:
    """Yield the folder of every artifact, finished or not, and none that a user has put beside them."""
    for kind in (kind for stage in STAGE_CLASSES.values() for kind in stage.kinds):
        parent = store.root / kind
        if isinstance(parent, Path):
            names = [each.name for each in parent.glob("*") if each.is_dir() and not each.is_symlink()]
        else:
            names = list(files_by_key(parent))
        yield from (parent / name for name in sorted(names) if re.fullmatch(r"[0-9a-f]{32}", name))


def verify(spec: Spec) -> str:
    """Check every checksum. What fails is marked, so that the next run to need it makes it again.

    In a store that may not be written, it is only reported.
    """
    store = _open_store(spec)
    with holding_if_allowed(store.lock, "A run is using the store. Waiting for it to end.") as may_write:
        artifacts = list(filter(None, for_each(store.root, open_artifact, _artifact_folders(store))))

        def check(artifact: Artifact) -> list[str]:
            if (damage := artifact.damage(checksums=True)) and may_write:
                artifact.condemn(damage[0])
            progress.emit(progress.Advance(0, 1 / len(artifacts)))
            return damage

        faults = [fault for damage in for_each(store.root, check, artifacts) for fault in damage]
        published = Published(store)
        # `verify` writes only if the live version is damaged.
        faults += (not may_write and published.damage(checksums=True)) or published.verify()
    files = sum(len(artifact.files) for artifact in artifacts)
    if faults:
        advice = "Run the spec again to rebuild what it needs."
        if not may_write:
            advice = "Nothing was marked for rebuilding, because the store may not be written."
        raise ShardmillError("\n".join([*faults[:20], f"{plural(len(faults), 'fault')}. {advice}"]))
    return f"All {plural(files, 'file')} in {store.root} match their checksums."


def collect_garbage(spec: Spec, keep: int, dry_run: bool) -> str:
    """Free all that neither the last `keep` runs of any spec in the store, nor its latest results, need."""
    store = _open_store(spec)
    busy = "A run is using the store, so nothing was removed. Try again later."
    with (holding_if_allowed if dry_run else holding)(store.lock, busy, wait=False):
        needed, doomed = set[tuple[str, str]](), _stale_locks(store)
        for home in (store.root / "specs").glob("*"):
            own, spare = _sort_out(store, home, keep)
            needed, doomed = needed | own, doomed + spare
        folders = [each for each in _artifact_folders(store) if (each.parent.name, each.name) not in needed]
        doomed = list(itertools.compress(doomed, for_each(store.root, lambda path: path.is_file(), doomed)))
        doomed += itertools.chain(*for_each(store.root, _own_files, folders))
        freed = size(_bytes_freed(doomed))
        if not dry_run:
            # The records go first, so that a half-removed folder never looks finished.
            for first in (True, False):
                paths = [path for path in doomed if (path.name == RECORD) == first]
                for_each(store.root, lambda path: path.unlink(missing_ok=True), paths)
            for folder in (each for each in folders if isinstance(each, Path)):
                _prune(folder)
    return f"{'Would free' if dry_run else 'Freed'} {freed} from {plural(len(folders), 'artifact')}."


def _stale_locks(store: Store) -> list[StorePath]:
    """List the claims that killed runs have left, and the lock files of single keys and kinds."""
    ours = r"(claims/\.?)?[0-9a-f]{32}(\..+)?|(ingest|cut|shards)(\.leases/.+)?"
    return [path for name, path in files_in(store.lock.parent).items() if re.fullmatch(ours, name)]


def _sort_out(store: Store, home: StorePath, keep: int) -> tuple[set[tuple[str, str]], list[StorePath]]:
    """Return the kind and key of each artifact that one spec needs, and those of its files that can go."""
    patterns = "runs/*.json", "logs/*.log", "reports/*.html"
    files = [path for each in patterns for path in home.glob(each) if re.fullmatch(_RUN_NAME, path.stem)]
    used = {path.stem: read_json(path) or {} for path in sorted(files, key=str) if path.suffix == ".json"}
    # A few failed runs must not cost the last good build its ingested data.
    runs = {*list(used)[-keep:], *[run for run in used if "materialize" in used[run]][-1:]}
    needed = {(kind, key) for run in runs for kind, keys in used[run].items() for key in keys}
    needed |= set((read_json(home / "latest.json") or {}).items())
    accepted = Accepted.load(home)
    roles = ("analyze", accepted.analyze), ("validate", accepted.validate), ("validate", accepted.fitted_on)
    needed |= {(kind, key) for kind, key in roles if key}
    wholes = ("validate", "analyze", "materialize", "train")
    kept = {(kind, key): open_artifact(store.root / kind / key) for kind, key in needed if kind in wholes}
    datasets = (each for (kind, _), each in kept.items() if each and kind == "materialize")
    needed |= {("shards", key) for each in datasets for key in each.info_as(DatasetInfo).borrows}

    # A run that failed early has a log and a report, and no record.
    runs |= set(sorted({path.stem for path in files})[-keep:])
    return needed, [
        *(path for path in files if path.stem not in runs),
        *Pins(home).unneeded(accepted, kept),
        *files_in(home / "scratch").values(),
        *(path for each in home.glob(f"models/.*{PARTIAL_SUFFIX}") for path in each.rglob("*")),
        home / "logs" / "predict.log",
        *(path for name, path in files_in(home / TRIALS).items() if re.fullmatch(_OF_A_TRIAL, name)),
    ]


def _own_files(folder: StorePath) -> list[StorePath]:
    """List the files of an artifact's folder that Shardmill wrote, so that a user's own are left alone."""
    files = files_in(folder)
    if artifact := open_artifact(folder):
        return [files[name] for name in (RECORD, *artifact.files) if name in files]
    # Unfinished work has no list of files. It is known by the names that the stages give them.
    ours = re.compile(
        r"\d{5}[.-].*|(train|eval|test)-\d{5}\..*|\..*\.partial|rejected\.jsonl|model\.keras"
        r"|(user_code|fitted|details|histograms|manifest|snapshot)\.json|merged\.profile"
    )
    parts = ["checkpoints", "tensorboard", "vocabularies", "transform", "encoders", "model"]
    parts += ("train", "eval", "test")
    parts += (name for each in LEARNER_OPTIONS.values() for name in each.weight_files)
    return [path for name, path in files.items() if ours.fullmatch(path.name) or name.split("/")[0] in parts]


def _bytes_freed(paths: list[StorePath]) -> int:
    """Add up the files' sizes. A shard is linked into datasets, and counts only if every link goes."""
    statuses = [path.stat() for path in paths]
    if not all(isinstance(path, Path) for path in paths):
        return sum(status.st_size for status in statuses)
    links = Counter(status.st_ino for status in statuses)
    sizes = {each.st_ino: each.st_size for each in statuses if links[each.st_ino] == each.st_nlink}
    return sum(sizes.values())


def _prune(folder: Path) -> None:
    """Remove the folder and those within it, where they are empty."""
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with contextlib.suppress(OSError):  # not an empty folder: somebody's own file is in it
            path.rmdir()
