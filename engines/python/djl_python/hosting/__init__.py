"""Runs a user's handler or formatters in a worker. Nothing in this package is public."""

import inspect
import logging

from djl_python.hosting.asynchronous import AsyncService
from djl_python.hosting.handler import Handler
from djl_python.hosting.modules import import_entry
from djl_python.hosting.plain import answer_batch
from djl_python.hosting.rolling import RollingService
from headrace.contracts.errors import ConfigError
from headrace.dialects.lmi_older import asks_for_rolling_batch
from headrace.worker.batches import BatchService
from headrace.worker.built_in import Service, built_in_service
from headrace.worker.formatting import unformatted
from headrace.worker.seat import Seat


def load(seat: Seat) -> Service:
    assert seat.entry
    logging.getLogger().setLevel(logging.INFO)
    settings, handler = seat.settings, Handler(seat)
    module = import_entry(seat.entry.target, seat.model_dir)
    if not (seat.entry.may_handle and hasattr(module, settings["option.handler"])):
        return _formatted_service(seat, module)
    handler.module = module
    if inspect.iscoroutinefunction(handler.function) or inspect.isasyncgenfunction(handler.function):
        return AsyncService(handler, settings["option.max_rolling_batch_size"])
    handler.check_warm_up(handler.call(handler.warm_up_input()))
    if asks_for_rolling_batch(settings) and settings["batch_size"] == 1:
        return RollingService(handler, settings["option.max_rolling_batch_size"])
    return BatchService(lambda submits, cancelled: answer_batch(handler, submits, cancelled), settings["batch_size"])


def _formatted_service(seat: Seat, module: object) -> Service:
    from djl_python.hosting.formatters import find_formatters

    assert seat.entry
    formatter = find_formatters(module, seat.settings)
    if not formatter and seat.entry.may_handle:
        name = seat.settings["option.handler"]
        raise ConfigError(f"{seat.entry.target}: it has no function `{name}`, and no input or output formatter")
    return built_in_service(seat.model_dir, seat.name, seat.settings, seat.share, formatter or unformatted)
