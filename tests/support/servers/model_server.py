"""Run `shardmill serve` as a user would, and talk to it."""

import contextlib
import os
import re
import subprocess

import httpx
import psutil

from tests.support.runs.commands import SHARDMILL
from tests.support.waiting import wait_for


class ModelServer:
    def __init__(self, process, log, token):
        self.process, self.log = process, log
        found = wait_for(lambda: re.search(r"(http://\S+)(/v1/\S+):predict", log.read_text()), process)
        self.url, self.path = found.groups()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def post(self, **arguments):
        return self.client.post(f"{self.path}:predict", **arguments)

    def predict(self, *rows):
        return self.post(json={"instances": rows})

    def metric(self, name):
        return float(
            re.search(rf"^shardmill_{re.escape(name)} (.*)", self.client.get("/metrics").text, re.MULTILINE)[
                1
            ]
        )

    @property
    def scorers(self):
        return psutil.Process(self.process.pid).children()


@contextlib.contextmanager
def serving(folder, log, token=""):
    """Serve the folder's `pipeline.yaml` on a free port of loopback, with all output in the file `log`."""
    command, env = [SHARDMILL, "serve", "pipeline.yaml", "--port", "0"], {"SHARDMILL_SERVE_TOKEN": token}
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=file, stderr=file)
    try:
        with (server := ModelServer(process, log, token)).client:
            yield server
    finally:
        process.terminate()
        process.wait(60)
