import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT
from tests.support.servers.prefect_server import isolated_environment, serving

# Several of our libraries call home or probe for a cloud.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
    TF_CPP_MIN_LOG_LEVEL="2",
)

# TensorFlow and Beam keep millions of objects alive, which by default the collector walks far too often.
gc.set_threshold(50_000, 20, 20)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("SHARDMILL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}; set SHARDMILL_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """An environment whose Prefect settings and database are the tests' own."""
    return isolated_environment(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session")
def server(prefect_home):
    """An environment that points at one Prefect server, shared by all tests."""
    with serving(prefect_home) as environment:
        yield environment


@pytest.fixture(scope="session")
def s3_proxy(tmp_path_factory):
    from tests.support.servers import s3_server

    with s3_server.serving(tmp_path_factory.mktemp("s3")) as server, s3_server.proxying(server) as proxy:
        server.proxy = proxy
        yield server


@pytest.fixture
def s3(s3_proxy, monkeypatch):
    """An S3 server, which Shardmill reaches through `s3.proxy`."""
    from tests.support.servers import s3_server

    s3_server.use(monkeypatch, s3_proxy.proxy.port)
    monkeypatch.setattr("shardmill.storage.objects.requests.PAUSES_SECONDS", (0.01,) * 5)
    s3_proxy.proxy.reset()
    return s3_proxy


@pytest.fixture(scope="session")
def published():
    """A function that returns a model's name, or skips the test if Hugging Face's client cannot get it."""
    from huggingface_hub import errors, hf_hub_download

    def checked(name):
        try:
            hf_hub_download(name, "config.json")
        except errors.LocalEntryNotFoundError:
            pytest.skip(f"{name} cannot be fetched from Hugging Face")
        return name

    return checked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that uses a shared server or Hugging Face, so that `make test-quick` leaves it out."""
    for item in items:
        if {"prefect_home", "s3_proxy", "published"} & set(item.fixturenames):
            item.add_marker("server")
