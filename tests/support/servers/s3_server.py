"""A throwaway SeaweedFS S3 server on loopback, and a proxy that can count and break requests."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

KEY, SECRET = "millkey", "Qp4hushXv8secret"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def environment(port):
    """Return the variables that point S3's clients at a local port, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def use(monkeypatch, port):
    """Replace this process's AWS settings with those of `environment`."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in environment(port).items():
        monkeypatch.setenv(name, value)


class Server:
    """The tests' own client of the server. It uses botocore, and none of the code under test."""

    def __init__(self, port):
        self.port = port
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            # On a busy machine, SeaweedFS now and then answers a good request with a 500.
            config=botocore.config.Config(retries={"total_max_attempts": 3}, proxies={}),
        )

    def new_folder(self):
        return f"s3://mill/{uuid.uuid4().hex[:8]}"

    def put(self, url, content):
        self.client.put_object(**_address(url), Body=content)

    def get(self, url):
        return self.client.get_object(**_address(url))["Body"].read()

    def delete(self, url):
        self.client.delete_object(**_address(url))

    def sizes(self, url):
        """Return the sizes of the objects under a folder, by their relative names."""
        bucket, prefix = _address(f"{url}/").values()
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        found = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"].removeprefix(prefix): each["Size"] for each in found if each["Key"][-1] != "/"}

    def upload(self, folder, url):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url


def _address(url):
    bucket, _, key = str(url).removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@contextmanager
def serving(folder):
    """Run a server with its data in `folder`, and yield a `Server`. Skip the test without SeaweedFS."""
    weed = os.environ.get("SHARDMILL_TEST_WEED") or shutil.which("weed")
    if not weed:
        pytest.skip("SeaweedFS is not installed: put `weed` on the PATH, or name it in SHARDMILL_TEST_WEED")
    with ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in _PORTS
        }
    user = {"name": "miller", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {
        **ports,
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
        "dir": folder,
        "master.telemetry": "false",
        "master.raftHashicorp": "true",  # elects itself much sooner
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 30,
        "volume.minFreeSpace": "10MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3.localSocket": folder / "s3.sock",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "weed.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(ports["s3.port"])
            for _ in range(600):
                with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                    if not server.client.list_buckets()["Buckets"]:
                        server.client.create_bucket(Bucket="mill")
                    server.put("s3://mill/ready", b"yes")
                    break
                assert process.poll() is None, (folder / "weed.log").read_text()
                time.sleep(0.2)
            else:
                pytest.fail((folder / "weed.log").read_text())
            server.pid = process.pid
            yield server
        finally:
            process.kill()


class Proxy(socketserver.ThreadingTCPServer):
    """Relays requests to the server, and notes their first lines and the sizes of what comes back.

    `fault` is given each request's first line. It may return "cut" to break off the answer, "503" to refuse
    the request, or None.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.port = target, self.server_address[1]
        self.reset()

    def reset(self):
        self.requests, self.received, self.fault = [], [], lambda line: None


class _Relay(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.budget = None
            answers = threading.Thread(target=self._answer, args=[upstream], daemon=True)
            answers.start()
            try:
                while data := self.request.recv(2**16):
                    if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                        line = data.partition(b" HTTP/")[0].decode()
                        self.server.requests.append(line)
                        fault = self.server.fault(line)
                        if fault == "503":
                            self.request.sendall(
                                b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                            )
                            return
                        self.budget = 1500 if fault == "cut" else None  # the headers, and some of the body
                    upstream.sendall(data)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)

    def _answer(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**16):
                self.server.received.append(len(data))
                if self.budget is not None:
                    data, self.budget = data[: self.budget], self.budget - len(data)
                self.request.sendall(data)
                if self.budget is not None and self.budget < 0:
                    break
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxying(server):
    """Run a `Proxy` in front of the server, and yield it."""
    with Proxy(server.port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
