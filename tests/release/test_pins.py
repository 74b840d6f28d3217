"""What builds store is exactly what `pins.json` records, so a change to the code changes no stored byte.

After changing keys or content on purpose, record that section alone again, and read the diff:

    .venv/bin/python -m tests.release.test_pins keys|content
"""

import argparse
import json
import math
import re
import tempfile
from pathlib import Path

import pytest

from tests.release.pinned_builds import FROM_FILES, unlabelled
from tests.release.pinned_store import observe
from tests.support.servers import postgres_server

PINS = Path(__file__).with_name("pins.json")
SECTIONS = ("keys", "content")
# Floats in these entries come from training, whose rounding depends on the CPU.
TRAINED = re.compile(
    r": (predictions|(train|evaluate|compare)/.*/artifact.json|.*/(version|published).json)$"
)
TOLERANCE = 1e-4

pytestmark = pytest.mark.training

postgres = postgres_server.postgres


def differences(place, pinned, found, tolerance):
    """Each place is named where a value, its type or the order of an object's keys differs."""
    if isinstance(pinned, dict) and isinstance(found, dict):
        if list(pinned) != list(found):
            yield f"{place}: the keys {list(pinned)} are now {list(found)}"
        for key in filter(found.__contains__, pinned):
            yield from differences(f"{place}.{key}", pinned[key], found[key], tolerance)
    elif isinstance(pinned, list) and isinstance(found, list) and len(pinned) == len(found):
        for number, pair in enumerate(zip(pinned, found, strict=True)):
            yield from differences(f"{place}[{number}]", *pair, tolerance)
    elif isinstance(pinned, float) and isinstance(found, float) and tolerance:
        if not math.isclose(pinned, found, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{place}: {pinned} is now {found}"
    elif repr(pinned) != repr(found):
        yield f"{place}: {pinned!r} is now {found!r}"


@pytest.fixture(scope="module", params=[*FROM_FILES, unlabelled], ids=lambda case: case.__name__)
def built(request, tmp_path_factory):
    case, folder = request.param, tmp_path_factory.mktemp("pins")
    servers = [request.getfixturevalue("postgres")] if case is unlabelled else []
    return case.__name__, observe(folder, case(folder, *servers))


@pytest.mark.parametrize("section", SECTIONS)
def test_a_build_stores_what_is_pinned(built, section):
    name, observed = built
    pinned, found = json.loads(PINS.read_text())[section][name], observed[section]
    faults = [f"{entry} is gone" for entry in pinned if entry not in found]
    faults += [f"{entry} is new" for entry in found if entry not in pinned]
    for entry in filter(found.__contains__, pinned):
        tolerance = TOLERANCE if section == "content" and TRAINED.search(entry) else 0
        faults += differences(entry, pinned[entry], found[entry], tolerance)
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def as_text(value, depth=3):
    """Each stored file gets one line, so that a diff names the files that changed."""
    if not depth:
        return json.dumps(value)
    lines = (f"{json.dumps(key)}: {as_text(each, depth - 1)}" for key, each in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def record(section):
    if not (binaries := postgres_server.find_binaries()):
        raise SystemExit("Recording needs a PostgreSQL server; on Debian, install `postgresql`.")
    pins = json.loads(PINS.read_text())
    with tempfile.TemporaryDirectory() as scratch, postgres_server.running_server(binaries) as server:
        pins[section] = {}
        for case in (*FROM_FILES, unlabelled):
            (folder := Path(scratch, case.__name__)).mkdir()
            nights = case(folder, server) if case is unlabelled else case(folder)
            pins[section][case.__name__] = observe(folder, nights)[section]
    PINS.write_text(as_text(pins) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record one section of pins.json again.")
    parser.add_argument("section", choices=SECTIONS)
    record(parser.parse_args().section)
