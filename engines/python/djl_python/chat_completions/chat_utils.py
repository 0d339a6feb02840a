"""Turns a chat request into a prompt and parameters."""

from collections.abc import Mapping
from typing import Any

from djl_python.chat_completions.chat_properties import ChatProperties


def is_chat_completions_request(inputs: Mapping[str, Any]) -> bool:
    return "messages" in inputs


def parse_chat_completions_request(
    input_map: Mapping[str, Any], is_rolling_batch: bool, tokenizer: Any, *_: Any, **__: Any
) -> tuple[str, dict[str, Any]]:
    """The parameters ask the service for an answer in OpenAI's form."""
    parameters = ChatProperties(**input_map).model_dump(by_alias=True, exclude_none=True)
    prompt = tokenizer.apply_chat_template(parameters.pop("messages"), tokenize=False, add_generation_prompt=True)
    form = "jsonlines_chat" if parameters.get("stream") else "json_chat"
    return prompt, parameters | {"do_sample": bool(parameters.get("temperature")), "output_formatter": form}
