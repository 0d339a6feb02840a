"""Transcribes a recording of any length with Whisper, a window of 30 seconds at a time.

Each window starts where the last one's last whole segment ended. The thresholds are those of Whisper's paper.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import SuppressTokensLogitsProcessor, WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from headrace.checkpoints.pretrained_tokenizer import PretrainedTokenizer
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.request import GREEDY_BELOW
from headrace.dialects.openai.transcription import Segment, Transcription
from headrace.dialects.parsing import quote

_TIMESTAMP_SECONDS = 0.02
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # A window is decoded again with the next, if it loops or is unlikely.
_MAX_COMPRESSION, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6


@dataclass(frozen=True, slots=True)
class Options:
    language_id: int | None  # None detects it from the first window.
    translates: bool
    prompt: str
    temperature: float


@dataclass(frozen=True, slots=True)
class _Decoded:
    token_ids: list[int]
    temperature: float
    mean_logprob: float
    compression: float
    no_speech: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech > _MAX_NO_SPEECH and self.mean_logprob < _MIN_LOGPROB

    @property
    def is_sound(self) -> bool:
        return self.is_silence or (self.compression <= _MAX_COMPRESSION and self.mean_logprob >= _MIN_LOGPROB)


class Whisper:
    """Its model calls `checkpoint` before each pass."""

    def __init__(self, model: Any, tokenizer: Any, extractor: Any) -> None:
        self._model, self._tokenizer, self._extractor = model, PretrainedTokenizer(tokenizer, ()), extractor
        self._config, self._id = model.generation_config, tokenizer.convert_tokens_to_ids
        self._first_timestamp = self._config.no_timestamps_token_id + 1
        self._languages: dict[str, int] = getattr(self._config, "lang_to_id", None) or {}  # None if English only.

    def options(self, language: str | None, translates: bool, prompt: str, temperature: float) -> Options:
        """`language` is a code such as "de" or "pt-BR", or an English name. By default a tuned model keeps its own."""
        name = (language or getattr(self._config, "language", None) or "").strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in ("", "auto") and f"<|{code}|>" not in (self._languages or ["<|en|>"]):
            raise InvalidRequestError(f"This model does not know the `language` {quote(language)}.", "language")
        if translates and not self._languages:
            raise InvalidRequestError("This model knows only English, so it cannot translate.", "model")
        return Options(
            self._languages.get(f"<|{code}|>"), translates, prompt, temperature * (temperature >= GREEDY_BELOW)
        )

    @torch.inference_mode()
    def transcribe(self, sound: Iterator[NDArray[np.float32]], options: Options) -> Transcription:
        rate, language_id, segments, start = self._extractor.sampling_rate, options.language_id, [], 0
        samples = np.zeros(0, np.float32)
        while len(samples := self._filled(samples, sound)):
            window = samples[: self._extractor.n_samples]
            num_done = len(window)
            if window.any():  # Whisper hears words in digital silence.
                encoded = self._encode(window)
                language_id = language_id or self._detect_language(encoded)
                decoded = self._decode_soundly(encoded, self._opening(options, language_id), options.temperature)
                spans, seconds = self._split(decoded, len(window) / rate, is_last=len(window) == len(samples))
                segments += [self._segment(decoded, start / rate, *span) for span in spans]
                num_done = min(num_done, round(seconds * rate))
            samples, start = samples[num_done:], start + num_done
        code = next((token.strip("<|>") for token, own in self._languages.items() if own == language_id), "en")
        return Transcription(LANGUAGES.get(code, code), start / rate, [own for own in segments if own.text.strip()])

    def _filled(self, samples: NDArray[np.float32], sound: Iterator[NDArray[np.float32]]) -> NDArray[np.float32]:
        """With more than a window's samples, unless the recording ends."""
        parts, count = [samples], len(samples)
        while count <= self._extractor.n_samples and (more := next(sound, None)) is not None:
            parts, count = [*parts, more], count + len(more)
        return np.concatenate(parts)

    def _encode(self, window: NDArray[np.float32]) -> Any:
        features = self._extractor(window, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        return self._model.get_encoder()(features.input_features.to(self._model.device, self._model.dtype))

    def _step(self, encoded: Any, token_ids: list[int], cache: Any = None) -> tuple[torch.Tensor, Any]:
        ids = torch.tensor([token_ids], device=self._model.device)
        output = self._model(encoder_outputs=encoded, decoder_input_ids=ids, cache=cache, use_cache=True)
        return output.logits[0].float().cpu(), output.cache

    def _detect_language(self, encoded: Any) -> int | None:
        if not (ids := [*self._languages.values()]):
            return None
        return ids[int(self._step(encoded, [self._config.decoder_start_token_id])[0][-1, ids].argmax())]

    def _opening(self, options: Options, language_id: int | None) -> list[int]:
        """The client's prompt goes before every window, as plain text. Half of the context is left for the answer."""
        prompt = self._tokenizer.encode_pieces([" " + options.prompt.strip()]) if options.prompt.strip() else []
        prompt = [token_id for token_id in prompt if token_id < self._config.eos_token_id]
        kept = prompt[5 - self._model.config.max_target_positions // 2 :]
        task = self._id("<|translate|>" if options.translates else "<|transcribe|>")
        start = [self._config.decoder_start_token_id, *([language_id, task] if language_id else [])]
        return [self._id("<|startofprev|>"), *kept, *start] if kept else start

    def _decode_soundly(self, encoded: Any, opening: list[int], least_temperature: float) -> _Decoded:
        tries = []
        for temperature in (least_temperature, *(own for own in _TEMPERATURES if own > least_temperature)):
            tries.append(self._decode(encoded, opening, temperature))
            if tries[-1].is_sound:
                return tries[-1]
        return max(tries, key=lambda own: (own.compression <= _MAX_COMPRESSION, own.mean_logprob))

    def _decode(self, encoded: Any, opening: list[int], temperature: float) -> _Decoded:
        """Samples with noise of its own, so that the same recording always gives the same text."""
        config, noise, output, total = self._config, torch.Generator().manual_seed(0), list[int](), 0.0
        suppress, blanks = SuppressTokensLogitsProcessor(config.suppress_tokens or []), config.begin_suppress_tokens
        timestamp_rules = WhisperTimeStampLogitsProcessor(config, begin_index=len(opening))
        logits, cache = self._step(encoded, opening)
        no_speech = logits[opening.index(config.decoder_start_token_id)].softmax(0)[config.no_timestamps_token_id - 1]
        while len(output) < self._model.config.max_target_positions // 2:
            logits[-1, [] if output else blanks or []] = -torch.inf
            ids = torch.tensor([opening + output])
            logprobs = timestamp_rules(ids, suppress(ids, logits[-1:]))[0].log_softmax(0)
            sampled = (logprobs / temperature).softmax(0).multinomial(1, generator=noise) if temperature else None
            token_id = int(logprobs.argmax() if sampled is None else sampled)
            total += float(logprobs[token_id])
            if token_id == config.eos_token_id:
                break
            output.append(token_id)
            logits, cache = self._step(encoded, [token_id], cache)
        text = self._text(output).encode()
        return _Decoded(
            output, temperature, total / (len(output) + 1), len(text) / len(zlib.compress(text)), float(no_speech)
        )

    def _split(
        self, decoded: _Decoded, seconds: float, is_last: bool
    ) -> tuple[list[tuple[float, float, list[int]]], float]:
        """The window's whole segments, with their times in it, and how many of its seconds are done with."""
        ids = [] if decoded.is_silence else decoded.token_ids
        marks = [place for place, token_id in enumerate(ids) if token_id >= self._first_timestamp]
        times = {place: min(seconds, (ids[place] - self._first_timestamp) * _TIMESTAMP_SECONDS) for place in marks}
        spans = [
            (times[first], times[last], ids[first : last + 1]) for first, last in pairwise(marks) if last > first + 1
        ]
        # A timestamp that opens a segment which never ends says that speech goes on past the window.
        goes_on = bool(spans) and marks[-2] == marks[-1] - 1 and spans[-1][1] > 0
        if goes_on and not (is_last and marks[-1] == len(ids) - 1 and seconds - spans[-1][1] < 1):
            return spans, spans[-1][1]
        unfinished = [(times[marks[-1]], seconds, ids[marks[-1] :])] if marks and marks[-1] < len(ids) - 1 else []
        return spans + unfinished, seconds

    def _segment(self, decoded: _Decoded, offset: float, start: float, end: float, token_ids: list[int]) -> Segment:
        times = round(offset * 100), round(offset + start, 2), round(offset + end, 2)
        scores = decoded.temperature, decoded.mean_logprob, decoded.compression, decoded.no_speech
        return Segment(*times, self._text(token_ids), token_ids, *scores)

    def _text(self, token_ids: list[int]) -> str:
        return str(
            self._tokenizer.pretrained.decode(
                [own for own in token_ids if own < self._config.eos_token_id], clean_up_tokenization_spaces=False
            )
        )
