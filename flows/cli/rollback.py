"""`shardmill rollback`: publish an earlier model again, under a new number."""

from shardmill.errors import ShardmillError, SpecError, listing
from shardmill.serving.publishing import Published, Version
from shardmill.spec.pipeline import Spec
from shardmill.store.artifacts import Store, open_artifact

from ..plan import keys
from ..run.run import holding_spec


def roll_back(spec: Spec, to: int | None) -> str:
    """Publish version `to` again, or by default the one before the live one. Return what to tell the user."""
    store = Store(spec)
    if Published(store).live is None:
        raise ShardmillError(f"{spec.name} has no published model, so there is nothing to roll back.")
    with holding_spec(store, f"A run of {spec.name}"):
        published = Published(store)
        published.heal()
        live = published.live
        assert live is not None
        target = _target(published, live, to)
        if target.model == live.model and not published.damage(checksums=True):
            return f"Version {live.number} is live and is that same model, so nothing was changed."
        if (source := published.whole_copy(target.model)) is None:
            raise ShardmillError(
                f"Version {target.number} is damaged: {target.damage(checksums=True)[0]}. "
                "Nothing was changed. Choose another with `--to`."
            )
        # The last run's model goes too: if the gate refused it, it might pass against an older one.
        withdrawn = {*live.record.withdrawn, live.model, *_last_trained(spec, store)} - {target.model}
        changes = {
            "model": target.model,
            "previous": _previous(published, target),
            "restores": target.origin,
            "withdrawn": sorted(withdrawn),
        }
        new = published.publish(source.folder, target.record.model_copy(update=changes))
    return (
        f"Rolled back from version {live.number} to the model of version {new.origin}, which is now live as "
        f"version {new.number}: {new.folder}"
    )


def _previous(published: Published, version: Version) -> int | None:
    """Return the number of the version that was live before this one's model was."""
    earlier = max((each for each in published.versions if each < version.number), default=None)
    return version.record.previous if version.record.model else earlier


def _target(published: Published, live: Version, to: int | None) -> Version:
    """Return the version to go back to, or raise an error that lists those there are."""
    there = f"There are: {listing(reversed(published.versions), 20)}."
    if to is not None and to not in published.versions:
        raise SpecError(f"--to: there is no version {to}. {there}")
    advice = f"Choose another with `--to`. {there}"
    if (number := to or _previous(published, live)) is None:
        which = f"{live.number}" + f", which is that of version {live.origin}" * (live.origin != live.number)
        raise ShardmillError(f"No model was published before the one in version {which}. {advice}")
    if number not in published.versions:
        raise ShardmillError(f"Version {number}, the one before, is gone. {advice}")
    return published.versions[number]


def _last_trained(spec: Spec, store: Store) -> list[str]:
    """List the id of the model that the spec trained last, or nothing if that is gone."""
    folder = store.latest("train")
    trained = open_artifact(folder) if folder else None
    return [keys.model(trained, spec.label)] if trained else []
