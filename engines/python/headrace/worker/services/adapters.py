"""Answers the frontend's calls that change a model's adapters. The headers are their parameters."""

import logging
from pathlib import Path

from headrace.checkpoints.lora import load_adapter
from headrace.contracts.errors import ConfigError
from headrace.sources.secure_mode import check_adapter
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import FromWorker, Submit
from headrace.worker.protocol.reply import Reply

log = logging.getLogger(__name__)


def change_adapters(submit: Submit, generator: Generator | None) -> list[FromWorker]:
    """A request that is running keeps the weights that it began with."""
    reply, name = Reply(submit.request_id), submit.headers["name"]
    try:
        if not generator:
            raise ConfigError("Only a model that generates text takes adapters.")
        if submit.route == "unregister_adapter":
            generator.admission.adapters.pop(name, None)
        else:
            folder = Path(submit.headers["src"]).expanduser()
            check_adapter(folder)
            generator.admission.adapters[name] = load_adapter(folder, generator.runner)
    except Exception as error:
        if not isinstance(error, ConfigError):
            log.error("An adapter failed to load", exc_info=error)
        return reply.whole(424, {}, str(error).encode(errors="replace")) + reply.end()
    return reply.whole(200, {}, b"") + reply.end()
