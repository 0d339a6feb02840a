"""Reads DJL's way of naming a model on the command line: `name:version:engine:devices=url`."""

import os
import re
from dataclasses import dataclass, field

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting

_NAMED = re.compile(r"\[?([^=?/\[\]]*)\]?=(.+)")


@dataclass(frozen=True, slots=True)
class ModelSource:
    url: str
    name: str | None = None
    version: str | None = None
    defaults: list[Setting] = field(default_factory=list)  # serving.properties ranks between this and `overrides`.
    overrides: list[Setting] = field(default_factory=list)


def read_model(text: str, defaults: list[Setting], overrides: list[Setting]) -> ModelSource:
    named = None if os.path.exists(text) else _NAMED.fullmatch(text)  # noqa: PTH110  Unlike Path's, it never raises.
    if not named:
        return ModelSource(text, defaults=defaults, overrides=overrides)
    name, version, engine, devices = [*named[1].split(":"), "", "", ""][:4]
    if named[1].count(":") > 3:
        raise ConfigError(f"{named[1]}: expected name:version:engine:devices before the =")
    fields = [Setting(key, value, "-m") for key, value in (("engine", engine), ("load_on_devices", devices)) if value]
    return ModelSource(named[2], name or None, version or None, defaults, overrides + fields)
