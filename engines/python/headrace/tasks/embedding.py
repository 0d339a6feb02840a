"""Embeds texts as sentence-transformers does."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.checkpoints.sentence_transformers import read_recipe
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.contracts.turns import checkpoint
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.older_forms import asks_for_rolling_batch
from headrace.dialects.openai.embeddings import Embeddings, unit_length
from headrace.tasks.batching import Work, check_count, read_inputs, rows_in_a_pass
from headrace.tasks.embedding_head import EmbeddingHead
from headrace.tasks.embedding_input import EmbeddingInput
from headrace.tasks.encoders import load_encoder
from headrace.text.lengths import check_request_tokens
from headrace.text.request import Truncation


class _Row(NamedTuple):
    token_ids: torch.Tensor
    num_prompt_tokens: int


class Embedding:
    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        recipe = read_recipe(Path(weights_dir))
        self._input, self._head = EmbeddingInput(recipe, settings), EmbeddingHead(recipe, settings["pooling"])
        self.tokenizer, self._num_prompt_tokens = self._input.pretrained, self._input.num_prompt_tokens
        self.model, self._encode = load_encoder(recipe.transformer_dir, settings, share)
        self._device = share.device
        self._normalizes: bool = settings["normalize"]
        # vLLM's embeddings are always a list of vectors.
        is_vllm = asks_for_rolling_batch(settings) or settings["option.async_mode"]
        self._always_lists = is_vllm or "vllm" in (settings["option.entryPoint"] or "")

    def read(self, call: HttpCall) -> Work:
        """OpenAI's schema refuses a text that is too long. DJL's schema truncates it."""
        inputs, parameters = (None, {}) if call.route == "/v1/embeddings" else read_inputs(call)
        if inputs is None or (isinstance(inputs, dict) and "input" in inputs):
            request = Embeddings(call, self._input.keeps_end)
            if not all(request.inputs):
                raise InvalidRequestError("`input` is empty, or has an empty part.", "input")
            rows, count = self._rows(request.inputs, "input", request.truncation)
            return Work(rows, lambda got: request.answer(self._scaled(got, self._normalizes), count), num_tokens=count)
        is_list = isinstance(inputs, list) and not call.header("content-type").lower().startswith("text/plain")
        cut = Truncation(None, "inputs", self._input.keeps_end)
        rows, count = self._rows(inputs if isinstance(inputs, list) else [inputs], "inputs", cut)

        def answer(vectors: list[Any]) -> Any:
            values = [row.tolist() for row in self._scaled(vectors, parameters.get("normalize", self._normalizes))]
            return values if is_list or self._always_lists else values[0]

        return Work(rows, answer, num_tokens=count)

    @torch.inference_mode()
    def run(self, items: list[_Row], parameters: dict[str, Any]) -> list[Any]:
        # Longest first, so that a pass has rows of similar lengths, which need little padding.
        order = sorted(range(len(items)), key=lambda number: -len(items[number].token_ids))
        vectors, num_done = np.empty(0, np.float32), 0  # One array, since many small ones fragment the heap.
        while numbers := order[num_done:]:
            checkpoint()
            numbers = numbers[: rows_in_a_pass(len(items[numbers[0]].token_ids), self._device)]
            rows = [items[number].token_ids for number in numbers]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
            states = self._encode(ids.masked_fill(ids < 0, self.tokenizer.pad_token_id or 0), (ids >= 0).long())
            for number, row, padded in zip(numbers, rows, states, strict=True):
                vector = self._head(padded[: len(row)], items[number].num_prompt_tokens).numpy()
                vectors = vectors if num_done else np.empty((len(items), len(vector)), np.float32)
                vectors[number], num_done = vector, num_done + 1
        return [*vectors]

    def _rows(self, inputs: list[Any], field: str, cut: Truncation | None) -> tuple[list[_Row], int]:
        """Also returns the total number of tokens."""
        check_count(len(inputs))
        rows, count = [], 0
        for given in inputs:
            token_ids = self._input.token_ids(given, field, cut)
            check_request_tokens(count := count + len(token_ids), field)
            rows.append(_Row(torch.tensor(token_ids), self._num_prompt_tokens if isinstance(given, str) else 0))
        return rows, count

    @staticmethod
    def _scaled(vectors: list[Any], normalizes: bool) -> list[Any]:
        return [unit_length(vector) for vector in vectors] if normalizes else vectors
