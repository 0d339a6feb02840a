"""The tasks that a `transformers` pipeline does."""

import os
from typing import Any

from transformers import pipeline

from headrace.backends.transformers.pretrained import detach_from_files, loading_options
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call
from headrace.dialects.parsing import quote
from headrace.loading.task import check_pipeline_task
from headrace.tasks.batching import MAX_ROWS, Work, limit_text, read_inputs

_TEXT_TASKS = ("text-classification", "token-classification", "ner", "fill-mask", "zero-shot-classification")
_SERVERS_PARAMETERS = ("batch_size", "num_workers")


class Pipeline:
    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        self._task = self._pipeline_task(settings)
        check_pipeline_task(self._task, settings)
        self._pipeline = pipeline(self._task, weights_dir, **loading_options(settings, share))
        self.model, self.tokenizer = detach_from_files(self._pipeline.model), self._pipeline.tokenizer

    def read(self, call: Call) -> Work:
        return self._work(*read_inputs(call))

    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        if len(items) > 1:
            can_pad = self.tokenizer is None or self.tokenizer.pad_token is not None
            return list(self._pipeline(items, **parameters, batch_size=min(len(items), MAX_ROWS) if can_pad else 1))
        result = self._pipeline(items[0], **parameters)  # Pipelines disagree on what a list of one gives.
        is_wrapped = self._task == "text-classification" and isinstance(items[0], str) and "top_k" not in parameters
        return result if is_wrapped else [result]

    def _pipeline_task(self, settings: Settings) -> str:
        return str(settings["option.task"])

    def _work(self, inputs: Any, parameters: dict[str, Any]) -> Work:
        parameters = {name: value for name, value in parameters.items() if name not in _SERVERS_PARAMETERS}
        items = inputs if isinstance(inputs, list) else [inputs]
        if self._task not in _TEXT_TASKS:
            _refuse_locations([items, parameters])
        elif wrong := [each for each in items if not self._is_text(each)]:
            raise InvalidRequestError(f"`inputs` must be text, or a list of texts. It has {quote(wrong[0])}.", "inputs")
        else:
            limit_text(text for each in items for text in (each.values() if isinstance(each, dict) else [each]))
        is_list = isinstance(inputs, list) or (self._task == "text-classification" and "top_k" not in parameters)
        return Work(items, lambda results: results if is_list else results[0], parameters)

    def _is_text(self, item: Any) -> bool:
        if isinstance(item, dict) and self._task == "text-classification":
            return "text" in item and all(
                name in ("text", "text_pair") and isinstance(item[name], str) for name in item
            )
        return isinstance(item, str)


def _refuse_locations(value: Any) -> None:
    """The pipelines for images and sound would fetch a URL, or read a file of the server's."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _refuse_locations(each)
    elif isinstance(value, str) and (value.startswith(("http://", "https://")) or os.path.exists(value)):  # noqa: PTH110  It never raises.
        raise InvalidRequestError("Send the image or sound itself, not its URL or path.", "inputs")
