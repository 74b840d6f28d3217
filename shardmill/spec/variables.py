"""Fill in `${NAME}` from the environment, in the few keys of a spec that may hold a secret."""

import os
import re

from shardmill.errors import SpecError

VARIABLE = re.compile(r"\$\{(\w+)\}")


def filled_in(text: str, subject: str) -> str:
    """Return the text with its variables' values. `subject` names its key, if one of them is not set."""

    def value_of(variable: re.Match[str]) -> str:
        if value := os.environ.get(variable[1]):
            return value
        raise SpecError(f"{subject} uses the environment variable {variable[1]}, which is unset or empty.")

    return VARIABLE.sub(value_of, text)
