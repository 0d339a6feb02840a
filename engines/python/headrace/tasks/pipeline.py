"""Runs a task through a `transformers` pipeline."""

from typing import Any

from transformers import pipeline
from transformers.pipelines import SUPPORTED_TASKS

from headrace.backends.transformers.pretrained import detach_from_files, loading_options
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.contracts.turns import checkpoint
from headrace.dialects.body_limits import FOR_MEDIA, FOR_TEXT
from headrace.dialects.call import HttpCall
from headrace.dialects.parsing import quote
from headrace.planning.task import check_pipeline_task
from headrace.tasks.batching import Work, check_count, limit_text, read_inputs, rows_in_a_pass
from headrace.tasks.media import leaves, with_media_decoded

_TEXT_TASKS = ("token-classification", "ner", "fill-mask", "zero-shot-classification")
SERVER_ONLY_PARAMETERS = ("batch_size", "num_workers")
_MAX_PARAMETER_CHARACTERS = 32_768  # Each of a zero-shot task's labels is a forward pass.
_MAX_FILLED_MASKS = 1000
_TOKENS_OF_AN_IMAGE = 200


class Pipeline:
    uses_own_threads = True

    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        self._task, self._device = settings["option.task"], share.device
        check_pipeline_task(self._task, settings)
        self._pipeline = pipeline(self._task, weights_dir, **loading_options(weights_dir, settings, share))
        self._takes_media = SUPPORTED_TASKS.get(self._task, {"type": "text"})["type"] != "text"
        self.model, self.tokenizer = detach_from_files(self._pipeline.model), self._pipeline.tokenizer
        self.model.register_forward_pre_hook(lambda *_: checkpoint())

    def read(self, call: HttpCall) -> Work:
        return self._work(*read_inputs(call, self._task, FOR_MEDIA if self._takes_media else FOR_TEXT))

    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        if len(items) > 1:
            can_pad = self.tokenizer is None or self.tokenizer.pad_token is not None
            num_rows = rows_in_a_pass(max(map(self._estimate_tokens, items)), self._device) if can_pad else 1
            return list(self._pipeline(items, **parameters, batch_size=min(len(items), num_rows)))
        return [self._pipeline(items[0], **parameters)]  # Pipelines disagree on what a list of one gives.

    def _work(self, inputs: Any, parameters: dict[str, Any]) -> Work:
        parameters = {name: value for name, value in parameters.items() if name not in SERVER_ONLY_PARAMETERS}
        items = inputs if isinstance(inputs, list) else [inputs]
        check_count(len(items))
        if self._takes_media:
            items, parameters = with_media_decoded(items, parameters)
        elif self._task in _TEXT_TASKS and (wrong := [item for item in items if not isinstance(item, str)]):
            message = f"`inputs` must be text, or a list of texts. It has {quote(wrong[0])}."
            raise InvalidRequestError(message, "inputs")
        limit_text(leaf for leaf in leaves(items) if isinstance(leaf, str))
        self._check_parameters(parameters)
        return Work(items, lambda results: results if isinstance(inputs, list) else results[0], parameters)

    def _check_parameters(self, parameters: dict[str, Any]) -> None:
        if sum(len(repr(leaf)) for leaf in leaves(parameters)) > _MAX_PARAMETER_CHARACTERS:
            raise InvalidRequestError(f"`parameters` may have {_MAX_PARAMETER_CHARACTERS} characters.", "parameters")
        if self._task == "fill-mask" and (parameters.get("top_k") or 0) > _MAX_FILLED_MASKS:
            raise InvalidRequestError(f"`top_k` is limited to {_MAX_FILLED_MASKS}.", "top_k")

    def _estimate_tokens(self, item: Any) -> int:
        if self._task not in _TEXT_TASKS:
            return _TOKENS_OF_AN_IMAGE
        return int(min(len(item) // 2, self.tokenizer.model_max_length))
