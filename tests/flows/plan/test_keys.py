"""A key changes with all that shapes its artifact, and with nothing else."""

import dataclasses
from importlib import metadata

import pytest
from PIL import Image

from shardmill._flows.plan import keys
from shardmill.reading.fields import Field, Formula, Join, Lookup, Reading
from shardmill.sources.csv.source import CsvSource
from shardmill.spec.load import make_spec
from tests.support.runs.building import build, status
from tests.support.runs.canned import canned
from tests.support.runs.commands import write_part

SPEC = {
    "name": "test",
    "sources": [{"path": "data"}],
    "label": {"column": "bought", "task": "binary"},
    "features": {"price": "number", "city": "category"},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_part(folder / "data/1.csv", 1, rows=100)
    return build(folder, SPEC, "publish", execute=canned).spec


@pytest.fixture
def upgrade(monkeypatch):
    """A function that makes one library look upgraded."""
    installed = metadata.version

    def upgrade(library):
        monkeypatch.setattr(metadata, "version", lambda name: "999" if name == library else installed(name))
        keys.code.cache_clear()

    yield upgrade
    keys.code.cache_clear()


def first_to_run(spec):
    stages = status(spec)["stages"]
    return next(((name, each["reasons"]) for name, each in stages.items() if each["reasons"]), None)


@pytest.mark.parametrize("library", ["pillow", "adbc-driver-postgresql", "tfx-bsl", "prefect"])
def test_upgrading_a_library_that_the_spec_does_not_use_redoes_nothing(built, upgrade, library):
    upgrade(library)
    assert first_to_run(built) is None


@pytest.mark.parametrize(
    ("library", "stage"),
    [("charset-normalizer", "ingest"), ("pyarrow", "ingest"), ("tensorflow", "analyze")],
)
def test_upgrading_one_that_it_uses_starts_at_the_first_stage_that_does(built, upgrade, library, stage):
    upgrade(library)
    assert first_to_run(built) == (stage, [f"the version of {library} changed"])


def test_an_image_feature_makes_any_source_depend_on_the_decoders(tmp_path, upgrade):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    (tmp_path / "a.csv").write_text("photo\na.png\n")
    document = {"sources": [{"path": "a.csv"}], "features": {"photo": {"type": "image", "shape": [2, 2]}}}
    spec = build(tmp_path, document, "ingest").spec
    upgrade("pillow")
    assert first_to_run(spec) == ("ingest", ["the version of pillow changed"])


def test_renaming_a_reader_redoes_nothing(built):
    name, CsvSource.__name__ = CsvSource.__name__, "CommaSeparated"
    try:
        assert first_to_run(built) is None
    finally:
        CsvSource.__name__ = name


def test_no_attribute_of_a_field_or_a_reading_is_left_out_of_the_key(tmp_path):
    source = CsvSource(make_spec(SPEC, tmp_path).sources[0], tmp_path)
    field = Field("price", "price", "number")
    reading = Reading((field,))
    join = Join("users", (Field("user", "user", "token"),), (field,))
    others = {"zoned": True, "formula": Formula("1", ()), "lookup": Lookup(join), "where": field}
    others |= {"derived_key": (field,), "of_table": join}

    def varied(record, attributes):
        return [dataclasses.replace(record, **{a.name: others.get(a.name, "other")}) for a in attributes]

    changed = [Reading((each,)) for each in varied(field, dataclasses.fields(Field))]
    changed += varied(reading, dataclasses.fields(Reading)[1:])
    for other in changed:
        assert keys.reading(source, other) != keys.reading(source, reading), other
