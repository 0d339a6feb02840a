"""Classifies texts, or scores pairs of them with a reranker."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headrace.checkpoints.config import load_config
from headrace.checkpoints.sentence_transformers import Recipe
from headrace.contracts.errors import InvalidRequestError, UntranslatableError
from headrace.contracts.plan import EncoderPlan, LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import CLASSIFICATION, RANKING, ROUTES
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.classification import PAIR_FORMS, Labelling, read_pairs, read_texts, sigmoid
from headrace.dialects.rerank import read_ranking
from headrace.engine.encoding import Tokens
from headrace.models import ENCODERS
from headrace.tasks.batching import Work, check_count, limit_text, read_inputs
from headrace.tasks.encoder_input import EncoderInput
from headrace.tasks.encoder_task import LOOK_UPS, EncoderTask
from headrace.text.request import Truncation

_MAX_REPEATED_CHARACTERS = 1 << 23


class Classification(EncoderTask):
    """A model with one label may be a classifier or a reranker, so the request decides."""

    def __init__(self, recipe: Recipe, load: LoadPlan, settings: Settings) -> None:
        text_input, self._config = EncoderInput(recipe, settings), load_config(load.weights, settings)
        self._scored_ids = _scored_ids(recipe, text_input, settings)
        tokenizer = text_input.pretrained
        pad_id = tokenizer.pad_token_id if tokenizer.padding_side == "right" else None
        super().__init__(text_input, EncoderPlan(load, text_input.max_tokens, True, self._scored_ids, pad_id), settings)
        self._only_ranks = settings["option.task"] == RANKING
        self._has_one_score = bool(self._scored_ids) or self._config.num_labels == 1
        self._applies_sigmoid: bool = settings["sigmoid"]

    def read(self, call: HttpCall) -> Work:
        if call.route in LOOK_UPS:
            return self.look_up(call)
        if call.route in ROUTES[RANKING] and self._has_one_score:
            return self._read_ranking(call)
        try:
            inputs, parameters = read_inputs(call, RANKING if self._has_one_score else CLASSIFICATION)
            if self._has_one_score and isinstance(inputs, dict) and "documents" in inputs:
                return self._read_ranking(call)
            if not (pairs := read_pairs(inputs)) and self._only_ranks:
                raise InvalidRequestError(f"Reranking takes {PAIR_FORMS}.")
        except InvalidRequestError as error:
            raise UntranslatableError(str(error)) if self._only_ranks else error from None
        if pairs and (self._only_ranks or self._has_one_score):
            return self._read_djl_ranking(pairs, is_list=isinstance(inputs, list) or "texts" in inputs)
        labelling, texts = Labelling(parameters, self._config), pairs or read_texts(inputs)
        rows, count = self._limited_rows(texts, labelling.truncation(self.input.keeps_end, self.input.max_tokens))
        is_list = isinstance(inputs, list) or (isinstance(inputs, dict) and "texts" in inputs)
        return Work(rows, lambda logits: labelling.answer(logits, is_list), num_tokens=count)

    def run(self, items: list[Tokens], parameters: dict[str, Any]) -> list[Any]:
        rows = self.engine.encode(items, lambda _, logits: logits[0], wants_all_states=False)
        return [row[:1] - row[1:].sum() for row in rows] if self._scored_ids else rows

    def _read_ranking(self, call: HttpCall) -> Work:
        request = read_ranking(call, self.input.keeps_end)
        check_count(len(request.pairs))
        if sum(len(query) + len(request.instruction or "") for query, _ in request.pairs) > _MAX_REPEATED_CHARACTERS:
            message = (
                f"The query, counted once for each text, is over the limit of {_MAX_REPEATED_CHARACTERS} characters."
            )
            raise InvalidRequestError(message, request.field)
        if request.instruction is not None and not self.input.renders_pairs:
            raise InvalidRequestError("`instruction` is only for a reranker with a chat template.", "instruction")
        pairs = ((query, self._cut(text, request.max_document_tokens)) for query, text in request.pairs)
        rows, count = self._rows(pairs, request.field, request.truncation, request.instruction)

        def answer(logits: list[Any]) -> Any:
            scores = self._scores(logits, request.applies_sigmoid)
            return request.answer([score for (score,) in scores], count)

        return Work(rows, answer, num_tokens=count)

    def _read_djl_ranking(self, pairs: list[list[str]], is_list: bool) -> Work:
        rows, count = self._limited_rows(pairs, Truncation(None, "inputs", self.input.keeps_end))
        return Work(rows, lambda logits: self._scores(logits)[slice(None) if is_list else 0], num_tokens=count)

    def _scores(self, logits: list[Any], applies_sigmoid: bool | None = None) -> Any:
        applies_sigmoid = self._applies_sigmoid if applies_sigmoid is None else applies_sigmoid
        return (sigmoid(np.array(logits)) if applies_sigmoid else np.array(logits)).tolist()

    def _limited_rows(self, inputs: list[list[str]], cut: Truncation | None) -> tuple[list[Tokens], int]:
        check_count(len(inputs))
        limit_text(text for texts in inputs for text in texts)
        return self._rows(inputs, "inputs", cut)

    def _rows(
        self, inputs: Iterable[Sequence[str]], field: str, cut: Truncation | None, instruction: str | None = None
    ) -> tuple[list[Tokens], int]:
        prompt = self.input.prompt_named(None) if instruction is None else instruction
        rows = (self.input.for_classifier(texts, prompt, field, cut) for texts in inputs)
        return self.checked(map(self._without_padding, rows), field)

    def _without_padding(self, tokens: Tokens) -> Tokens:
        """A decoder is classified by its last token that is not padding, and many pad with their end token."""
        ids = [*tokens.ids]
        is_native_decoder = self.is_native and self._config.model_type not in ENCODERS
        while is_native_decoder and ids[1:] and ids[-1] == self._config.pad_token_id:
            ids.pop()
        return tokens if self._scored_ids else tokens._replace(ids=ids)

    def _cut(self, text: str, num_tokens: int | None) -> str:
        return self.input.first_tokens(text, num_tokens) if num_tokens else text


def _scored_ids(recipe: Recipe, text_input: EncoderInput, settings: Settings) -> tuple[int, ...]:
    """A language model reranks by how much likelier it is to answer yes than no."""
    if not recipe.modules:
        return ()
    config, vocabulary = recipe.modules[0].config, text_input.pretrained.get_vocab()
    if not text_input.renders_pairs and recipe.uses_chat_template is not False:
        problem = "a language model reranks only with a template that shows messages with the roles query and document"
        raise settings.error("option.chat_template", problem)
    if "true_token_id" in config:
        return tuple(config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None)
    if not {"yes", "no"} <= vocabulary.keys():
        raise settings.error("option.task", "this language model cannot rerank, since it has no tokens yes and no")
    return vocabulary["yes"], vocabulary["no"]
