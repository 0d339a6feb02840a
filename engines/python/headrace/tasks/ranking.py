"""Classifies texts, or scores pairs of them with a cross-encoder."""

from dataclasses import replace
from typing import Any

from headrace.contracts.errors import InvalidRequestError, UntranslatableError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.dialects.call import HttpCall
from headrace.planning.task import RANKING
from headrace.tasks.batching import Work, check_count, limit_text, read_inputs
from headrace.tasks.pipeline import Pipeline

_PAIR_FORMS = '{"query", "texts"}, {"text", "text_pair"} or {"key", "value"}, or a list of pairs'


class Classification(Pipeline):
    """A model with one label may be a classifier or a reranker, so the request's body decides."""

    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        super().__init__(weights_dir, settings, share)
        self._only_ranks = settings["option.task"] == RANKING
        self._activation = "sigmoid" if settings["sigmoid"] else "none"

    def read(self, call: HttpCall) -> Work:
        try:
            inputs, parameters = read_inputs(call)
            pairs = _read_pairs(inputs)
            if pairs is None and self._only_ranks:
                raise InvalidRequestError(f"Reranking takes {_PAIR_FORMS}.")
        except InvalidRequestError as error:
            raise UntranslatableError(str(error)) if self._only_ranks else error from None
        if pairs and (self._only_ranks or self.model.config.num_labels == 1):
            return self._ranking(pairs, is_list=isinstance(inputs, list) or "texts" in inputs)
        inputs = pairs if pairs and isinstance(inputs, list) else inputs
        if not parameters.pop("return_all_scores", False):  # The name of `top_k: null` before `transformers` 5.
            return self._work(inputs, parameters)
        work = self._work(inputs, parameters | {"top_k": None})
        return replace(work, answer=lambda results: [self._by_label(row) for row in results])

    def _ranking(self, pairs: list[dict[str, str]], is_list: bool) -> Work:
        def answer(results: list[Any]) -> Any:
            rows = [[entry["score"] for entry in self._by_label(row)] for row in results]
            return rows if is_list else rows[0]

        check_count(len(pairs))
        limit_text(text for pair in pairs for text in pair.values())
        return Work(pairs, answer, {"top_k": None, "function_to_apply": self._activation, "truncation": True})

    def _by_label(self, scores: list[dict[str, Any]]) -> list[dict[str, Any]]:
        numbers = {label: number for number, label in self.model.config.id2label.items()}
        return sorted(scores, key=lambda entry: numbers[entry["label"]])

    def _pipeline_task(self, settings: Settings) -> str:
        return "text-classification"


def _read_pairs(inputs: Any) -> list[dict[str, str]] | None:
    if isinstance(inputs, dict) and isinstance(inputs.get("texts"), list):
        inputs = [[inputs.get("query"), text] for text in inputs["texts"]]
    pairs = []
    for item in inputs if isinstance(inputs, list) else [inputs]:
        if isinstance(item, dict):
            item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
        if not (isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)):
            return None
        pairs.append({"text": item[0], "text_pair": item[1]})
    return pairs or None
