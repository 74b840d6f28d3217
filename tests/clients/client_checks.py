"""Other people's clients against `shardmill serve`. `make test-clients` installs them and runs this."""

import json
import subprocess

import pytest

from tests.support import ROOT
from tests.support.data.reading import saved
from tests.support.runs.building import build
from tests.support.runs.nights import FEATURES, make_rows, write_rows
from tests.support.servers.model_server import serving

CLIENTS, TOKEN = ROOT / ".venv-clients/bin", "s3cret"
SPEC = {
    "name": "shop",
    "sources": {"path": "rows.parquet"},
    "derive": {"each": "price / share"},
    "time": "when",
    "tables": {"past": {"sources": {"path": "rows.parquet"}, "key": "city", "time": "when"}},
    "label": {"column": "band", "task": "multiclass"},
    "features": FEATURES
    | {"each": "number", "seen": {"type": "number", "from": "past", "aggregate": "count"}},
    "model": {"type": "mlp"},
    "train": {"epochs": 1},
    "gate": [],
}
KSERVE = """
import asyncio, json, sys
from kserve import InferenceRESTClient, RESTConfig

async def main(url, token, request):
    client, headers = InferenceRESTClient(RESTConfig(protocol="v1")), {"Authorization": f"Bearer {token}"}
    assert await client.is_model_ready(url, "shop", headers=headers)
    print(json.dumps(await client.infer(url, json.loads(request), model_name="shop", headers=headers)))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_rows(folder / "rows.parquet", make_rows(200, 0))
    saved(folder, json.dumps(SPEC), "pipeline.yaml")
    build(folder, SPEC, until="publish")
    with serving(folder, folder / "server.log", TOKEN) as server:
        yield server


def test_kserves_client_gets_predictions(running):
    operation = running.client.get("/openapi.json").json()["paths"][f"{running.path}:predict"]["post"]
    (request,) = operation["requestBody"]["content"]["application/json"]["schema"]["examples"]
    printed = subprocess.check_output(
        [CLIENTS / "python", "-c", KSERVE, running.url, TOKEN, json.dumps(request)]
    )
    answer = json.loads(printed.splitlines()[-1])
    assert answer == running.post(json=request).json() and len(answer["predictions"]) == 1


def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(running, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = [
        "--checks",
        checks,
        "--max-examples",
        "1000",
        "--request-timeout",
        "120",  # it sends the most rows that are allowed, each with an image
        "--seed",
        "0",
        "-H",
        f"Authorization: Bearer {TOKEN}",
    ]
    subprocess.run(
        [CLIENTS / "schemathesis", "run", f"{running.url}/openapi.json", *options], cwd=tmp_path, check=True
    )
    assert running.metric('requests_total{status="400"}') > 100
    assert 'status="500"' not in running.client.get("/metrics").text
