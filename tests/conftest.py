import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, settings

# Several of our libraries call home or probe for a cloud.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
    TF_CPP_MIN_LOG_LEVEL="2",
)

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
    folder = Path(os.environ.get("SHARDMILL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}; set SHARDMILL_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """An environment whose Prefect settings and database are the tests' own."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    home = tmp_path_factory.mktemp("prefect")
    return {**others, "PREFECT_HOME": str(home), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


@pytest.fixture(scope="session")
def server(prefect_home):
    """An environment that points at one stock Prefect server, shared by all tests."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    settings = {
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    }
    with Path(prefect_home["PREFECT_HOME"], "server.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=prefect_home | settings,
            stdout=log,
            stderr=log,
        )
    try:
        for _ in range(1200):
            assert process.poll() is None, "the Prefect server ended"
            with contextlib.suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                break
            time.sleep(0.2)
        yield {**prefect_home, "PREFECT_API_URL": url}
    finally:
        process.kill()
        process.wait()
