"""Bind the port of a server that a command starts."""

import errno
import ipaddress
import socket

from shardmill.errors import ShardmillError, SpecError


def listen(host: str, port: int, refusal: str | None, if_taken: str) -> socket.socket:
    """Listen on the port, on IPv4 if the host has both.

    With a `refusal`, only loopback is allowed, and any other host raises that. `if_taken` is the advice for a
    port that is in use.
    """
    if not 0 <= port <= 65535:
        raise SpecError(f"There is no port {port}; use one from 1 to 65535.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SpecError(f"--host: {host!r} is not a known name or address.") from None
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if refusal and not ipaddress.ip_address(address[0]).is_loopback:
        raise SpecError(refusal)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise ShardmillError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        raise ShardmillError(f"Port {port} is in use. {if_taken}") from None
    # Its connections inherit this. Without it, the body of each answer would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the address at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
