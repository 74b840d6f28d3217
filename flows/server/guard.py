"""Refuse the requests of anyone who may not use the server."""

import ipaddress
import secrets
from contextlib import suppress
from functools import lru_cache

from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Guard:
    """ASGI middleware that asks for the bearer `token`, or without one for a host name of loopback.

    The name counts because a web page can point a name of its own at 127.0.0.1, and then read the answers.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token and token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(Headers(scope=scope)) or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if not self._token:
            text = "Without a token, this server answers only at localhost or a loopback address."
            return (
                None if _is_loopback(headers.get("host", "localhost")) else JSONResponse({"error": text}, 421)
            )
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(
            token.strip().encode("latin-1"), self._token
        ):
            return None
        text = "Send the server's token in the header `Authorization: Bearer TOKEN`."
        return JSONResponse({"error": text}, 401, {"WWW-Authenticate": "Bearer"})


@lru_cache(16)
def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        name = URL(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False
