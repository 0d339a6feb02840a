"""Runs a user's handler or formatters in a worker. Nothing in this package is public."""

import inspect
import logging
from functools import partial

from djl_python.hosting.adapters import change_adapter
from djl_python.hosting.asynchronous import AsyncService
from djl_python.hosting.formatters import find_formatters
from djl_python.hosting.handler import Handler
from djl_python.hosting.modules import code_in, import_entry
from djl_python.hosting.older_libraries import advice_for, restore_removed_methods
from djl_python.hosting.plain import answer_batch
from djl_python.hosting.ranks import following_service, leading
from djl_python.hosting.rolling import RollingService
from headrace.backends.catalog import BACKENDS
from headrace.contracts.errors import ConfigError
from headrace.dialects.djl.older_forms import asks_for_rolling_batch
from headrace.worker.context import WorkerContext
from headrace.worker.services.batches import BatchService
from headrace.worker.services.built_in import Service, built_in_service
from headrace.worker.services.formatting import unformatted


def load(context: WorkerContext) -> Service:
    try:
        restore_removed_methods(context.model_dir)
        return _load(context)
    except Exception as error:
        if isinstance(error, ConfigError) or not (advice := advice_for(error)):
            raise
        logging.exception("The handler failed to load")
        raise ConfigError(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}. {advice}") from error


def _load(context: WorkerContext) -> Service:
    assert context.entry
    logging.getLogger().setLevel(logging.INFO)
    settings, ranks = context.settings, context.ranks
    if not context.entry.handles:
        if not (formatter := find_formatters(import_entry(context.entry.target, context.model_dir), settings)):
            logging.warning(
                "%s has no effect: no function is marked as an input or output formatter", context.entry.target
            )
        return built_in_service(context, formatter or unformatted)
    if ranks and ranks.count > 1 and context.share.device == "cpu" and _uses_deepspeed(context):
        from headrace.backends.deepspeed import use_plain_all_reduce

        use_plain_all_reduce()
    module = import_entry(context.entry.target, context.model_dir)
    if context.entry.falls_back:
        from djl_python.hosting.fallback import with_fallback

        module = with_fallback(module)
    handler = Handler(context, module)
    if not hasattr(handler.module, handler.name):
        raise ConfigError(f"{context.entry.target}: it has no function `{handler.name}`")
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


def _uses_deepspeed(context: WorkerContext) -> bool:
    """Importing DeepSpeed takes seconds, so look for its name in the settings and the model's code first."""
    is_named = context.settings["engine"] == "deepspeed" or b"deepspeed" in code_in(context.model_dir)
    return is_named and BACKENDS["deepspeed"].is_installed


def _warmed_up(handler: Handler) -> Service:
    settings = handler.context.settings
    if inspect.iscoroutinefunction(handler.function) or inspect.isasyncgenfunction(handler.function):
        return AsyncService(handler, settings["option.max_rolling_batch_size"])
    handler.check_warm_up(handler.call(handler.warm_up_input()))
    if asks_for_rolling_batch(settings) and settings["batch_size"] == 1:
        return RollingService(handler, settings["option.max_rolling_batch_size"])
    return BatchService(partial(answer_batch, handler), partial(change_adapter, handler), settings["batch_size"])
