"""The server's routes, the limits on what may wait, and its metrics."""

import asyncio
import time
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from shardmill import limits

from .live import Live
from .messages import Answer

_TOO_LARGE = Answer.of(413, error=f"The body is above the limit of {limits.REQUEST_BYTES // limits.MIB} MiB.")
_TOO_SLOW = Answer.of(408, error=f"The body did not arrive within {limits.REQUEST_SECONDS} seconds.")
_TOO_MANY = Answer.of(429, error="Too many requests are waiting. Try again shortly.")
_LATENCY_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def make_app(live: Live, has_token: bool) -> FastAPI:
    """Return the application that serves the live version."""
    app, routes = FastAPI(title=live.name, redoc_url=None, redirect_slashes=False), _Routes(live)
    path = f"/v1/models/{live.name}"
    # As plain routes, because the rows' schema changes with the version, and the scorer checks it.
    app.add_route(f"{path}:predict", routes.predict, methods=["POST"])
    app.add_route(path, routes.state)
    app.add_route("/metrics", routes.metrics)
    bearer = {"bearer": {"type": "http", "scheme": "bearer"}}
    security = {"components": {"securitySchemes": bearer}, "security": [{"bearer": []}]} if has_token else {}
    app.openapi = lambda: live.scorer.ready.description | security  # type: ignore[method-assign]

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        text = f"{error.detail}. Predictions are at POST {path}:predict."
        return JSONResponse({"error": text}, error.status_code, error.headers)

    return app


class _Routes:
    """Answers requests, and counts them. `_waiting` is how many are being received or scored."""

    def __init__(self, live: Live) -> None:
        self._live, self._waiting, self._waiting_bytes = live, 0, 0
        self._registry = prometheus.CollectorRegistry()
        own: dict[str, Any] = {"namespace": "shardmill", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Prediction requests.", ["status"], **own)
        self._rows = prometheus.Counter("rows", "Rows that got a prediction.", **own)
        about = "The time from a prediction request's headers to its answer."
        self._seconds = prometheus.Histogram("request_seconds", about, buckets=_LATENCY_SECONDS, **own)
        for name, about, value in (
            ("waiting_requests", "Requests that are being received or scored.", lambda: self._waiting),
            ("waiting_bytes", "The size of those requests' bodies.", lambda: self._waiting_bytes),
            ("model_version", "The version that is being served.", lambda: live.scorer.version.number),
            ("failed_loads", "Attempts to load a version that failed.", lambda: live.failed_loads),
            ("stale_tables", "Tables whose last refresh failed.", lambda: live.scorer.stale_tables),
        ):
            prometheus.Gauge(name, about, **own).set_function(value)

    async def predict(self, request: Request) -> Response:
        started = time.perf_counter()
        answer = await self._answer(request)
        self._requests.labels(answer.status).inc()
        self._rows.inc(answer.rows)
        self._seconds.observe(time.perf_counter() - started)
        headers = {"Retry-After": "1"} if answer.status in (429, 503) else None
        return Response(answer.body, answer.status, headers, "application/json")

    async def _answer(self, request: Request) -> Answer:
        if int(request.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
            return _TOO_LARGE
        if self._waiting >= limits.WAITING_REQUESTS:
            return _TOO_MANY
        body = bytearray()
        self._waiting += 1
        try:
            async with asyncio.timeout(limits.REQUEST_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._waiting_bytes += len(chunk)
                    if len(body) > limits.REQUEST_BYTES:
                        return _TOO_LARGE
                    if self._waiting_bytes > limits.WAITING_BYTES:
                        return _TOO_MANY
            return await self._live.scorer.answer(body)
        except (TimeoutError, ClientDisconnect):
            return _TOO_SLOW
        finally:
            self._waiting, self._waiting_bytes = self._waiting - 1, self._waiting_bytes - len(body)

    async def state(self, _: Request) -> Response:
        """Give the keys that KServe's clients read, and those that TensorFlow Serving's do."""
        scorer = self._live.scorer
        number, is_ready = scorer.version.number, scorer.is_alive
        status = {"version": str(number), "state": "AVAILABLE" if is_ready else "LOADING"}
        status |= {"status": {"error_code": "OK", "error_message": ""}}  # type: ignore[dict-item]
        state = {
            "name": self._live.name,
            "ready": is_ready,
            "version": number,
            "classes": scorer.ready.classes,
        }
        return JSONResponse(state | {"model_version_status": [status]}, 200 if is_ready else 503)

    async def metrics(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
