"""Registers, updates or unregisters a LoRA adapter of a built-in model."""

import logging
from pathlib import Path

from headrace.checkpoints.lora import load_adapter
from headrace.contracts.errors import ConfigError
from headrace.contracts.extras import describe
from headrace.contracts.settings import Settings
from headrace.sources.secure_mode import check_adapter
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import AdapterChanged, ChangeAdapter
from headrace.worker.services.formatting import Formatter

log = logging.getLogger(__name__)

TAKES_NO_ADAPTERS = AdapterChanged(424, "Only a model that generates text takes adapters.")


def change_adapter(
    change: ChangeAdapter, generator: Generator, formatters: dict[str, Formatter], base: Formatter, settings: Settings
) -> AdapterChanged:
    """A running request keeps the weights that it began with. `formatters` are the adapters' own, by name."""
    try:
        formatter = None
        if change.action == "UNREGISTER":
            generator.adapters.pop(change.name, None)
        else:
            folder = Path(change.src).expanduser()
            check_adapter(folder)
            adapter = load_adapter(folder, generator.runner)  # First, so that no other folder's code is run.
            formatter = _own_formatter(folder / "model.py", base, settings)
            formatters.update({change.name: formatter} if formatter else {})  # No request gets the weights without it.
            generator.adapters[change.name] = adapter
        if not formatter:
            formatters.pop(change.name, None)
    except Exception as error:
        if not isinstance(error, ConfigError):
            log.error("An adapter failed to load", exc_info=error)
        message = str(error) if isinstance(error, ConfigError) else describe(error)
        return AdapterChanged(424, message.encode(errors="replace").decode())
    return AdapterChanged(200, "")


def _own_formatter(file: Path, base: Formatter, settings: Settings) -> Formatter | None:
    if not file.exists():
        return None
    from djl_python.hosting.formatters import load_adapters_formatters  # An upward import, as pyproject.toml declares.

    return load_adapters_formatters(file, base, settings)
