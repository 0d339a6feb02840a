"""The bodies and answers of classification and reranking on DJL's routes, which are those of a pipeline."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote, read_fields, refuse_unsupported
from headrace.text.request import Truncation

PAIR_FORMS = '{"query", "texts"}, {"text", "text_pair"} or {"key", "value"}, or a list of pairs'


class _Parameters(Struct):
    top_k: int | None = None
    return_all_scores: bool = False  # Before `transformers` 5: every label, in the model's order.
    function_to_apply: Annotated[str, Meta(pattern=r"(?i)^(sigmoid|softmax|none)\Z")] | None = None
    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None = None
    max_length: Annotated[int, Meta(ge=1)] | None = None


class Labelling:
    def __init__(self, parameters: dict[str, Any], config: Any) -> None:
        refuse_unsupported(parameters, {"add_special_tokens": (True,)})
        self._given = given = read_fields(parameters, _Parameters)
        self._gives_best = "top_k" not in parameters and not given.return_all_scores
        self._labels = config.id2label
        is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        usual = "none" if config.problem_type == "regression" else "sigmoid" if is_independent else "softmax"
        self._function: Any = {"sigmoid": sigmoid, "softmax": _softmax, "none": np.asarray}[
            (given.function_to_apply or usual).lower()
        ]

    def truncation(self, keeps_end: bool, max_tokens: int) -> Truncation | None:
        given = self._given
        cuts = given.max_length if given.truncation is None else given.truncation not in (False, "do_not_truncate")
        return Truncation(min(given.max_length or max_tokens, max_tokens), "max_length", keeps_end) if cuts else None

    def answer(self, logits: list[Any], is_list: bool) -> Any:
        scores = (self._function(row).tolist() for row in logits)
        rows = [[{"label": self._labels[number], "score": score} for number, score in enumerate(row)] for row in scores]
        if self._given.return_all_scores:
            return rows
        rows = [sorted(row, key=lambda entry: -entry["score"])[: self._given.top_k] for row in rows]
        return [row[0] for row in rows] if self._gives_best else rows if is_list else rows[0]


def read_pairs(inputs: Any) -> list[list[str]] | None:
    if isinstance(inputs, dict) and isinstance(inputs.get("texts"), list):
        inputs = [[inputs.get("query"), text] for text in inputs["texts"]]
    pairs = []
    for item in inputs if isinstance(inputs, list) else [inputs]:
        if isinstance(item, dict):
            item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
        if not (isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)):
            return None
        pairs.append(item)
    return pairs or None


def read_texts(inputs: Any) -> list[list[str]]:
    """Each input's text, or its pair of texts."""
    return [*map(_texts_of, inputs if isinstance(inputs, list) else [inputs])]


def sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: Any) -> Any:
    return np.exp(logits - np.logaddexp.reduce(logits))


def _texts_of(item: Any) -> list[str]:
    is_named = isinstance(item, dict) and "text" in item and item.keys() <= {"text", "text_pair"}
    texts = [item[name] for name in sorted(item)] if is_named else [item]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError(f"`inputs` must be text, or a list of texts. It has {quote(item)}.", "inputs")
    return texts
