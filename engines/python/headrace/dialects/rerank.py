"""The reranking bodies of Cohere, Jina, TEI and vLLM, and the answer that goes with each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects import tei
from headrace.dialects.call import HttpCall
from headrace.dialects.openai.embeddings import Truncating
from headrace.dialects.parameters import Positive, listed
from headrace.dialects.parsing import quote, read_fields, refuse_unsupported
from headrace.text.request import Truncation

_SCORE_SYNONYMS = {
    "queries": "text_1",
    "data_1": "text_1",
    "documents": "text_2",
    "items": "text_2",
    "data_2": "text_2",
}


@dataclass(frozen=True, slots=True)
class Ranking:
    pairs: list[tuple[str, str]]
    field: str
    truncation: Truncation | None
    answer: Callable[[list[float], int], Any]  # From the pairs' scores, and their number of tokens.
    applies_sigmoid: bool | None = None  # None leaves it to the model's settings.
    instruction: str | None = None
    max_document_tokens: int | None = None


class _Options(Truncating, kw_only=True):
    instruction: Annotated[str, Meta(max_length=32_768)] | None = None
    use_activation: bool | None = None


class Rerank(_Options, kw_only=True):
    """Cohere's, which Jina and vLLM have too."""

    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=64)] = []
    max_tokens_per_doc: Positive | None = None
    truncate: bool = True


class Score(_Options, kw_only=True):
    text_1: str | list[str]
    text_2: str | list[str]


def read_ranking(call: HttpCall, keeps_end: bool) -> Ranking:
    """The body decides, and not the route. `keeps_end` is the model's side for truncation."""
    if call.route.endswith("/score"):
        return _read_score(call, keeps_end)
    return _read_tei(call, keeps_end) if "texts" in call.fields else _read_cohere(call, keeps_end)


def _read_cohere(call: HttpCall, keeps_end: bool) -> Ranking:
    refuse_unsupported(call.fields, {"max_chunks_per_doc": (1,), "return_embeddings": (False,)})
    given = read_fields(call.fields, Rerank)
    returns_documents = call.route != "/v2/rerank" if given.return_documents is None else given.return_documents

    def answer(scores: list[float], num_tokens: int) -> dict[str, Any]:
        results: list[dict[str, Any]] = []
        for index in _best_first(scores)[: given.top_n or None]:
            document = given.documents[index]
            shown = {"document": {"text": document} if isinstance(document, str) else document}
            results.append({"index": index, "relevance_score": scores[index], **(shown if returns_documents else {})})
        about = {"id": f"rerank-{call.answer_id}", "model": call.model_name, "usage": _usage(num_tokens)}
        return {**about, "results": results, "meta": {"tokens": {"input_tokens": num_tokens}}}

    pairs = [(given.query, _text_of(document, given.rank_fields or ["text"])) for document in given.documents]
    options = given.use_activation, given.instruction, given.max_tokens_per_doc
    return Ranking(pairs, "documents", given.truncation(keeps_end), answer, *options)


def _read_tei(call: HttpCall, keeps_end: bool) -> Ranking:
    given = read_fields(call.fields, tei.Rerank)

    def answer(scores: list[float], num_tokens: int) -> list[dict[str, Any]]:
        texts = [{"text": text} if given.return_text else {} for text in given.texts]
        return [{"index": index, "score": scores[index], **texts[index]} for index in _best_first(scores)]

    applies_sigmoid = None if given.raw_scores is None else not given.raw_scores
    pairs = [(given.query, text) for text in given.texts]
    return Ranking(pairs, "texts", given.truncation(keeps_end), answer, applies_sigmoid)


def _read_score(call: HttpCall, keeps_end: bool) -> Ranking:
    given = read_fields({_SCORE_SYNONYMS.get(name, name): value for name, value in call.fields.items()}, Score)
    firsts, seconds = listed(given.text_1), listed(given.text_2)
    if len(firsts) not in (1, len(seconds)):
        raise InvalidRequestError("`text_1` must be one text, or one for each of `text_2`.", "text_1")

    def answer(scores: list[float], num_tokens: int) -> dict[str, Any]:
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        about = {"id": f"score-{call.answer_id}", "object": "list", "created": call.created, "model": call.model_name}
        return {**about, "data": data, "usage": _usage(num_tokens)}

    pairs = [*zip(firsts if firsts[1:] else firsts * len(seconds), seconds, strict=True)]
    return Ranking(pairs, "text_2", given.truncation(keeps_end), answer, given.use_activation, given.instruction)


def _text_of(document: str | dict[str, Any], names: list[str]) -> str:
    if isinstance(document, str):
        return document
    if not all(isinstance(document.get(name), str) for name in names) or "image" in document:
        message = f"Each of `documents` must be a text, or have texts under {quote(names)}. One is {quote(document)}."
        raise InvalidRequestError(message, "documents")
    return (
        "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(names))
        if names[1:]
        else str(document[names[0]])
    )


def _best_first(scores: list[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def _usage(num_tokens: int) -> dict[str, int]:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
