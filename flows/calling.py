"""Call a stage's function by name."""

import importlib
from typing import Any


def call_by_name(function: str, *arguments: Any) -> None:
    module, name = function.split(":")
    getattr(importlib.import_module(f"shardmill.{module}"), name)(*arguments)
