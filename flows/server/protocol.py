"""Turn the bodies of prediction requests into answers, with one call of the model for them all."""

import base64
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardmill import limits
from shardmill.serving.given_rows import from_records

from .messages import Answer

if TYPE_CHECKING:
    from shardmill.serving.row_scorer import RowScorer

_FORM = 'The body must be a JSON object of the form {"instances": [{"COLUMN": VALUE, …}, …]}'


def most_rows(classes: Sequence[str]) -> int:
    """Return how many rows one request may have. With many classes, the answer's size limits them."""
    return max(1, min(limits.REQUEST_ROWS, limits.ANSWER_PROBABILITIES // max(1, len(classes))))


def answer_all(scorer: "RowScorer", version: int, bodies: Sequence[bytes]) -> list[Answer]:
    """Answer each request. One that has a bad row is refused whole, and the others are not affected."""
    most = most_rows(scorer.model.served.classes)
    parsed = [_instances(body, most, version) for body in bodies]
    given = from_records([row for each in parsed if isinstance(each, list) for row in each], scorer.wanted)
    predictions: list[Any] = [None] * given.count
    for scores in scorer.score(given):
        for position, outputs in zip(scores.positions.tolist(), scores.outputs.to_pylist(), strict=True):
            predictions[position] = outputs
    answers, positions = [], itertools.count()
    for each in parsed:
        if isinstance(each, Answer):
            answers.append(each)
            continue
        own = list(itertools.islice(positions, len(each)))
        if bad := [row for row, position in enumerate(own) if position in given.faults]:
            fault, more = given.faults[own[bad[0]]], f" {len(bad)} rows are bad in all." * (len(bad) > 1)
            where = {"row": bad[0], "column": fault.column, "value": fault.value}
            answers.append(
                Answer.of(400, error=f"Row {bad[0]}: {fault.clause}.{more}", **where, version=version)
            )
        else:
            answers.append(
                Answer.of(200, len(own), predictions=[predictions[n] for n in own], version=version)
            )
    return answers


def _instances(body: bytes, most: int, version: int) -> list[Any] | Answer:
    """Return a request's rows, or else its refusal."""
    try:
        request = parse(body)
    except (ValueError, RecursionError) as error:
        return Answer.of(400, error=f"{_FORM}, and it cannot be parsed: {error}.", version=version)
    instances = request.get("instances") if isinstance(request, dict) else None
    if not isinstance(instances, list):
        return Answer.of(400, error=f"{_FORM}.", version=version)
    if len(instances) > most:
        text = f"The request has {len(instances):,} rows, and the limit is {most:,}."
        return Answer.of(413, error=text, version=version)
    return instances


def parse(body: bytes) -> Any:
    """Parse JSON, in which NaN and bytes may be written as TensorFlow Serving takes them."""
    return json.loads(body, object_hook=_as_bytes)


def _as_bytes(members: dict[str, Any]) -> Any:
    """Decode an object of the form `{"b64": "…"}`, which is how this protocol writes bytes."""
    if len(members) != 1 or not isinstance(text := members.get("b64"), str):
        return members
    try:
        return base64.urlsafe_b64decode(text)
    except ValueError:
        raise ValueError("a `b64` value is not base64") from None
