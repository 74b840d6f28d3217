"""What `shardmill ui` refuses before it starts a server. `test_schedule.py` runs one."""

import socket

from tests.support.runs.commands import shardmill
from tests.support.servers.prefect_server import isolated_environment


def test_the_ui_does_not_listen_beyond_loopback_without_a_password(tmp_path):
    environment = isolated_environment(tmp_path) | {"PREFECT_SERVER_API_AUTH_STRING": ""}
    done = shardmill(tmp_path, "ui", "--host", "0.0.0.0", "--port", 0, env=environment)
    assert done.returncode == 2 and "PREFECT_SERVER_API_AUTH_STRING" in done.stderr


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = shardmill(tmp_path, "ui", "--port", port, env=isolated_environment(tmp_path))
    assert done.returncode == 1 and f"Port {port} is in use" in done.stderr and "Traceback" not in done.stderr
