"""Merges the flags, the environment and config.properties into the frontend's launch plan."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.contracts.properties import read_properties
from headrace.contracts.settings import Setting, Settings
from headrace.launch import tgi, variables
from headrace.launch.addresses import Address, Tls, read_address, read_tls
from headrace.launch.cors import read_cors_headers, read_cors_origins
from headrace.launch.keys import read_api_keys
from headrace.launch.model_list import ModelSource, read_model
from headrace.launch.output import warn
from headrace.launch.precedence import Ranked, rank_settings, server_settings
from headrace.launch.telemetry import Reports, plan_reports
from headrace.planning.memory import is_multi_model_endpoint
from headrace.sources.locations import is_url
from headrace.sources.secure_mode import read_controls

GATEWAY_VARIABLE = "HEADRACE_GATEWAY_SECRET"

_STATUS_KEYS = {
    "BAD_REQUEST": "bad_request_http_code",
    "OVERLOADED": "throttle_error_http_code",
    "UNAVAILABLE": "wlm_error_http_code",
    "INTERNAL": "server_error_http_code",
}


@dataclass(frozen=True, slots=True)
class Launch:
    """ServerConfig.java has the same fields."""

    python: str
    models: list[ModelSource]
    fallback: ModelSource | None  # Served if there is no other model at the start.
    store: str | None
    defaults: list[Setting]
    overrides: list[Setting]
    inference: Address
    management: Address
    shares_address: bool
    tls: Tls | None
    allows_remote_management: bool
    adapter_folder: str | None
    max_body_bytes: int
    request_id_header: str
    api_keys: dict[str, str]  # By name.
    management_key: str | None
    allowed_sources: list[str] | None
    max_connections: int
    client_seconds: int
    grace_seconds: int
    cors_origins: list[str]
    cors_headers: dict[str, str]
    statuses: dict[str, int]
    fails_fast: bool
    ignores_failed_models: bool
    reports: Reports
    gateway_secret: str | None  # Only for `headrace.Server`.


def plan_launch(
    arguments: list[str],
    flags: list[Setting],
    tgi_flags: tgi.Values,
    config_file: Path | None,
    host: str | None,
    port: int | None,
) -> Launch:
    read_controls()  # Refuses unknown secure mode controls, even if there is no model yet.
    home = _home()
    ranked, tgi_variables, tgi_model = _rank(arguments, read_config(config_file), flags, tgi_flags)
    server, defaults, overrides = ranked.server, ranked.defaults, ranked.overrides
    if tgi_model:
        arguments = [tgi_model.value, *arguments]
        defaults = [Setting("option.tgi_compat", "full", tgi_model.source), *defaults]
    inference, management = _addresses(server, host, port, {**tgi_variables, **tgi_flags})
    secure = [address.host for address in (inference, management) if address and address.scheme == "https"]
    arguments, store = _choose_models(arguments, server, home)
    model_id = os.environ.get("OPTION_MODEL_ID", "").strip()
    return Launch(
        python=sys.executable,
        models=[read_model(argument, defaults, overrides) for argument in arguments]
        + _hub_model(store, defaults, overrides),
        fallback=ModelSource(model_id, "model", None, defaults, overrides) if model_id else None,
        store=str(store) if store else None,
        defaults=defaults,
        overrides=overrides,
        inference=inference,
        management=management or inference,
        shares_address=management is None,
        tls=read_tls(server, home, secure) if secure else None,
        allows_remote_management=server["allow_remote_management"],
        adapter_folder=server["open_adapter_folder"] and str(home / server["open_adapter_folder"]),
        max_body_bytes=server["max_request_size"],
        request_id_header=server["request_id_header_key"],
        api_keys=read_api_keys(server),
        management_key=server["management_key"],
        allowed_sources=_allowed_sources(server, home),
        max_connections=server["max_connections"],
        client_seconds=server["client_timeout"],
        grace_seconds=server["shutdown_grace_period"],
        cors_origins=read_cors_origins(server),
        cors_headers=read_cors_headers(server),
        statuses={name: _status(server, key) for name, key in _STATUS_KEYS.items()},
        fails_fast=server["fail_fast"],
        ignores_failed_models=server["health_check_override"],
        reports=plan_reports(server, is_tgi_launch=tgi_model is not None),
        gateway_secret=os.environ.pop(GATEWAY_VARIABLE, None),
    )


def _rank(
    arguments: list[str], config: list[Setting], flags: list[Setting], tgi_flags: tgi.Values
) -> tuple[Ranked, tgi.Values, Setting | None]:
    """Also returns the TGI variables that apply, and the model that MODEL_ID or --model-id names."""
    tgi_variables = tgi.read_variables()
    is_djl_store = "MODEL_ID" not in tgi_flags and tgi.belongs_to_djl(
        _choose_models(arguments, server_settings(config, flags, []), _home())[1]
    )
    passed_over, tgi_variables = (tgi_variables, {}) if is_djl_store else ({}, tgi_variables)
    tgi_model = tgi_flags.get("MODEL_ID") or (None if arguments else tgi_variables.get("MODEL_ID"))
    if not tgi_model:
        tgi_variables.pop("MAX_CONCURRENT_REQUESTS", None)  # DJL's meaning, the queue's size, remains.
    ranked = rank_settings(config, flags, tgi_variables, tgi_flags)
    if "API_KEY" in passed_over and not read_api_keys(ranked.server):
        warn("API_KEY is left to the models in the store. To protect the server, set SERVING_API_KEY.")
    for key in ("api_key", "management_key"):
        if re.search(r"""^["']|\s#""", ranked.server[key] or ""):
            warn(f"{key} is taken as it is written, with its quotes or its comment.")
    return ranked, tgi_variables, tgi_model


def _home() -> Path:
    return Path(os.environ.get("MODEL_SERVER_HOME", "")).absolute()


def read_config(named: Path | None) -> list[Setting]:
    home = _home()
    usual = [home / "conf/config.properties", home / "config.properties"] if "MODEL_SERVER_HOME" in os.environ else []
    file = named or next((path for path in usual if path.is_file()), None)
    return read_properties(file) if file else []


def _addresses(
    server: Settings, host: str | None, port: int | None, tgi_values: tgi.Values
) -> tuple[Address, Address | None]:
    """The inference address, and the management address if that is a separate one."""
    stated = read_address(server, "inference_address")
    if stated.scheme == "unix" and server.entries["inference_address"].source == "command line":
        tgi_values = {}  # A PORT that is meant for some other program must not open the server to TCP.
    host = host or (tgi_values["HOSTNAME"].value if "HOSTNAME" in tgi_values else None)
    for name in ("SAGEMAKER_BIND_TO_PORT", *({"PORT"} & tgi_values.keys())):
        if port is None and (text := os.environ.get(name, "").strip()):
            if not text.isdecimal() or int(text) > 65535:
                raise ConfigError(f"{name}={text}: expected a port")
            port = int(text)
    inference = stated
    if host or port is not None:
        base = Address("http", "127.0.0.1", 8080) if stated.scheme == "unix" else stated
        inference = replace(base, host=host or base.host, port=base.port if port is None else port)
    management = read_address(server, "management_address") if server["management_address"] else stated
    return inference, None if management == stated else management


def _choose_models(arguments: list[str], server: Settings, home: Path) -> tuple[list[str], Path | None]:
    """Models that are named take the place of the store, unless the command line gives both."""
    listed = "NONE" if is_multi_model_endpoint() else server["load_models"]
    store = home / Path(server["model_store"]).expanduser() if server["model_store"] else None
    if store and server.entries["model_store"].source == "command line" and listed.upper() == "ALL":
        return arguments, store
    if arguments or listed.upper() == "NONE":
        return arguments, None
    return ([], store) if listed.upper() == "ALL" else (re.split(r"[,\s]+", listed.strip(", ")), None)


def _hub_model(store: Path | None, defaults: list[Setting], overrides: list[Setting]) -> list[ModelSource]:
    model_id = os.environ.get("HF_MODEL_ID", "").strip()
    if not model_id or (store and Path(model_id).is_relative_to(store)):  # The store serves it already.
        return []
    is_hub_id = not is_url(model_id) and not Path(model_id).exists()
    name = re.sub(r"\W", "_", model_id) if is_hub_id else None
    return [ModelSource(model_id, name, None, [*variables.hub_variables(), *defaults], overrides)]


def _allowed_sources(server: Settings, home: Path) -> list[str] | None:
    """Folders become absolute. The other entries are prefixes of URLs or Hub ids."""
    if (text := server["allowed_model_sources"]) is None:
        return None
    places = filter(None, (place.strip(" \t\"'[]") for place in text.split(",")))
    starts = ("/", ".", "~")
    return [str(home / Path(place).expanduser()) if place.startswith(starts) else place.rstrip("/") for place in places]


def _status(server: Settings, key: str) -> int:
    if not 400 <= server[key] <= 599:
        raise server.error(key, "expected a status from 400 to 599")
    return int(server[key])
