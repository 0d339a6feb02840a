"""Reads the settings of the metrics and the traces."""

import re
from dataclasses import dataclass

from headrace.contracts.settings import Settings

_ENDPOINT = re.compile(r"(?i)(https?://)?([a-z0-9.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?(/[\w./~%-]*)?", re.ASCII)
_HTTP_PORT = "4318"


@dataclass(frozen=True, slots=True)
class Tracing:
    endpoint: str
    is_grpc: bool
    service_name: str


@dataclass(frozen=True, slots=True)
class Reports:
    """Telemetry.java's Config has the same fields."""

    has_tgi_metrics: bool
    has_djl_metrics: bool
    tracing: Tracing | None


def plan_reports(server: Settings, is_tgi_launch: bool) -> Reports:
    has_tgi_metrics = is_tgi_launch if server["tgi_metrics"] is None else server["tgi_metrics"]
    return Reports(has_tgi_metrics, server["djl_metrics"], _tracing(server) if server["otlp_endpoint"] else None)


def _tracing(server: Settings) -> Tracing:
    """TGI speaks gRPC, whose endpoints have no path."""
    parts = _ENDPOINT.fullmatch(server["otlp_endpoint"])
    if not parts or not 0 < int(parts[3] or 1) <= 65535:
        raise server.error("otlp_endpoint", "expected http://HOST:4317 for gRPC, or http://HOST:4318/v1/traces")
    scheme, host, port, path = parts.groups("")
    path = path.rstrip("/") or ("/v1/traces" if port == _HTTP_PORT else "")
    endpoint = f"{scheme.lower() or 'http://'}{host}{port and ':'}{port}{path}"
    return Tracing(endpoint, not path, server["otlp_service_name"])
