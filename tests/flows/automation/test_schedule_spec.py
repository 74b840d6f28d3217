"""The `schedule` key, and what `shardmill schedule` does before it needs Prefect."""

import pytest

from shardmill.errors import SpecError
from shardmill.spec.load import make_spec
from tests.support.runs.commands import SPEC, shardmill
from tests.support.servers.prefect_server import isolated_environment


def schedule(tmp_path, **keys):
    document = {"name": "x", "sources": {"path": "a.csv"}, "features": {"a": "number"}, "schedule": keys}
    return make_spec(document, tmp_path).schedule


@pytest.mark.parametrize("cron", ["0 2 * * *", "*/15 6-18 * * mon-fri", "30 1 L * *", "0 0 29 2 *", "@daily"])
def test_prefect_takes_the_crons_that_the_spec_takes(tmp_path, cron):
    from prefect.client.schemas.schedules import CronSchedule

    mine = schedule(tmp_path, cron=cron, timezone="America/New_York")
    assert CronSchedule(cron=mine.cron, timezone=mine.timezone).cron == cron.replace("@daily", "0 0 * * *")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cron": "nightly"}, "schedule.cron: write minute, hour, day, month and weekday"),
        ({"cron": "0 0 2 * * *"}, "schedule.cron: write minute"),
        ({"cron": "0 24 * * *"}, "schedule.cron: bad hour"),
        ({"cron": "0 2 30 2 *"}, "schedule.cron: bad day-of-month"),
        ({"timezone": "Europe/Olso"}, "Did you mean 'Europe/Oslo'?"),
        ({"timezone": "../x"}, "there is no time zone"),
        ({"timezone": "Europe"}, "there is no time zone"),
        ({"notify": "ml-team"}, "TYPE/NAME"),
        ({"notify": "https://hooks.example/secret"}, "TYPE/NAME"),
    ],
)
def test_a_bad_schedule_is_refused_with_the_spec(tmp_path, keys, words):
    with pytest.raises(SpecError) as caught:
        schedule(tmp_path, **keys)
    assert words in str(caught.value) and "secret" not in str(caught.value)


def test_a_bad_spec_is_refused_before_prefect_reads_its_settings(tmp_path):
    (tmp_path / "pipeline.yaml").write_text(SPEC + "model: {build: absent.py:build}")
    environment = isolated_environment(tmp_path) | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = shardmill(tmp_path, "schedule", "pipeline.yaml", env=environment)
    assert done.returncode == 2 and "absent.py" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shardmill._flows.automation.servers" in imported and "prefect" not in imported
