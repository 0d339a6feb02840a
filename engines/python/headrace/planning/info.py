"""Builds a model's fields for TGI's /info. The frontend adds what only a loaded model knows."""

import re
from contextlib import suppress
from importlib.metadata import version

from headrace.checkpoints.files import read_config
from headrace.checkpoints.gguf.header import read_header
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Device
from headrace.contracts.settings import Settings
from headrace.dialects.parameters import MAX_SAMPLES, MAX_STOPS, MAX_TOP_LOGPROBS
from headrace.planning.planner import ResolvedModel
from headrace.sources.entry_point import Entry, may_chat
from headrace.sources.locations import without_secrets
from headrace.text.request import MAX_CHOICES


def describe_model(named_id: str | None, settings: Settings, device: Device) -> dict[str, str | int | None]:
    """`named_id` is the user's own `option.model_id`. In `settings` that key now holds the weights' path."""
    commit = re.search(r"/snapshots/([0-9a-f]{40})(/|$)", settings["option.model_id"] or "")

    def limit(name: str, ours: int) -> int:
        given = settings[f"option.{name}"]
        return ours if given is None else min(ours, given)

    return {
        "model_id": named_id and without_secrets(named_id),
        "model_sha": commit and commit[1],
        "model_pipeline_tag": settings["option.task"],
        "model_device_type": "cuda" if device.ids else "cpu",
        "max_concurrent_requests": settings["max_concurrent_requests"] or settings["job_queue_size"],
        "max_best_of": limit("max_best_of", MAX_SAMPLES),
        "max_stop_sequences": limit("max_stop_sequences", MAX_STOPS),
        "max_top_n_tokens": limit("max_top_n_tokens", MAX_TOP_LOGPROBS),
        "max_client_batch_size": limit("max_client_batch_size", MAX_CHOICES),
        "max_input_tokens": settings["option.max_input_tokens"],
        "validation_workers": 1,
        "router": "headrace",
        "version": version("headrace"),
        "sha": None,
        "docker_label": None,
    }


def chats(model: ResolvedModel | None, entry: Entry | None) -> bool:
    """Whether the console offers it for a chat. Of a handler that is a guess."""
    if model is None:
        return entry is not None and may_chat(entry)
    if not model.generates or model.settings["option.chat_template"]:
        return model.generates
    if model.weights.is_file():
        with suppress(ConfigError):  # The backend reports a fault.
            return "tokenizer.chat_template" in read_header(model.weights).metadata
    is_stored = "chat_template" in read_config(model.weights, "tokenizer_config.json")
    return is_stored or any(model.weights.glob("chat_template.*"))
