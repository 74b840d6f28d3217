"""How a published model is fed: its inputs' names, and the record of how their columns are read."""

import keyword
import re
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from shardmill.reading.fields import Field, feature_field
from shardmill.spec.features import Feature

# TensorFlow reserves this folder of a SavedModel for files that it does not read itself.
_RECORD = Path("assets.extra", "shardmill.json")


def signature_name(name: str) -> str:
    """TensorFlow makes a signature's inputs into Python parameters, so each needs a name fit for one."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    if keyword.iskeyword(name) or name == "self":
        return f"{name}_"
    return name if name[0].isalpha() else f"arg_{name}"


class Served(BaseModel):
    """Kept with the model, because the spec may have moved on since it was published."""

    version: int = 1
    features: dict[str, Feature]
    raw_schema: str | None = None
    schema_inputs: tuple[str, ...] = ()

    def save(self, model: Path) -> None:
        (model / _RECORD).parent.mkdir(exist_ok=True)
        (model / _RECORD).write_text(self.model_dump_json(indent=1))

    @classmethod
    def load(cls, model: Path) -> "Served":
        return cls.model_validate_json((model / _RECORD).read_bytes())

    def fields(self) -> dict[str, Field]:
        """By the name of the input that each one feeds."""
        if self.raw_schema is None:
            return {
                name: replace(feature_field(name, each), raw=True) for name, each in self.features.items()
            }
        from shardmill.reading.tfx_schema import input_fields

        return {
            field.column: field
            for field in input_fields(self.raw_schema)
            if field.column in self.schema_inputs
        }
