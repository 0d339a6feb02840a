"""Reads the flags and variables of TGI's launcher. `--max-total-tokens` is `MAX_TOTAL_TOKENS`, and so on."""

import argparse
import difflib
import ipaddress
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting
from headrace.launch import vllm

_KEYS = {
    "REVISION": "option.revision",
    "NUM_SHARD": "option.tensor_parallel_degree",
    "MAX_INPUT_LENGTH": "option.max_input_tokens",
    "MAX_INPUT_TOKENS": "option.max_input_tokens",
    "MAX_TOTAL_TOKENS": "option.max_model_len",
    "MAX_BATCH_PREFILL_TOKENS": "option.max_rolling_batch_prefill_tokens",
    "MAX_BATCH_TOTAL_TOKENS": "option.max_batch_total_tokens",
    "MAX_BATCH_SIZE": "option.max_rolling_batch_size",
    "MAX_CONCURRENT_REQUESTS": "max_concurrent_requests",
    "MAX_BEST_OF": "option.max_best_of",
    "MAX_STOP_SEQUENCES": "option.max_stop_sequences",
    "MAX_TOP_N_TOKENS": "option.max_top_n_tokens",
    "MAX_CLIENT_BATCH_SIZE": "option.max_client_batch_size",
    "CUDA_MEMORY_FRACTION": "option.gpu_memory_utilization",
    "DTYPE": "option.dtype",
    "QUANTIZE": "option.quantize",
    "KV_CACHE_DTYPE": "option.kv_cache_dtype",
    "SPECULATE": "option.speculate",
    "LORA_ADAPTERS": "option.lora_adapters",
    "TRUST_REMOTE_CODE": "option.trust_remote_code",
    "ROPE_SCALING": "option.rope_type",
    "ROPE_FACTOR": "option.rope_factor",
    "WATERMARK_GAMMA": "option.watermark_gamma",
    "WATERMARK_DELTA": "option.watermark_delta",
    "TOKENIZER_CONFIG_PATH": "option.chat_template",
    "PREFIX_CACHING": "option.enable_prefix_caching",
    "API_KEY": "api_key",
    "CORS_ALLOW_ORIGIN": "cors_allowed_origin",
    "PAYLOAD_LIMIT": "max_request_size",
    "GRACEFUL_TERMINATION_TIMEOUT": "shutdown_grace_period",
    "JSON_OUTPUT": "json_output",
    "LOG_LEVEL": "logger_level",
    "OTLP_ENDPOINT": "otlp_endpoint",
    "OTLP_SERVICE_NAME": "otlp_service_name",
}
_READ_SEPARATELY = ["MODEL_ID", "HOSTNAME", "PORT", "SHARDED", "CUDA_GRAPHS", "HUGGINGFACE_HUB_CACHE"]
_UNSUPPORTED = ["WEIGHTS_CACHE_OVERRIDE", "DISABLE_GRAMMAR_SUPPORT"]
_TGI_INTERNALS = """WAITING_SERVED_RATIO MAX_WAITING_TOKENS VALIDATION_WORKERS SHARD_UDS_PATH MASTER_ADDR
    MASTER_PORT PROMETHEUS_PORT USAGE_STATS DISABLE_CUSTOM_KERNELS ENABLE_PREFILL_LOGPROBS ENV""".split()  # noqa: SIM905
_NAMES = [*_KEYS, *_READ_SEPARATELY, *_UNSUPPORTED, *_TGI_INTERNALS]
_SWITCHES = re.compile("TRUST_REMOTE_CODE|JSON_OUTPUT|ENV|(DIS|EN)ABLE_.*")

Values = Mapping[str, Setting]
"""TGI's settings, by the name of their environment variable."""


class TgiCommand(TyperCommand):
    """Moves the TGI launcher's flags into `context.obj`, and rewrites vLLM's. As options they would swamp the help."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        own = {spelling for option in self.params for spelling in option.opts}
        for name in (name for name in _NAMES if _flag(name) not in own):
            options: Any = (
                {"action": "append_const", "const": "true"} if _SWITCHES.fullmatch(name) else {"action": "append"}
            )
            parser.add_argument(_flag(name), dest=name, **options)
        with _as_usage_error(ctx):
            given, rest = parser.parse_known_args(vllm.rewrite(args, own))
        known = [*own, *ctx.help_option_names]
        for flag in (word.partition("=")[0] for word in takewhile("--".__ne__, rest) if word.startswith("--")):
            if flag not in known:
                near = difflib.get_close_matches(flag, [*known, *map(_flag, _NAMES), *vllm.FLAGS], 1, cutoff=0.85)
                advice = f"Did you mean {near[0]}?" if near else "Set any key of docs/settings.md with -o KEY=VALUE."
                ctx.fail(f"No such option: {flag}. {advice}")
        ctx.obj = {name: Setting(name, ",".join(texts), _flag(name)) for name, texts in vars(given).items() if texts}
        rest = super().parse_args(ctx, rest)
        others = ctx.params.get("model_store"), given.MODEL_ID, *map(os.environ.get, ("MODEL_ID", "HF_MODEL_ID"))
        models = [*(ctx.params.get("models") or ()), *(ctx.params.get("named_models") or ()), *filter(None, others)]
        with _as_usage_error(ctx):
            vllm.refuse_second_key(args, models)
        return rest


@contextmanager
def _as_usage_error(ctx: Any) -> Iterator[None]:
    try:
        yield
    except argparse.ArgumentError as error:
        raise typer.BadParameter(str(error), ctx) from error


def read_variables() -> dict[str, Setting]:
    """Other programs set HOSTNAME, PORT and LOG_LEVEL too, so HOSTNAME and LOG_LEVEL apply only in a valid form."""
    texts = {name: os.environ.get(name, "").strip() for name in _NAMES}
    level = re.search(r"(?i)(?:^|,)(trace|debug|info|warn|error)(?:ing)?(?:,|$)", texts["LOG_LEVEL"])
    texts["LOG_LEVEL"] = level[1] if level else ""
    host, texts["HOSTNAME"] = texts["HOSTNAME"], ""
    with suppress(ValueError):
        texts["HOSTNAME"] = str(ipaddress.ip_address(host))
    return {name: Setting(name, text, name) for name, text in texts.items() if text}


def belongs_to_djl(store: Path | None) -> bool:
    """True for a DJL model store, where variables such as API_KEY and MODEL_ID belong to the handler."""
    patterns = ("serving.properties", "model.py", "*/serving.properties", "*/model.py")
    return store is not None and any(any(store.glob(pattern)) for pattern in patterns)


def settings_of(values: Values) -> list[Setting]:
    if {"MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH"} <= values.keys():
        raise ConfigError(f"Set {values['MAX_INPUT_TOKENS'].source} or {values['MAX_INPUT_LENGTH'].source}, not both.")
    implied = []
    if (sharded := values.get("SHARDED")) and sharded.value.lower() == "false":
        implied.append(Setting("option.tensor_parallel_degree", "1", sharded.source))
    if (graphs := values.get("CUDA_GRAPHS")) and graphs.value == "0":
        implied.append(Setting("option.enforce_eager", "true", graphs.source))
    if origins := values.get("CORS_ALLOW_ORIGIN"):
        implied.append(Setting("cors_allowed_headers", "authorization, content-type", origins.source))
    return implied + [replace(setting, key=_KEYS[name]) for name, setting in values.items() if name in _KEYS]


def warnings(values: Values) -> Iterable[str]:
    return (f"{values[name].source} has no effect in Headrace." for name in _UNSUPPORTED if name in values)


def pass_on_to_hub(values: Values) -> None:
    """Call this before `huggingface_hub` is imported, here or in a worker."""
    if cache := values.get("HUGGINGFACE_HUB_CACHE"):
        os.environ["HF_HUB_CACHE"] = str(Path(cache.value).absolute())
    if token := os.environ.get("HF_API_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        os.environ.setdefault("HF_TOKEN", token)


def _flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")
