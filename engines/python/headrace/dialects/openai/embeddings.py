"""OpenAI's embeddings."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.call import HttpCall
from headrace.dialects.openai.completions import read_prompts
from headrace.dialects.parsing import read_fields
from headrace.text.request import Truncation

Vectors = list[NDArray[np.float32]]


class Truncating(Struct, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's.
    truncate: bool = False  # TEI's.
    truncation_side: Literal["left", "right"] | None = None

    def truncation(self, keeps_end: bool) -> Truncation | None:
        """`keeps_end` is the model's default truncation side: True drops the start."""
        count = -1 if self.truncate_prompt_tokens is None and self.truncate else self.truncate_prompt_tokens
        keeps_end = self.truncation_side == "left" if self.truncation_side else keeps_end
        return (
            None if count is None else Truncation(None if count == -1 else count, "truncate_prompt_tokens", keeps_end)
        )


class Fields(Truncating, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    prompt_name: str | None = None


class Embeddings:
    def __init__(self, call: HttpCall, keeps_end: bool) -> None:
        self._fields = fields = read_fields(call.fields, Fields)
        self.truncation, self.prompt_name = fields.truncation(keeps_end), fields.prompt_name
        self._model_name = call.model_name
        self.inputs = read_prompts(fields.input, "input")

    def answer(self, vectors: Vectors, num_tokens: int) -> dict[str, Any]:
        if size := self._fields.dimensions:
            vectors = [*map(unit_length, shortened(vectors, size))]
        data = [{"object": "embedding", "index": i, "embedding": self._encode(row)} for i, row in enumerate(vectors)]
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return {"object": "list", "model": self._model_name, "data": data, "usage": usage}

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if self._fields.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def shortened(vectors: Vectors, size: int | None) -> Vectors:
    if size and size > len(vectors[0]):
        raise InvalidRequestError(f"`dimensions` is {size}, but this model has {len(vectors[0])}.", "dimensions")
    return [vector[:size] for vector in vectors]


def unit_length(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of one vector, or of each row."""
    return np.asarray(vectors / np.maximum(np.sqrt(np.square(vectors).sum(-1, keepdims=True)), np.float32(1e-12)))
