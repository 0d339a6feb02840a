"""What embedding, reranking and classification share: a tokenizer, and an engine that batches their texts."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from headrace.backends import load_encoder
from headrace.contracts.plan import EncoderPlan
from headrace.contracts.settings import Settings
from headrace.dialects import tokenizing
from headrace.dialects.call import HttpCall
from headrace.engine.encoding import EncodingEngine, Tokens
from headrace.tasks.batching import Work
from headrace.tasks.encoder_input import EncoderInput
from headrace.text.images import PromptImages
from headrace.text.lengths import check_request_tokens

LOOK_UPS = {"/tokenize": tokenizing.tokenize, "/detokenize": tokenizing.detokenize}


class EncoderTask:
    def __init__(self, text_input: EncoderInput, plan: EncoderPlan, settings: Settings) -> None:
        self.input, self.tokenizer = text_input, text_input.pretrained
        self.engine = EncodingEngine(load_encoder(plan, settings))
        self.is_native = plan.load.backend == "native"
        self.uses_own_threads = not self.is_native
        text_input.max_tokens = self.engine.runner.capabilities.max_model_len
        self._plan, self._settings = plan, settings
        if self.is_native:  # So that no request waits for a compiler.
            self.engine.encode([Tokens([0])], lambda _, states: states, wants_all_states=False)

    @cached_property
    def model(self) -> Any:
        """For a handler: a second copy, in `transformers`."""
        from headrace.backends.transformers.encoder import load_model

        return load_model(self._plan, self._settings)

    def look_up(self, call: HttpCall) -> Work:
        tokenizer = self.input.tokenizer
        render = PromptImages(None, tokenizer, "messages").render
        answer = LOOK_UPS[call.route](call, tokenizing.TokenCounter(tokenizer, self.input.max_tokens, render))
        return Work([], lambda _: answer)

    def checked(self, inputs: Iterable[Tokens], field: str) -> tuple[list[Tokens], int]:
        """Also returns the total number of tokens."""
        rows, count = [], 0
        for tokens in inputs:
            self.engine.check(tokens)
            check_request_tokens(count := count + len(tokens.ids), field)
            rows.append(tokens)
        return rows, count
