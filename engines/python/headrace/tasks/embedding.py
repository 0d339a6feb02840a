"""Embeds texts as sentence-transformers does."""

from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoints.sentence_transformers import Recipe
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.contracts.plan import EncoderPlan, LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import EMBEDDING
from headrace.dialects import tei
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.older_forms import asks_for_rolling_batch
from headrace.dialects.openai.embeddings import Embeddings, Vectors, shortened, unit_length
from headrace.dialects.parsing import read_fields
from headrace.engine.encoding import Tokens
from headrace.tasks.batching import Work, check_count, read_inputs
from headrace.tasks.embedding_head import EmbeddingHead
from headrace.tasks.encoder_input import EncoderInput
from headrace.tasks.encoder_task import LOOK_UPS, EncoderTask
from headrace.text.request import Truncation


class _Row(NamedTuple):
    tokens: Tokens
    num_prompt_tokens: int


class Embedding(EncoderTask):
    def __init__(self, recipe: Recipe, load: LoadPlan, settings: Settings) -> None:
        text_input, self._head = EncoderInput(recipe, settings), EmbeddingHead(recipe, settings["pooling"])
        if any(text_input.pretrained("a").get("token_type_ids", ())):
            raise ConfigError(
                f"{load.weights}: the tokenizer gives token_type_ids other than 0, which is not supported"
            )
        plan = EncoderPlan(load, text_input.max_tokens, pad_id=text_input.pretrained.pad_token_id or 0)
        super().__init__(text_input, plan, settings)
        self._normalizes: bool = settings["normalize"]
        # vLLM's embeddings are always a list of vectors.
        is_vllm = asks_for_rolling_batch(settings) or settings["option.async_mode"]
        self._always_lists = is_vllm or "vllm" in (settings["option.entryPoint"] or "")

    def read(self, call: HttpCall) -> Work:
        """OpenAI's schema refuses a text that is too long. DJL's and TEI's truncate it."""
        if call.route in LOOK_UPS:
            return self.look_up(call)
        if call.route == "/v1/embeddings":
            return self._read_openai(call)
        if call.route == "/embed":
            return self._read_tei(read_fields(call.fields, tei.Embed).inputs, call.fields, is_list=True)
        inputs, parameters = read_inputs(call, EMBEDDING, beside_inputs=tei.EmbedOptions.__struct_fields__)
        if inputs is None or (isinstance(inputs, dict) and "input" in inputs):
            return self._read_openai(call)
        if isinstance(inputs, dict) and "source_sentence" in inputs:
            return self._read_similarity(read_fields(inputs, tei.Similarity), parameters)
        is_list = isinstance(inputs, list) and not call.header("content-type").lower().startswith("text/plain")
        return self._read_tei(inputs, parameters, is_list or self._always_lists)

    def run(self, items: list[_Row], parameters: dict[str, Any]) -> list[Any]:
        def pool(number: int, states: Any) -> Any:
            return self._head(states, items[number].num_prompt_tokens)

        return self.engine.encode([row.tokens for row in items], pool, self._head.wants_all_states)

    def _read_openai(self, call: HttpCall) -> Work:
        request = Embeddings(call, self.input.keeps_end)
        if not all(request.inputs):
            raise InvalidRequestError("`input` is empty, or has an empty part.", "input")
        rows, count = self._rows(request.inputs, "input", request.truncation, request.prompt_name)
        return Work(rows, lambda got: request.answer(self._scaled(got, None), count), num_tokens=count)

    def _read_tei(self, inputs: Any, parameters: dict[str, Any], is_list: bool) -> Work:
        options = read_fields(parameters, tei.EmbedOptions)
        listed = inputs if isinstance(inputs, list) and not (inputs and type(inputs[0]) is int) else [inputs]
        rows, count = self._rows(listed, "inputs", options.truncation(self.input.keeps_end), options.prompt_name)

        def answer(vectors: Vectors) -> Any:
            values = [row.tolist() for row in self._scaled(shortened(vectors, options.dimensions), options.normalize)]
            return values if is_list else values[0]

        return Work(rows, answer, num_tokens=count)

    def _read_similarity(self, given: tei.Similarity, parameters: dict[str, Any]) -> Work:
        options, texts = read_fields(parameters, tei.EmbedOptions), [given.source_sentence, *given.sentences]
        rows, count = self._rows(texts, "inputs", options.truncation(self.input.keeps_end), options.prompt_name)

        def answer(vectors: Vectors) -> list[float]:
            source, *others = map(unit_length, vectors)
            return [float(np.sum(source * other)) for other in others]

        return Work(rows, answer, num_tokens=count)

    def _rows(
        self, inputs: list[Any], field: str, cut: Truncation | None, prompt_name: str | None
    ) -> tuple[list[_Row], int]:
        check_count(len(inputs))
        prompt = self.input.prompt_named(prompt_name)
        rows, count = self.checked((Tokens(self.input.token_ids(own, prompt, field, cut)) for own in inputs), field)
        skipped = self.input.num_prompt_tokens(prompt)
        return [_Row(row, skipped * isinstance(own, str)) for row, own in zip(rows, inputs, strict=True)], count

    def _scaled(self, vectors: Vectors, normalizes: bool | None) -> Vectors:
        return [*map(unit_length, vectors)] if (self._normalizes if normalizes is None else normalizes) else vectors
