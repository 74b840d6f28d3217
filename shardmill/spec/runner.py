"""The `runner` key."""

from typing import Literal

from pydantic import PositiveInt

from shardmill.spec.base import Section


class RunnerSpec(Section):
    type: Literal["direct"] = "direct"
    workers: Literal["auto"] | PositiveInt = "auto"
