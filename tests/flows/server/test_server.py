"""`shardmill serve`: its routes, limits and guards, and changing versions under load."""

import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

import shardmill
from shardmill import limits
from shardmill._flows.cli.rollback import roll_back
from shardmill.serving.publishing import Published
from shardmill.spec.load import load_spec
from shardmill.store.artifacts import Store
from tests.support.data.reading import saved
from tests.support.runs.building import build
from tests.support.runs.commands import shardmill as command
from tests.support.runs.commands import write_part
from tests.support.servers.model_server import serving
from tests.support.waiting import is_running, wait_for

pytestmark = pytest.mark.training

SPEC = {
    "name": "shop",
    "sources": {"path": "data/*.csv"},
    "label": {"column": "bought", "task": "binary"},
    "tables": {"cities": {"sources": {"path": "cities.csv"}, "key": "city"}},
    "features": {"price": "number", "city": "category", "size": {"type": "number", "from": "cities"}},
    "model": {"type": "linear"},
    "gate": [],
}
ROW = {"price": 48, "city": "Lima"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project with two versions."""
    folder = tmp_path_factory.mktemp("project")
    write_part(folder / "data/1.csv", 1)
    saved(folder, "city,size\nOslo,0.7\nLima,10\n", "cities.csv")
    saved(folder, json.dumps(SPEC), "pipeline.yaml")
    for epochs in (1, 3):
        build(folder, SPEC | {"train": {"epochs": epochs, "learning_rate": 0.1}}, until="publish")
    return folder


@pytest.fixture(scope="module")
def running(project, tmp_path_factory):
    with serving(project, tmp_path_factory.mktemp("log") / "server.log") as server:
        yield server


@pytest.fixture
def copy(project, tmp_path):
    return shutil.copytree(project, tmp_path / "copy")


def probability(response):
    return response.json()["predictions"][0]["probability"]


def unfinished_request(server, body=b"", length=100):
    """Open a connection that has sent a request's headers and only the start of its body."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    head = f"POST {server.path}:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_it_says_which_version_is_live_and_counts_what_it_does(running):
    state = running.client.get(running.path).json()
    assert (state["name"], state["ready"], state["version"], state["classes"]) == (
        "shop",
        True,
        2,
        ["no", "yes"],
    )
    assert state["model_version_status"][0]["state"] == "AVAILABLE"
    before = running.metric("rows_total")
    answer = running.post(
        content=json.dumps({"instances": [ROW, {"price": float("nan"), "city": None}]})
    ).json()
    assert (
        answer["version"] == 2
        and [list(each) for each in answer["predictions"]] == [["prediction", "probability"]] * 2
    )
    assert running.metric("rows_total") == before + 2 and running.metric("request_seconds_count") >= 1
    assert running.predict().json()["predictions"] == []
    assert "swagger" in running.client.get("/docs").text
    other = running.client.post("/v1/models/other:predict")
    assert other.status_code == 404 and "/v1/models/shop:predict" in other.json()["error"]


def test_concurrent_requests_get_their_own_answers_and_a_bad_one_fails_alone(running, project):
    rows = [{"price": "secret" if n % 7 == 0 else n, "city": ["Lima", 5, None][n % 3]} for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda row: running.predict(ROW, row), rows))
    expected = shardmill.load(project / "pipeline.yaml").predict(rows)["probability"]
    for number, response in enumerate(responses):
        if number % 7:
            assert response.json()["predictions"][1]["probability"] == pytest.approx(
                expected[number], abs=1e-5
            )
        else:
            fault = response.json()
            assert (response.status_code, fault["row"], fault["column"], fault["value"]) == (
                400,
                1,
                "price",
                "secret",
            )
            assert fault["error"].startswith("Row 1: column 'price' ('secret') is not a finite number")
    assert "secret" not in running.log.read_text()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\xfe{",
        b"[]",
        b'{"instances": 5}',
        b'{"instances": [5]}',
        b'{"instances": [{"price": 1}]}',
        b'{"instances": [{"price": Infinity, "city": "a"}]}',
        b'{"instances": [{"price": 1, "city": "\\ud800"}]}',
        b'{"instances": [{"price": {"b64": "a"}, "city": "a"}]}',
        b'{"instances": [{"price": {"b64": "/w=="}, "city": "a"}]}',
        b'{"instances": [{"price": {}, "city": "a"}]}',
        pytest.param(b'{"instances": [{"city": "a", "price": %s}]}' % (b"9" * 5000), id="long"),
        pytest.param(b'{"instances": [{"city": "a", "price": %s}]}' % (b"[" * 900 + b"]" * 900), id="deep"),
        pytest.param(b"[" * 100_000, id="deeper"),
    ],
)
def test_a_bad_body_gets_400(running, body):
    response = running.post(content=body)
    assert response.status_code == 400 and response.json()["error"]


def test_too_much_is_refused(running):
    assert running.predict(*[ROW] * limits.REQUEST_ROWS).status_code == 200
    assert running.predict(*[ROW] * (limits.REQUEST_ROWS + 1)).status_code == 413
    assert running.post(content=iter([b" " * limits.MIB] * 17)).status_code == 413
    with unfinished_request(running, length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    large = b" " * (limits.REQUEST_BYTES - 1)
    for count, body in (
        (limits.WAITING_REQUESTS, b""),
        (limits.WAITING_BYTES // limits.REQUEST_BYTES, large),
    ):
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(unfinished_request(running, body, limits.REQUEST_BYTES))
            wait_for(lambda count=count: running.metric("waiting_requests") == count, seconds=60)
            size = count * len(body)
            wait_for(lambda size=size: running.metric("waiting_bytes") == size, seconds=60)
            assert running.predict(ROW).status_code == 429
        wait_for(lambda: running.metric("waiting_requests") == 0)
        assert running.predict(ROW).status_code == 200


def test_without_a_token_it_answers_only_on_loopback_and_to_its_names(running, project):
    assert running.client.get(running.path, headers={"Host": "localhost:1"}).status_code == 200
    assert running.client.get(running.path, headers={"Host": "example.org"}).status_code == 421
    refused = command(project, "serve", "pipeline.yaml", "--host", "0.0.0.0")
    assert refused.returncode == 2 and "set SHARDMILL_SERVE_TOKEN" in refused.stderr
    taken = command(project, "serve", "pipeline.yaml", "--port", urlsplit(running.url).port)
    assert taken.returncode == 1 and "is in use" in taken.stderr
    unbuilt = command(project, "serve", "pipeline.yaml", "--port", 0, "--set", "name=other")
    assert unbuilt.returncode == 1 and "has no published model yet" in unbuilt.stderr


def test_a_publication_and_a_rollback_lose_no_request_and_a_damaged_version_is_passed_over(copy, tmp_path):
    spec, answers, is_done = load_spec(copy / "pipeline.yaml"), [], threading.Event()
    first, second = (shardmill.load(spec.file, version=n).predict([ROW])["probability"][0] for n in (1, 2))
    assert abs(first - second) > 1e-3

    def load():
        while not is_done.wait(0.02):
            answers.append(server.predict(ROW))

    def wait_until_served(number):
        wait_for(lambda: answers and answers[-1].json().get("version") == number, server.process, seconds=120)

    with serving(copy, tmp_path / "server.log") as server, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            wait_until_served(2)
            roll_back(spec, None)
            wait_until_served(3)
            models = Published(Store(spec)).live.folder.parent
            broken = shutil.copytree(models / "2", tmp_path / "broken") / "saved_model.pb"
            broken.write_bytes(bytes(broken.stat().st_size))
            broken.parent.rename(models / "4")
            wait_for(lambda: "Version 4 is not served" in server.log.read_text(), server.process)
            assert server.predict(ROW).json()["version"] == 3 and server.metric("failed_loads") == 1
            published = Published(Store(spec))
            published.publish(models / "2", published.versions[2].record)
            wait_until_served(5)
        finally:
            is_done.set()
        assert [each.result() for each in clients] == [None] * 4
        wait_for(lambda: len(server.scorers) == 1)
    assert {each.status_code for each in answers} == {200}
    for each in answers:
        assert probability(each) == pytest.approx(
            {2: second, 3: first, 5: second}[each.json()["version"]], abs=1e-5
        )


def test_it_needs_its_token_follows_its_tables_outlives_a_crash_and_drains(copy, tmp_path):
    (copy / ".shardmill/specs/shop/models/2/saved_model.pb").unlink()
    with serving(copy, tmp_path / "server.log", token="s3cret") as server:
        for path in (server.path, "/metrics", "/openapi.json", "/docs"):
            for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": b"Bearer \xff"}):
                assert httpx.get(server.url + path, headers=headers, trust_env=False).status_code == 401
        before = server.predict(ROW)
        assert before.json()["version"] == 1

        saved(copy, "city,size\nLima,1\nLima,2\n", "cities.csv")
        wait_for(lambda: server.metric("stale_tables") == 1)
        assert probability(server.predict(ROW)) == probability(before)
        saved(copy, "city,size\nLima,1\n", "cities.csv")
        expected = shardmill.load(copy / "pipeline.yaml", version=1).predict([ROW])["probability"][0]
        assert expected != pytest.approx(probability(before), abs=1e-5)
        wait_for(lambda: probability(server.predict(ROW)) == pytest.approx(expected, abs=1e-5), seconds=60)

        server.scorers[0].kill()
        assert server.predict(ROW).status_code == server.client.get(server.path).status_code == 503
        wait_for(lambda: server.predict(ROW).status_code == 200, server.process)

        # The request's body is finished only after the signal, which a service manager sends to all.
        (scorer,), signalled = server.scorers, threading.Event()

        def slowly():
            yield b'{"instances": '
            signalled.wait()
            yield json.dumps([ROW]).encode() + b"}"

        with ThreadPoolExecutor(1) as pool:
            late = pool.submit(server.post, content=slowly())
            try:
                wait_for(lambda: server.metric("waiting_requests") == 1)
                for pid in (server.process.pid, scorer.pid):
                    os.kill(pid, signal.SIGTERM)
                address = ("127.0.0.1", urlsplit(server.url).port)
                wait_for(lambda: is_refused(address), server.process)
            finally:
                signalled.set()
            assert late.result().status_code == 200
        assert server.process.wait(60) == 0 and not is_running(scorer.pid)
    log = server.log.read_text()
    assert "s3cret" not in log and "Traceback" not in log and "Lima" not in log


def is_refused(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0
