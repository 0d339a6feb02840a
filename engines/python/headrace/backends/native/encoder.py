"""Runs an encoder, or a decoder without its LM head, on either device's runner."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.classifier import classifier_of, load_classifier
from headrace.backends.native.loader import load_on_device
from headrace.backends.native.weights import WeightReader
from headrace.backends.sizing import context_length, whole_text_capabilities
from headrace.checkpoints.config import load_config
from headrace.checkpoints.stored_weights import open_weights
from headrace.contracts.plan import EncoderPlan
from headrace.contracts.runner import Chunk, EncoderRunner, GivenRows, Runner
from headrace.contracts.settings import Settings
from headrace.layers.encoder import Encoder
from headrace.models import build_encoder

Floats = NDArray[np.float32]


def load(plan: EncoderPlan, settings: Settings) -> EncoderRunner:
    config = load_config(plan.load.weights, settings.with_value("option.trust_remote_code", "false"))
    encoder, stored = build_encoder(config), open_weights(Path(plan.load.weights), config)
    num_reserved = 0 if encoder.padding_id is None else encoder.padding_id + 1
    length = min(plan.max_tokens, context_length(config, settings), config.max_position_embeddings - num_reserved)
    runner = load_on_device(encoder.model, length, stored, cast(Any, None), plan.load, settings)
    return NativeEncoder(encoder, WeightReader(stored, encoder.model), runner, plan, settings)


class NativeEncoder:
    def __init__(
        self,
        encoder: Encoder,
        reader: WeightReader,
        runner: Runner,
        plan: EncoderPlan,
        settings: Settings,
    ) -> None:
        self.vocab_size, self.capabilities = runner.vocab_size, runner.capabilities
        if not encoder.model.is_causal:
            self.capabilities = whole_text_capabilities(plan.load.share, settings, runner.capabilities.max_model_len)
        self._encoder, self._runner = encoder, runner
        self._tables = [reader.vectors(table)[0] for table in (encoder.position_table, encoder.type_table) if table]
        classifier = classifier_of(encoder, reader, plan.scored_ids) if plan.classifies else None
        self._classify = classifier and load_classifier(classifier, reader)
        self._wants_first = bool(classifier and classifier.pooling == "first")
        self._wants_all = bool(classifier and classifier.pooling == "mean")

    def run(self, batch: Sequence[Chunk]) -> Iterable[Floats]:
        batch = batch if self._encoder.model.is_causal else self._as_whole_texts(batch)
        is_on_gpu = self._runner.capabilities.logits_device
        slices = [np.array(rows.float().cpu().numpy() if is_on_gpu else rows) for rows in self._runner.run(batch)]
        ends = [*accumulate(chunk.num_logits for chunk in batch if chunk.num_logits)]
        states = np.split(slices[0], ends[:-1]) if slices else []  # With no LM head, a Runner gives one slice.
        return map(self._classify, states) if self._classify else states

    def _as_whole_texts(self, batch: Sequence[Chunk]) -> list[Chunk]:
        """Gives each text blocks for this step, and lets its tokens see each other."""
        chunks, sizes, num_blocks = [], self._runner.capabilities, 0
        for chunk in batch:
            length, positions = chunk.end, np.arange(chunk.end)
            first_block, num_blocks = num_blocks, num_blocks + -(-length // sizes.block_size)
            # The last layer runs only for a chunk's last rows. So a text is reversed if only its first token matters.
            order = slice(None, None, -1 if self._wants_first else 1)
            own = {"last_seen": [length - 1] * length, "num_logits": length if self._wants_all else chunk.num_logits}
            if sizes.window:
                own["window_last_seen"] = np.minimum(positions + sizes.window - 1, length - 1).tolist()
            if self._tables:
                own["given"] = GivenRows(range(length), b"", self._learnt_additions(chunk)[order].tobytes())
            elif self._wants_first:
                own["rope_positions"] = positions[order, None].repeat(3, 1).tolist()
            blocks = range(first_block, num_blocks)
            chunks.append(replace(chunk, token_ids=chunk.token_ids[order], block_ids=blocks, **own))  # type: ignore[arg-type]
        return chunks

    def _learnt_additions(self, chunk: Chunk) -> Floats:
        (by_position, by_type), padding_id, rows = self._tables, self._encoder.padding_id, np.arange(chunk.end)
        if padding_id is not None:
            is_text = np.array(chunk.token_ids) != padding_id
            rows = is_text.cumsum() * is_text + padding_id
        return np.asarray(by_position[rows] + by_type[chunk.type_ids or 0])
