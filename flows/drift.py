"""Whether data has moved away from earlier data."""

from shardmill.spec.pipeline import Spec
from shardmill.store import Artifact


def drift_since(spec: Spec, then: Artifact, now: Artifact) -> str | None:
    """How the data has drifted between two of `validate`'s artifacts, if it has."""
    return next((each["text"] for each in now.info["findings"] if each["check"] != "rule"), None)
