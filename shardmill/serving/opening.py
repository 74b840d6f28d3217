"""Find a version, check it, and open it with its dialect and its tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.errors import ShardmillError, SpecError, listing
from shardmill.reading.fields import table_uses
from shardmill.serving.dialect import Dialect
from shardmill.serving.publishing import Published, Version
from shardmill.serving.served import Served
from shardmill.spec.checks import ChecksSpec
from shardmill.spec.load import as_source
from shardmill.spec.pipeline import Spec
from shardmill.spec.sources import SourceSpec
from shardmill.storage.files import StorePath, local_copy
from shardmill.store.artifacts import Store
from shardmill.tables.held import HeldTable

if TYPE_CHECKING:
    from shardmill.serving.row_scorer import RowScorer


def live_version(published: Published, spec_name: str) -> Version:
    """Return the live version, or raise `ShardmillError` if there is none yet."""
    if published.live is None:
        raise ShardmillError(f"{spec_name} has no published model yet. Use `shardmill run` first.")
    return published.live


def find_version(spec: Spec, number: int | None = None) -> Version:
    """Return the spec's version of this number, or else its live one."""
    live = live_version(published := Published(Store(spec)), spec.name)
    if number is not None and number not in published.versions:
        raise ShardmillError(f"{spec.name} has no version {number!r}. It has {listing(published.versions)}.")
    return live if number is None else published.versions[number]


def table_sources(version: Version, spec: Spec | None, name: str) -> list[SourceSpec]:
    """Return the sources of the spec's table of this name, or else those that the version recorded."""
    if spec and name in spec.tables:
        return spec.tables[name].sources
    recorded = (version.record.spec or {}).get("tables", {}).get(name, {}).get("sources", [{}])
    try:
        return list(map(as_source, recorded))
    except SpecError:  # a database's address is not recorded
        cure = "Put it back under `tables`" if spec else "Load the model by its spec"
        raise SpecError(
            f"the model needs the table {name!r}, whose sources it does not hold. {cure}."
        ) from None


def dialect_of(version: Version, served: Served) -> Dialect:
    """Return the model's own dialect, or for one that has none, what its version's record tells."""
    record = version.record
    partitions = [each["partition"] for each in record.inputs or ()]
    return served.dialect or Dialect.from_provenance((record.spec or {}).get("sources", ()), partitions)


def open_scorer(version: Version, spec: Spec | None, folders: Sequence[StorePath]) -> "RowScorer":
    """Load a version, and read its tables. `folders` are those in which images' paths are looked for."""
    with local_copy(version.folder) as local:
        if damage := Version(local).damage(checksums=True):
            raise ShardmillError(f"The model in {version.folder} is damaged: {damage[0]}.")
        # Only now, since TensorFlow takes seconds to import.
        from shardmill.serving.loaded_model import LoadedModel
        from shardmill.serving.row_scorer import RowScorer

        model = LoadedModel(local)
    folder = spec.folder if spec else Path(version.record.folder or "").absolute()
    checks = spec.checks if spec else ChecksSpec.model_validate((version.record.spec or {}).get("checks", {}))
    tables = [
        HeldTable(use, table_sources(version, spec, use.join.table), folder, checks.max_rejected)
        for use in table_uses(model.fields.values())
    ]
    return RowScorer(model, dialect_of(version, model.served), tables, folders)
