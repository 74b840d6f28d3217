"""The `checks` key."""

from shardmill.spec.base import Section, Share


class ChecksSpec(Section):
    max_rejected: Share = 0.01
