"""What passes between the server and a scoring process. This module imports no heavy library."""

import json
from dataclasses import dataclass
from typing import Any

LENGTH_BYTES = 8  # before each pickled message to the server


@dataclass(frozen=True)
class Ready:
    """Says that a version is loaded and warm. `description` is its OpenAPI document."""

    classes: tuple[str, ...]
    description: dict[str, Any]


@dataclass(frozen=True)
class StaleTables:
    """Names the tables whose last refresh failed, each with the kind of its fault."""

    faults: dict[str, str]


@dataclass(frozen=True)
class Answer:
    """The status and the JSON body of the response to one request, and how many rows were scored for it."""

    status: int
    body: bytes
    rows: int = 0

    @classmethod
    def of(cls, status: int, rows: int = 0, /, **content: Any) -> "Answer":
        """Make an answer whose body is a JSON object of `content`."""
        return cls(status, json.dumps(content, allow_nan=False).encode(), rows)
