"""What every dialect, and the Python API, translates a request into."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.contracts.request import Sampling
from headrace.contracts.tokenizer import Message

MAX_CHOICES = 1024
MOST_IMAGES = 800
IMAGE_MARKS = re.compile("[\ud800-\udb1f]")
LEFT_OUT = "[{} was left out: {}]"
"""Replaces media in a tool's result. A refusal would end the conversation, since clients send it again each turn."""


def image_mark(number: int) -> str:
    """Stands for a chat's image in a message's text. It is a lone surrogate, which no valid request can contain."""
    return chr(0xD800 + number)


@dataclass(frozen=True, slots=True)
class Image:
    url: str
    is_low_detail: bool = False
    is_tool_result: bool = False


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # A JSON Schema.
    is_strict: bool = False  # A schema that cannot be enforced is refused, even under `tool_choice: auto`.
    input_grammar: str = ""  # In Lark, for the text of the string argument `input`.


@dataclass(frozen=True, slots=True)
class Tools:
    offered: Sequence[ToolDefinition] = ()  # The tools that the model may call.
    is_required: bool = False  # The answer must be a tool call.
    allows_parallel: bool = True

    @property
    def is_enforced(self) -> bool:
        return self.is_required or any(tool.is_strict for tool in self.offered)


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]  # Each has a `role` and a string `content`. Tool call arguments are objects.
    variables: Mapping[str, Any]  # For the template.
    tools: Tools = Tools()
    images: Sequence[Image] = ()  # Each is shown where a message's content has its `image_mark`.


@dataclass(frozen=True, slots=True)
class Infill:
    """The answer is the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    field: str
    files: Sequence[tuple[str, str]] = ()  # The names and texts of other files, as context.


Prompt = str | Sequence[int] | Chat | Infill


@dataclass(frozen=True, slots=True)
class Constraint:
    """A structured output constraint on the answer's content."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # A schema, a pattern, a list of strings, or GBNF or Lark.
    field: str


@dataclass(frozen=True, slots=True)
class Truncation:
    num_tokens: int | None  # None keeps as many tokens as fit.
    field: str
    keeps_end: bool = True


@dataclass(frozen=True, slots=True)
class TextRequest:
    """The dialect has checked each value's range. Checks that depend on the model are left to Admission."""

    prompts: Sequence[Prompt]
    prompt_field: str  # This and `max_tokens_field` are the client's field names, for error messages.
    max_tokens_field: str
    max_tokens: int | None = None  # The request is refused if this many tokens do not fit in the context.
    enough_tokens: int | None = None  # If this many tokens fit, `max_tokens` is lowered instead.
    default_max_tokens: int | None = None  # Shortened to fit. None is all the room left.
    max_length: int | None = None  # Like `min_length`, counts the prompt, as in `transformers`. `max_tokens` wins.
    min_length: int = 0
    truncation: Truncation | None = None
    has_markdown_images: bool = False  # In a string prompt, as TGI takes them.
    sampling: Sampling = field(default_factory=Sampling)
    unset_sampling: Collection[str] = ()  # Fields of `sampling` that the client left out, for the model's defaults.
    has_watermark: bool = False
    bad_words: Sequence[str] = ()
    constraint: Constraint | None = None
    seed: int | None = None
    num_samples: int = 1
    min_tokens: int = 0
    max_reasoning_tokens: int | None = None
    ignores_eos: bool = False
    stop_strings: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    keeps_stop: bool = False
    adds_special_tokens: bool | None = None  # None adds them to a string, and leaves them to a chat's template.
    skips_special_tokens: bool = True
    num_top_logprobs: int | None = None
    scores_prompt: bool = False
    scores_as_sampled: bool = False
    adapters: Sequence[str] = ()  # One name for all prompts, or one for each. An empty name means the base model.
    priority: int = 0
    cache_salt: str = ""
    key_name: str = ""  # The name of the request's API key.
