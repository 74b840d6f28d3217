"""The `schedule` key."""

from shardmill.spec.base import Section


class ScheduleSpec(Section):
    cron: str | None = None
    timezone: str = "UTC"
    notify: str | None = None
