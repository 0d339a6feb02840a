"""The bodies and errors of Text Embeddings Inference."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.contracts.errors import ContextLengthError, HeadraceError, InvalidRequestError
from headrace.text.request import Truncation


class Truncating(Struct, kw_only=True):
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def truncation(self, keeps_end: bool) -> Truncation | None:
        """`keeps_end` is the model's default."""
        side = self.truncation_direction
        return Truncation(None, "truncate", side.lower() == "left" if side else keeps_end) if self.truncate else None


class EmbedOptions(Truncating, kw_only=True):
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float"] = "float"


class Embed(EmbedOptions, kw_only=True):
    inputs: str | list[str | int | list[int]]


class Similarity(Struct):
    source_sentence: str
    sentences: list[str]


class Rerank(Truncating, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool = False


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    if not isinstance(error, InvalidRequestError):
        return 424, {"error": str(error), "error_type": "Backend"}
    return 413 if isinstance(error, ContextLengthError) else 422, {"error": str(error), "error_type": "Validation"}
