"""`Served`, the record of how an exported model is fed and what it predicts, and the names of its inputs."""

import keyword
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import pydantic

from shardmill.errors import listing
from shardmill.features.registry import feature_field
from shardmill.reading.fields import TIME, Field
from shardmill.serving.dialect import Dialect
from shardmill.spec.label import TASK_OPTIONS, LabelSpec
from shardmill.spec.pipeline import Feature
from shardmill.storage.files import StorePath

# TensorFlow reserves this folder of a SavedModel for files that it does not read itself.
EXTRA = "assets.extra"
RECORD = f"{EXTRA}/shardmill.json"
# The fitted statistics and vocabularies, and whatever else a warm start needs.
TRAINING = f"{EXTRA}/training"
TRANSFORM_DIGEST = "transform.digest"  # in that folder


@cache
def signature_name(name: str) -> str:
    """Return an input's name in the model's signature, which TensorFlow needs to be a Python parameter's."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    if keyword.iskeyword(name) or name == "self":
        return f"{name}_"
    return name if name[0].isalpha() else f"arg_{name}"


class Served(pydantic.BaseModel):
    """A model's `shardmill.json`. It is kept with the model, because the spec may change after publishing."""

    version: int = 1
    features: dict[str, Feature]
    raw_schema: str | None = None  # of a `preprocessing_fn`, which takes the place of `features`
    schema_inputs: tuple[str, ...] = ()  # the features of that schema that a request must hold
    label: LabelSpec
    classes: tuple[str, ...] = ()
    threshold: float = 0.5  # of a binary model: the probability above which it predicts the positive class
    learner: str = "neural"  # the one that trained the model
    # The fields that are derived or looked up, by name. For these, `features` and `label` give only the type.
    computed: dict[str, Field] = pydantic.Field(default_factory=dict, exclude_if=operator.not_)
    dialect: Dialect | None = None  # the first release did not record it

    def save(self, model: Path) -> None:
        """Write the record into a SavedModel's folder."""
        (model / EXTRA).mkdir(exist_ok=True)
        (model / RECORD).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, model: StorePath) -> "Served":
        """Read the record from a SavedModel's folder."""
        return cls.model_validate_json((model / RECORD).read_bytes())

    def fields(self) -> dict[str, Field]:
        """Return how to read a source's cells for the model, by the name of the input that each feeds."""
        fields = self.ingested_fields()
        return fields if self.raw_schema else {name: replace(each, raw=True) for name, each in fields.items()}

    def ingested_fields(self) -> dict[str, Field]:
        """Return how ingest read each input when the model was trained."""
        if self.raw_schema is None:
            return {
                name: self.computed.get(name, feature_field(name, each))
                for name, each in self.features.items()
            }
        from shardmill.reading.tfx_schema import input_fields  # only such a model needs TFX's protos

        fields = [self.computed.get(each.name, each) for each in input_fields(self.raw_schema)]
        return {field.column: field for field in fields if field.column in self.schema_inputs}

    def columns_among(self, ingested: Iterable[Field]) -> dict[str, str]:
        """Return, by input, the name of an ingested field that reads the same column in the same way.

        An input without such a field is left out.
        """
        inputs = [field for field in ingested if field.name not in ("label", "weight", TIME)]
        names = {replace(field, name=""): field.name for field in inputs}
        wanted = {name: replace(field, name="") for name, field in self.ingested_fields().items()}
        return {name: names[field] for name, field in wanted.items() if field in names}

    def other_question(
        self, label: LabelSpec, classes: Iterable[str], computed: Mapping[str, Field] | None = None
    ) -> str | None:
        """Return why this model does not predict `label` with these classes, or None if it does.

        A multiclass label may gain or lose classes, as long as one of them stays. `computed` has the label's
        field if that is now derived or looked up.
        """
        own = self.label
        if own.column != label.column:
            return f"it predicts {own.column!r}, and the label is now {label.column!r}"
        if _definition(self.computed.get("label")) != _definition((computed or {}).get("label")):
            return f"the label {label.column!r} is now derived or looked up in another way"
        if own.task != label.task:
            return f"its task is {own.task}, and the task is now {label.task}"
        if own.above != label.above:
            return "`label.above` has changed"
        if set(own.positive or ()) != set(label.positive or ()):
            return "`label.positive` has changed"
        now, may_change = tuple(classes), TASK_OPTIONS[own.task].classes_may_change
        if now != self.classes and not (may_change and set(now) & set(self.classes)):
            return f"its classes are {listing(self.classes)}, and they are now {listing(now)}"
        return None


def _definition(label: Field | None) -> list[str]:
    """Return the expressions that make a label, without their layout. Which table holds it does not count."""
    value = label.lookup.value if label and label.lookup else label
    return (
        ["".join(each.formula.sql.split()) for each in value.with_operands() if each.formula] if value else []
    )
