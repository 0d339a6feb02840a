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


class Fields(Struct):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's.
    truncate: bool = False  # TEI's.
    truncation_side: Literal["left", "right"] | None = None


class Embeddings:
    def __init__(self, call: HttpCall, keeps_end: bool) -> None:
        """`keeps_end` is the model's default truncation side: True drops the start."""
        self._fields = fields = read_fields(call.fields, Fields)
        count = -1 if fields.truncate_prompt_tokens is None and fields.truncate else fields.truncate_prompt_tokens
        keeps_end = fields.truncation_side == "left" if fields.truncation_side else keeps_end
        cut = Truncation(None if count == -1 else count, "truncate_prompt_tokens", keeps_end)
        self.truncation = None if count is None else cut
        self._model_name = call.model_name
        self.inputs = read_prompts(self._fields.input, "input")

    def answer(self, vectors: list[NDArray[np.float32]], num_tokens: int) -> dict[str, Any]:
        data = [{"object": "embedding", "index": i, "embedding": self._encode(row)} for i, row in enumerate(vectors)]
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return {"object": "list", "model": self._model_name, "data": data, "usage": usage}

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if size := self._fields.dimensions:
            if size > len(vector):
                raise InvalidRequestError(f"`dimensions` is {size}, but this model has {len(vector)}.", "dimensions")
            vector = unit_length(vector[:size])
        if self._fields.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def unit_length(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))
