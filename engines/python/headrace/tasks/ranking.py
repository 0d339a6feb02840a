"""Classifies texts, or scores pairs of them with a cross-encoder."""

from typing import Any

from headrace.contracts.errors import InvalidRequestError, UntranslatableError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call
from headrace.loading.task import RANKING
from headrace.tasks.batching import Work, limit_text, read_inputs
from headrace.tasks.pipeline import Pipeline

_SHAPES = '{"query", "texts"}, {"text", "text_pair"} or {"key", "value"}, or a list of pairs'


class Classification(Pipeline):
    """A model with one label may be either, so there the body decides."""

    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        super().__init__(weights_dir, settings, share)
        self._only_ranks = settings["option.task"] == RANKING
        self._activation = "sigmoid" if settings["sigmoid"] else "none"

    def read(self, call: Call) -> Work:
        try:
            inputs, parameters = read_inputs(call)
            pairs = _read_pairs(inputs)
            if pairs is None and self._only_ranks:
                raise InvalidRequestError(f"Reranking takes {_SHAPES}.")
        except InvalidRequestError as error:
            raise UntranslatableError(str(error)) if self._only_ranks else error from None
        if pairs is None or not (self._only_ranks or self.model.config.num_labels == 1):
            return self._work(inputs, parameters)
        limit_text(text for pair in pairs for text in pair.values())
        is_list = isinstance(inputs, list) or "texts" in inputs
        labels = [label for _, label in sorted(self.model.config.id2label.items())]

        def answer(results: list[Any]) -> Any:
            rows = [[each["score"] for each in sorted(row, key=lambda e: labels.index(e["label"]))] for row in results]
            return rows if is_list else rows[0]

        return Work(pairs, answer, {"top_k": None, "function_to_apply": self._activation, "truncation": True})

    def _pipeline_task(self, settings: Settings) -> str:
        return "text-classification"


def _read_pairs(inputs: Any) -> list[dict[str, str]] | None:
    if isinstance(inputs, dict) and isinstance(inputs.get("texts"), list):
        pairs = [(inputs.get("query"), text) for text in inputs["texts"]]
    else:
        objects = (
            each if isinstance(each, dict) else {} for each in (inputs if isinstance(inputs, list) else [inputs])
        )
        pairs = [(each.get("text", each.get("key")), each.get("text_pair", each.get("value"))) for each in objects]
    texts = [
        {"text": first, "text_pair": second}
        for first, second in pairs
        if isinstance(first, str) and isinstance(second, str)
    ]
    return texts if texts and len(texts) == len(pairs) else None
