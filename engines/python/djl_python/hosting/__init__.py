"""Runs a user's handler or formatters in a worker. Nothing in this package is public."""

import inspect
import logging
from functools import partial

from djl_python.hosting.asynchronous import AsyncService
from djl_python.hosting.formatters import find_formatters
from djl_python.hosting.handler import Handler
from djl_python.hosting.modules import import_entry
from djl_python.hosting.plain import answer_batch
from djl_python.hosting.ranks import following_service, leading
from djl_python.hosting.rolling import RollingService
from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import ConfigError
from headrace.dialects.lmi_older import asks_for_rolling_batch
from headrace.worker.batches import BatchService
from headrace.worker.built_in import Service, built_in_service
from headrace.worker.formatting import unformatted
from headrace.worker.seat import Seat


def load(seat: Seat) -> Service:
    assert seat.entry
    logging.getLogger().setLevel(logging.INFO)
    settings, ranks = seat.settings, seat.ranks
    if not seat.entry.handles:
        if not (formatter := find_formatters(import_entry(seat.entry.target, seat.model_dir), settings)):
            logging.warning(
                "%s has no effect: no function is marked as an input or output formatter", seat.entry.target
            )
        return built_in_service(seat, formatter or unformatted)
    if ranks and ranks.count > 1 and seat.share.device == "cpu" and _uses_deepspeed(seat):
        from headrace.backends.deepspeed import use_plain_all_reduce

        use_plain_all_reduce()
    module = import_entry(seat.entry.target, seat.model_dir)
    if seat.entry.falls_back:
        from djl_python.hosting.fallback import with_fallback

        module = with_fallback(module)
    handler = Handler(seat, module)
    if not hasattr(handler.module, handler.name):
        raise ConfigError(f"{seat.entry.target}: it has no function `{handler.name}`")
    service = _warmed_up(handler)
    if ranks and ranks.rank:
        return following_service(handler)
    if ranks:
        ranks.wait_for_followers()
        if not isinstance(service, AsyncService):
            handler.call = leading(handler.call, ranks)
        elif ranks.count > 1:
            logging.warning("As in DJL, only rank 0 of an async handler gets requests")
    return service


def _uses_deepspeed(seat: Seat) -> bool:
    """Importing it takes seconds, so that is done only where the engine or the model's code names it."""
    files = seat.model_dir.rglob("*.py") if seat.model_dir else ()
    is_named = seat.settings["engine"] == "deepspeed" or any(b"deepspeed" in each.read_bytes() for each in files)
    return is_named and BACKENDS["deepspeed"].is_installed


def _warmed_up(handler: Handler) -> Service:
    settings = handler.seat.settings
    if inspect.iscoroutinefunction(handler.function) or inspect.isasyncgenfunction(handler.function):
        return AsyncService(handler, settings["option.max_rolling_batch_size"])
    handler.check_warm_up(handler.call(handler.warm_up_input()))
    if asks_for_rolling_batch(settings) and settings["batch_size"] == 1:
        return RollingService(handler, settings["option.max_rolling_batch_size"])
    return BatchService(partial(answer_batch, handler), settings["batch_size"])
