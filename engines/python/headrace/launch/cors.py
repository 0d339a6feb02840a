"""Reads which web pages may call the server, and what their browsers are told."""

import re

from headrace.contracts.settings import Settings
from headrace.launch.output import warn

_USUAL_HEADERS = "*, authorization"  # A browser does not count Authorization among `*`.
_NOT_IN_ORIGIN = re.compile(r"^(http://[^/]*):80/?$|^(https://[^/]*):443/?$|/$")


def read_cors_origins(server: Settings) -> list[str]:
    """As browsers write them: in lower case, with no final slash and no default port."""
    entries = re.findall(r"[^, ]+", _value(server, "origin").lower())
    origins = [_NOT_IN_ORIGIN.sub(r"\1\2", entry) for entry in entries]
    for origin in (origin for origin in origins if not re.fullmatch(r"\*|null|[\w+.-]+://[^/*]+", origin)):
        warn(
            str(
                server.error(
                    "cors_allowed_origin", f"no page has the origin {origin}; write it like http://localhost:3000"
                )
            )
        )
    return origins


def read_cors_headers(server: Settings) -> dict[str, str]:
    """By the last word of `Access-Control-Allow-...`."""
    usual = {"headers": _USUAL_HEADERS} if _value(server, "origin") else {}
    return usual | {name: value for name in ("methods", "headers") if (value := _value(server, name))}


def _value(server: Settings, name: str) -> str:
    value: str = server[f"cors_allowed_{name}"] or ""
    if not re.fullmatch(r"[ -~]*", value):
        raise server.error(f"cors_allowed_{name}", "expected one line of ASCII")
    return value
