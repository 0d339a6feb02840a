"""Registers, updates or unregisters a LoRA adapter of a built-in model."""

import logging
from pathlib import Path

from headrace.checkpoints.lora import load_adapter
from headrace.contracts.errors import ConfigError
from headrace.sources.secure_mode import check_adapter
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import AdapterChanged, ChangeAdapter

log = logging.getLogger(__name__)

TAKES_NO_ADAPTERS = AdapterChanged(424, "Only a model that generates text takes adapters.")


def change_adapter(change: ChangeAdapter, generator: Generator) -> AdapterChanged:
    """A running request keeps the weights that it began with."""
    try:
        if change.action == "UNREGISTER":
            generator.adapters.pop(change.name, None)
        else:
            folder = Path(change.src).expanduser()
            check_adapter(folder)
            generator.adapters[change.name] = load_adapter(folder, generator.runner)
    except Exception as error:
        if not isinstance(error, ConfigError):
            log.error("An adapter failed to load", exc_info=error)
        return AdapterChanged(424, str(error).encode(errors="replace").decode())
    return AdapterChanged(200, "")
