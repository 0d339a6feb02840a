"""Merges the flags, the environment and config.properties into what the frontend starts from."""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from headrace.cli import variables
from headrace.cli.addresses import Address, Tls, read_address, read_tls
from headrace.cli.model_list import ModelSource, read_model
from headrace.contracts.errors import ConfigError
from headrace.contracts.properties import read_properties
from headrace.contracts.settings import DECLARATIONS, Declarations, Setting, Settings
from headrace.loading.memory import is_multi_model_endpoint
from headrace.loading.sources import is_url

SERVER_DECLARATIONS: Declarations = json.loads(files(__package__).joinpath("settings.json").read_bytes())

_STATUS_KEYS = {
    "BAD_REQUEST": "bad_request_http_code",
    "OVERLOADED": "throttle_error_http_code",
    "UNAVAILABLE": "wlm_error_http_code",
    "INTERNAL": "server_error_http_code",
}


@dataclass(frozen=True, slots=True)
class Launch:
    """Launch.java has the same fields."""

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
    max_body_bytes: int
    request_id_header: str
    cors_headers: dict[str, str]
    statuses: dict[str, int]
    fails_fast: bool
    ignores_failed_models: bool


def plan_launch(
    arguments: list[str], flags: list[Setting], config_file: Path | None, host: str | None, port: int | None
) -> Launch:
    home = Path(os.environ.get("MODEL_SERVER_HOME", "")).absolute()
    server, defaults, overrides = _rank_settings(_read_config(config_file, home), flags)
    inference, management = _addresses(server, host, port)
    secure = [each.host for each in (inference, management) if each and each.scheme == "https"]
    arguments, store = _choose_models(arguments, server, home)
    model_id = os.environ.get("OPTION_MODEL_ID", "").strip()
    return Launch(
        python=sys.executable,
        models=[read_model(each, defaults, overrides) for each in arguments] + _hub_model(store, defaults, overrides),
        fallback=ModelSource(model_id, "model", None, defaults, overrides) if model_id else None,
        store=str(store) if store else None,
        defaults=defaults,
        overrides=overrides,
        inference=inference,
        management=management or inference,
        shares_address=management is None,
        tls=read_tls(server, home, secure) if secure else None,
        allows_remote_management=server["allow_remote_management"],
        max_body_bytes=server["max_request_size"],
        request_id_header=server["request_id_header_key"],
        cors_headers={
            name: _header(server, name) for name in ("origin", "methods", "headers") if _header(server, name)
        },
        statuses={name: _status(server, key) for name, key in _STATUS_KEYS.items()},
        fails_fast=server["fail_fast"],
        ignores_failed_models=server["health_check_override"],
    )


def _read_config(named: Path | None, home: Path) -> list[Setting]:
    usual = [home / "conf/config.properties", home / "config.properties"] if "MODEL_SERVER_HOME" in os.environ else []
    file = named or next((each for each in usual if each.is_file()), None)
    return read_properties(file) if file else []


def _rank_settings(config: list[Setting], flags: list[Setting]) -> tuple[Settings, list[Setting], list[Setting]]:
    """The server's, then those of every model that rank below its file, and above."""
    is_servers, is_models = Settings(declarations=SERVER_DECLARATIONS).knows, Settings().knows
    low, high = [*config, *variables.serving_variables()], [*variables.sagemaker_variables(), *flags]
    general = [each for each in low if is_models(each.key.strip()) or each.key.startswith("option.")]
    server = Settings([each for each in [*low, *high] if is_servers(each.key.strip())], SERVER_DECLARATIONS)
    server.check()
    for each in (each for each in low if each not in general):
        for warning in Settings([each], SERVER_DECLARATIONS + DECLARATIONS).warnings():
            if each in config or "Did you mean" in warning:  # Kubernetes sets SERVING_PORT and the like.
                print(f"Warning: {warning}", file=sys.stderr)
    defaults = [*variables.fallback_variables(), *general, *variables.option_variables()]
    return server, defaults, [each for each in high if not is_servers(each.key)]


def _addresses(server: Settings, host: str | None, port: int | None) -> tuple[Address, Address | None]:
    """The second is None unless management has an address of its own."""
    stated = read_address(server, "inference_address")
    if port is None and (text := os.environ.get("SAGEMAKER_BIND_TO_PORT", "").strip()):
        if not text.isdecimal() or int(text) > 65535:
            raise ConfigError(f"SAGEMAKER_BIND_TO_PORT={text}: expected a port")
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
    if not model_id or (store and Path(model_id).is_relative_to(store)):  # That one is served already.
        return []
    is_hub_id = not is_url(model_id) and not Path(model_id).exists()
    name = re.sub(r"\W", "_", model_id) if is_hub_id else None
    return [ModelSource(model_id, name, None, [*variables.hub_variables(), *defaults], overrides)]


def _header(server: Settings, name: str) -> str:
    value: str = server[f"cors_allowed_{name}"] or ""
    if not re.fullmatch(r"[ -~]*", value):
        raise server.error(f"cors_allowed_{name}", "expected one line of ASCII")
    return value


def _status(server: Settings, key: str) -> int:
    if not 400 <= server[key] <= 599:
        raise server.error(key, "expected a status from 400 to 599")
    return int(server[key])
