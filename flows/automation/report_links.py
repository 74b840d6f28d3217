"""Let the Prefect UI link to a run's report: the run stores the page there, and our server gives it out.

The page is kept in Prefect's database, because the server may not see the store. Its address holds a random
id, which only those who may use the UI can learn. A browser would send no password with a link.
"""

import base64
import gzip
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterType
from prefect.client.schemas.sorting import ArtifactSort
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

KEPT_REPORTS = 500
_ROUTE, _TYPE = "/shardmill/reports", "shardmill-report"
# Whatever the page holds, it runs no script with the rights of the UI.
_HEADERS = {
    "Content-Security-Policy": "sandbox",
    "Referrer-Policy": "no-referrer",
    "Content-Encoding": "gzip",
}


def share_report(html: bytes) -> str | None:
    """Store a report, and return its address on the server, or None if that server is not Shardmill's."""
    root = (get_current_settings().api.url or "").rstrip("/").removesuffix("/api")
    is_plain = root.startswith("http://")  # and so needs no certificates, which are slow to load
    try:
        if httpx.get(root + _ROUTE, verify=not is_plain).status_code != 204:
            return None
    except httpx.HTTPError:
        return None
    page = base64.b64encode(gzip.compress(html)).decode()
    with get_client(sync_client=True) as client:
        # Without a key or a run, the UI does not list it.
        stored = client.create_artifact(ArtifactCreate(type=_TYPE, data=page))
        reports = ArtifactFilter(type=ArtifactFilterType(any_=[_TYPE]))
        newest_first = ArtifactSort.CREATED_DESC
        for old in client.read_artifacts(artifact_filter=reports, sort=newest_first, offset=KEPT_REPORTS):
            with suppress(ObjectNotFound):  # another run may be pruning too
                client.delete_artifact(old.id)
    return f"{_ROUTE}/{stored.id}"


def add_report_routes(app: Any) -> None:
    """Have a Prefect server's application give out the reports."""
    from prefect.server.database import provide_database_interface
    from prefect.server.models.artifacts import read_artifact
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Route

    async def report(request: Request) -> Response:
        number: UUID = request.path_params["number"]
        async with provide_database_interface().session_context() as session:
            found: Any = await read_artifact(session, number)  # type: ignore[attr-defined]
        if found is None or found.type != _TYPE:
            return await absent(request)
        return Response(base64.b64decode(str(found.data)), headers=_HEADERS, media_type="text/html")

    async def absent(_: Request) -> Response:
        text = f"This server keeps the last {KEPT_REPORTS} reports. The run's summary gives this one's file."
        return PlainTextResponse(text, 404)

    # Ahead of the UI, which takes every path.
    app.router.routes[:0] = [
        Route(_ROUTE, Response(status_code=204)),
        Route(_ROUTE + "/{number:uuid}", report),
        Route(_ROUTE + "/{other}", absent),
    ]
