"""The engine for a script or a notebook, with no server."""

import itertools
import os
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from headrace.contracts.errors import ConfigError, GenerationError, HeadraceError, InvalidRequestError
from headrace.contracts.events import RequestFailed
from headrace.contracts.request import count_repeats, nth_seed
from headrace.contracts.settings import read_keywords
from headrace.dialects.messages import read_chat
from headrace.dialects.openai.answer import finish_reason
from headrace.dialects.openai.image_part import image_part
from headrace.dialects.parameters import Count, Parameters
from headrace.dialects.parsing import read_fields
from headrace.loading import load_generator
from headrace.planning.devices import choose_devices, count_gpus
from headrace.planning.machine import share_out
from headrace.planning.notes import Notes
from headrace.planning.planner import resolve_model
from headrace.sources.entry_point import find_entry
from headrace.sources.model_dir import open_model
from headrace.text.request import Prompt
from headrace.text.transcript import Choice, Transcript

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[float]  # One for each token.
    finish_reason: str  # "stop" or "length".

    def __str__(self) -> str:
        return self.text


class _Fields(Parameters, forbid_unknown_fields=True):
    max_tokens: Count | None = None


class LLM:
    """Loads whatever `headrace serve` takes. Each keyword sets `option.<keyword>`, over any serving.properties.

    Threads may share an instance. Their requests run in one batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        keywords = read_keywords({f"option.{key}": value for key, value in options.items()}, "LLM()")
        model_dir, settings = open_model(os.fspath(model), [], keywords)
        settings.check()
        if entry := find_entry(model_dir, settings):
            raise ConfigError(f"{entry.target}: a handler runs only in the server")
        on_one_gpu = settings.with_value("option.tensor_parallel_degree", "1")
        gpus = choose_devices(on_one_gpu, count_gpus(settings), prefers_all=False)[0].ids
        share = replace(share_out(settings), device=f"cuda:{gpus[0]}" if gpus else "cpu")
        if not settings["option.task"]:  # Even if its files say that it was tuned for embeddings.
            settings = settings.with_value("option.task", "text-generation")
        resolved = resolve_model(model_dir, settings, Notes())
        if not resolved.generates:
            raise settings.error("option.task", f"LLM() only generates text, and this model's task is {resolved.task}")
        self._generator, _ = load_generator(resolved, share)
        self._request_ids = itertools.count()
        self._failures: dict[int, HeadraceError] = {}
        self._abandoned: list[int] = []
        self._lock = threading.Lock()

    @overload
    def generate(self, prompt: str, **parameters: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[str], **parameters: Any) -> list[Completion]: ...
    def generate(self, prompt: str | list[str], **parameters: Any) -> Completion | list[Completion]:
        """Continues a text, or each of several in one batch."""
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(text, str) for text in prompts):
            raise InvalidRequestError(
                "`prompt` must be a string or a list of strings; for messages use chat().", "prompt"
            )
        numbered = zip(prompts, count_repeats(prompts), strict=True)
        completions = self._complete([self._prepare(text, parameters, repeat) for text, repeat in numbered])
        return completions[0] if isinstance(prompt, str) else completions

    def chat(self, messages: str | Messages, **parameters: Any) -> Completion:
        """Answers a conversation. A string is one message from the user."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._complete([self._prepare(messages, parameters)])[0]

    def stream(self, prompt: str | Messages, **parameters: Any) -> Iterator[str]:
        """Yields the text that continues a string, or answers a conversation. Closing the iterator cancels it."""
        return self._stream(self._prepare(prompt, parameters))

    def _prepare(self, given: str | Messages, parameters: Mapping[str, Any], repeat: int = 0) -> Transcript:
        # NumPy's and PyTorch's numbers become Python's.
        parameters = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in parameters.items()}
        prompt: Prompt = given if isinstance(given, str) else self._read_chat(given, parameters)
        fields = read_fields(parameters, _Fields)
        names = {"prompt_field": "prompt" if isinstance(given, str) else "messages", "max_tokens_field": "max_tokens"}
        default = 256 if isinstance(given, str) else None  # A plain completion has no end of turn to stop it.
        text = fields.text_request(
            [prompt], None, max_tokens=fields.max_tokens, default_max_tokens=default, num_top_logprobs=0, **names
        )
        text = text if text.seed is None else replace(text, seed=nth_seed(text.seed, repeat))
        return self._generator.prepare(text, next(self._request_ids), secrets.randbits(64))

    @staticmethod
    def _read_chat(messages: Messages, parameters: dict[str, Any]) -> Prompt:
        messages = [*map(_with_image_urls, messages)] if isinstance(messages, list | tuple) else messages
        return read_chat({"messages": messages, "chat_template_kwargs": parameters.pop("chat_template_kwargs", None)})

    def _complete(self, transcripts: list[Transcript]) -> list[Completion]:
        for _ in self._run(transcripts):
            pass
        return [_completion(transcript.choices[0]) for transcript in transcripts]

    def _stream(self, transcript: Transcript) -> Iterator[str]:
        pieces, num_sent = transcript.choices[0].pieces, 0
        for _ in self._run([transcript]):
            new = pieces[num_sent:]
            num_sent += len(new)
            yield from (piece.text for piece in new if piece.text)

    def _run(self, transcripts: list[Transcript]) -> Iterator[None]:
        """Steps the engine for every thread's requests, and yields after each step until `transcripts` finish."""
        request_ids = [transcript.request.id for transcript in transcripts]
        try:
            with self._lock:
                for transcript in transcripts:
                    self._generator.start(transcript)
            is_finished = False
            while not is_finished:
                with self._lock:
                    self._step()
                    is_finished = all(transcript.is_finished for transcript in transcripts)
                    if failures := [*map(self._failures.pop, self._failures.keys() & request_ids)]:
                        raise failures[0]
                yield
        finally:
            self._abandoned += request_ids  # Without the lock: the garbage collector may close a stream during a step.

    def _step(self) -> None:
        while self._abandoned:
            self._generator.retire(self._abandoned.pop())
        try:
            for request_id, change in self._generator.step():
                if isinstance(change, RequestFailed):
                    self._failures[request_id] = change.error
        except BaseException:  # Mainly Ctrl-C, which can leave unfilled blocks in the prefix cache.
            self._failures |= dict.fromkeys(self._generator.reset(), GenerationError("The step was interrupted."))
            raise


def _with_image_urls(message: Any) -> Any:
    """Takes `{"type": "image", "image": ...}` too, as `transformers` does."""
    if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list):
        return message
    is_image = (isinstance(part, Mapping) and part.get("type") == "image" for part in parts)
    content = [image_part(part.get("image", part.get("url"))) if next(is_image) else part for part in parts]
    return {**message, "content": content}


def _completion(choice: Choice) -> Completion:
    tokens = [piece.token for piece in choice.pieces]
    logprobs = [token.logprob or 0.0 for token in tokens]
    return Completion(choice.text, [token.id for token in tokens], logprobs, finish_reason(choice) or "")
