"""Rewrites the flags of `vllm serve` as Headrace's own."""

import argparse
import json
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

_KEYS = {
    "--max-model-len": "option.max_model_len",
    "--max-num-seqs": "option.max_rolling_batch_size",
    "--max-num-batched-tokens": "option.max_rolling_batch_prefill_tokens",
    "--tensor-parallel-size": "option.tensor_parallel_degree",
    "--pipeline-parallel-size": "option.pipeline_parallel_degree",
    "--gpu-memory-utilization": "option.gpu_memory_utilization",
    "--quantization": "option.quantize",
    "--limit-mm-per-prompt": "option.limit_mm_per_prompt",
    "--mm-processor-kwargs": "option.mm_processor_kwargs",
    "--generation-config": "option.generation_config",
    "--override-generation-config": "option.override_generation_config",
    "--num-speculative-tokens": "option.speculate",
    "--task": "option.task",
    "--uvicorn-log-level": "logger_level",
    "--ssl-keyfile": "private_key_file",
    "--ssl-certfile": "certificate_file",
}
_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-q": "--quantization"}
_SWITCHES = {
    "--enforce-eager": "option.enforce_eager",
    "--enable-prefix-caching": "option.enable_prefix_caching",
    "--enable-lora": "option.enable_lora",
}
_LISTS = ("--served-model-name", "--lora-modules", "--allowed-media-domains")
_PATHS = {"--chat-template": "option.chat_template", "--speculative-model": "option.speculative_draft_model"}
_READ_SEPARATELY = ("--model", "--device", "--download-dir", "--uds", "--allowed-origins", "--speculative-config")
# These ask for what Headrace always does, or tune what it does not have. None changes an answer.
_IDLE_SWITCHES = """--enable-auto-tool-choice --enable-chunked-prefill --enable-reasoning --enable-log-requests
    --disable-log-requests --disable-log-stats --disable-custom-all-reduce --async-scheduling""".split()  # noqa: SIM905
_IDLE_OPTIONS = """--tool-call-parser --reasoning-parser --guided-decoding-backend --distributed-executor-backend
    --max-loras --max-cpu-loras --max-lora-rank --block-size --swap-space --max-seq-len-to-capture""".split()  # noqa: SIM905
FLAGS = (*_KEYS, *_PATHS, *_SWITCHES, *_LISTS, *_READ_SEPARATELY, *_IDLE_SWITCHES, *_IDLE_OPTIONS)
_NOT_WITH_UDS = ("--host", "--port", "-p", "--ssl-keyfile", "--ssl-certfile")
_HTTPS = "https://127.0.0.1:8080"


def rewrite(arguments: list[str], own_flags: Container[str]) -> list[str]:
    """Raises argparse.ArgumentError."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    kinds: list[tuple[Iterable[str], dict[str, Any]]] = [
        ((*_KEYS, *_PATHS, *_READ_SEPARATELY, *_IDLE_OPTIONS), {}),
        ((*_SWITCHES, *_IDLE_SWITCHES), {"action": argparse.BooleanOptionalAction}),
        (_LISTS, {"nargs": "+"}),
    ]
    for flags, kind in kinds:
        for flag in (flag for flag in flags if flag not in own_flags):
            parser.add_argument(*{flag, "--" + flag[2:].replace("-", "_")}, dest=flag, **kind)
    # argparse would take Headrace's `-p` for an abbreviation of `-pp`, so these have their long names from here on.
    words = [part for word in arguments for part in (word.split("=", 1) if word[:4] in ("-tp=", "-pp=") else [word])]
    parsed, rest = parser.parse_known_args([_SHORT_FLAGS.get(word, word) for word in words])
    given = {flag: value for flag, value in vars(parsed).items() if value is not None}
    flags = {word.partition("=")[0] for word in rest} | given.keys()
    if "--uds" in given and (others := [flag for flag in _NOT_WITH_UDS if flag in flags]):
        raise argparse.ArgumentError(None, f"--uds cannot be combined with {others[0]}.")
    try:
        options = [word for key, value in _settings(given) for word in ("-o", f"{key}={value}")]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise argparse.ArgumentError(
            None, f"a flag that takes JSON has a value that cannot be used: {error}"
        ) from error
    if "--download-dir" in given:
        options += ["--huggingface-hub-cache", given["--download-dir"]]  # TGI's flag, which is read next.
    return [*options, *([given["--model"]] if "--model" in given else []), *rest]


def refuse_second_key(arguments: list[str], models: list[str]) -> None:
    """vLLM's --api-key takes several. Here a second one would be among the `models`, and so be logged."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--api-key=") else [word])]
    following = words[words.index("--api-key") + 2 :][:1] if "--api-key" in words else []
    suspects = [word for word in following if word in models and "://" not in word and not os.path.exists(word)]  # noqa: PTH110
    if words.count("--api-key") > 1 or (suspects and len(models) > 1):
        advice = "For several, set SERVING_API_KEYS. If a model follows the key, move it before the flag."
        raise argparse.ArgumentError(None, f"--api-key takes one key. {advice}")


def flag_with_several_values(arguments: list[str]) -> str | None:
    """A flag that takes a list also takes a model that follows it."""
    for flag, *words in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if flag.replace("_", "-") in _LISTS and all(word[:1] != "-" for word in words):
            return flag
    return None


def _settings(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((key, given[flag]) for flag, key in (_KEYS | _SWITCHES).items() if flag in given)
    if names := given.get("--served-model-name"):
        yield "option.served_model_name", names[0]
        yield "option.model_aliases", json.dumps(names[1:], ensure_ascii=False)
    if modules := given.get("--lora-modules"):
        pairs = ("{name}={path}".format_map(json.loads(module)) if module[:1] == "{" else module for module in modules)
        named = (pair.partition("=") for pair in pairs)
        yield "option.lora_adapters", ",".join(name + equals + _absolute(path) for name, equals, path in named)
    yield from ((key, _absolute(given[flag])) for flag, key in _PATHS.items() if flag in given)
    if device := given.get("--device"):
        yield "load_on_devices", "*" if device in ("auto", "cuda") else device
    if domains := given.get("--allowed-media-domains"):
        yield "option.allowed_media_domains", ",".join(domains)
    if origins := given.get("--allowed-origins"):
        yield "cors_allowed_origin", ",".join(json.loads(origins))
    if speculation := json.loads(given.get("--speculative-config", "{}")):
        if speculation.get("method") not in (None, "ngram", "draft_model"):
            raise ValueError("the methods of speculation are ngram and draft_model")
        yield "option.speculative_draft_model", _absolute(speculation.get("model") or "")
        yield "option.speculate", speculation.get("num_speculative_tokens", "")
    if "--uds" in given:
        yield "inference_address", f"unix:{given['--uds']}"
    elif "--ssl-keyfile" in given or "--ssl-certfile" in given:
        yield "inference_address", _HTTPS


def _absolute(value: str) -> str:
    """A path in a setting starts from the model's directory, but one in a flag from the shell's."""
    return str(Path(value).absolute()) if os.path.exists(value) else value  # noqa: PTH110  It never raises.
