"""Turn the `database` key into libpq's settings.

libpq quotes a malformed URL in its errors, and takes part of a password with an `@` for the host's name. So
the text is taken apart here, and libpq only ever gets well-formed settings.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from shardmill.errors import SpecError
from shardmill.spec.variables import filled_in

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)  # also SQLAlchemy's postgresql+driver
_HOST = r"(\[[^\]@/]*\]|[^:@/?,\[\]]*)(?::(\d*))?"
_AFTER_LOGIN = re.compile(
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?:/(?P<dbname>[^?@]*))?(?:\?(?P<options>(?:\w+=[^&]*(?:&|$))*))?"
)
_PAIR = re.compile(r"(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))(?:\s+|$)", re.DOTALL)
_CONNECT_SECONDS = "30"
# Linux would send the first probe after two hours. By then a NAT has dropped the idle connection that holds
# the snapshot, and a read from a dead server has hung for as long.
_KEEPALIVES = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}


@dataclass(frozen=True)
class Address:
    """The settings of a connection. Neither `str` nor `repr` shows the login."""

    settings: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        """Return the host, port and database."""
        host, port, name = (self.settings.get(key, "") for key in ("host", "port", "dbname"))
        host = host or self.settings.get("hostaddr") or self.settings.get("service") or "default server"
        return host + (f":{port}" if port else "") + (f"/{name}" if name else "")

    def conninfo(self) -> str:
        """Return libpq's connection string, which holds the password."""
        defaults = {"fallback_application_name": "shardmill", **_KEEPALIVES}
        if "PGCONNECT_TIMEOUT" not in os.environ:
            defaults["connect_timeout"] = _CONNECT_SECONDS
        settings = {**defaults, **self.settings, "client_encoding": "UTF8"}
        escaped = {key: re.sub(r"['\\]", r"\\\g<0>", value) for key, value in settings.items()}
        return " ".join(f"{key}='{value}'" for key, value in escaped.items())


def parse_address(database: str) -> Address:
    """Parse a URL or `key=value` settings, after filling in each `${VARIABLE}` from the environment."""
    text = filled_in(database, "sources: `database`").strip()
    scheme = _SCHEME.match(text)
    settings = _url_settings(text[scheme.end() :]) if scheme else _paired_settings(text)
    if settings is None or any("\0" in value for value in settings.values()):
        raise malformed_address()
    return Address({key: value for key, value in settings.items() if value})


def malformed_address() -> SpecError:
    """Return the error for a `database` that cannot be parsed. It does not quote the text."""
    return SpecError(
        "sources: `database` is neither a URL such as postgresql://USER:PASSWORD@HOST:5432/NAME nor "
        "settings such as host=HOST dbname=NAME, or it has an option that PostgreSQL does not know. "
        "Its text is not shown, because it may hold a password."
    )


def _url_settings(url: str) -> dict[str, str] | None:
    """Return the settings in a URL without its scheme, or None if it is malformed.

    The login ends at the first `@` that a well-formed rest follows, so a password may hold an `@`.
    """
    for start in [0, *(at.end() for at in re.finditer("@", url))]:
        if rest := _AFTER_LOGIN.fullmatch(url, start):
            break
    else:
        return None
    user, _, password = url[:start].removesuffix("@").partition(":")
    hosts = [match for each in rest["hosts"].split(",") if (match := re.fullmatch(_HOST, each))]
    settings = {
        "user": user,
        "password": password,
        "host": ",".join(host[1].strip("[]") for host in hosts),
        "port": ",".join(host[2] or "" for host in hosts),
        "dbname": rest["dbname"] or "",
        **dict(re.findall(r"(\w+)=([^&]*)", rest["options"] or "")),
    }
    return {key: unquote(value) for key, value in settings.items()}


def _paired_settings(text: str) -> dict[str, str] | None:
    """Return the settings in text such as `host=db dbname=shop`, or None if it is malformed."""
    settings, position = {}, 0
    while pair := _PAIR.match(text, position):
        settings[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "", flags=re.DOTALL)
        position = pair.end()
    return settings if settings and position == len(text) else None
