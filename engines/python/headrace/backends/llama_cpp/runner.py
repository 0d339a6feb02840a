"""Runs many sequences in one llama.cpp batch, over one cache that they share."""

import ctypes
import logging
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import llama_cpp as llama
import numpy as np

from headrace.backends import sizing
from headrace.backends.llama_cpp.tokenizer import GgufTokenizer
from headrace.contracts.cache import CacheSize, Footprint
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Capabilities, Chunk, Logits, Runner, bounded_batches
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BLOCK_SIZE = 16  # Blocks only count the KV cache's cells. llama.cpp decides where they lie.
_MAX_SEQUENCES = 256  # llama.cpp's limit.
_USUAL_CACHE_TOKENS = 16384  # llama.cpp touches its whole KV cache at the start, so it does not get all free memory.
_LOG_ERROR = 4
_errors: deque[str] = deque(maxlen=3)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: Any) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


def start_library() -> None:
    llama.llama_log_set(_keep_errors, ctypes.c_void_p())
    llama.llama_backend_init()


def load(plan: LoadPlan, settings: Settings) -> Runner:
    start_library()
    options = llama.llama_model_default_params()
    options.n_gpu_layers = 0 if plan.share.device == "cpu" else options.n_gpu_layers
    options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # Not mapped, so that the file may be replaced while it serves.
    model = llama.llama_model_load_from_file(plan.weights.encode(), options)
    if not model:
        raise ConfigError(f"{plan.weights}: llama.cpp cannot load it: {'; '.join(_errors)}")
    is_exact = settings["option.dtype"] == "fp32"
    capabilities = _capabilities(model, plan, settings, 4 if is_exact else 2)
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max = capabilities.num_blocks * _BLOCK_SIZE, capabilities.max_sequences
    options.n_batch = capabilities.max_step_tokens  # A longer batch would abort the process.
    options.n_threads = options.n_threads_batch = plan.share.num_threads
    options.kv_unified = True  # Or each sequence would get an equal part, whatever it needs.
    if is_exact:
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED  # It would round the KV cache to float16.
    context = llama.llama_init_from_model(model, options)
    if not context:
        raise ConfigError(f"{plan.weights}: llama.cpp cannot run it: {'; '.join(_errors)}")
    tokenizer = GgufTokenizer(model, settings)
    runner = LlamaCppRunner(context, tokenizer, tokenizer.vocab_size, capabilities)
    weakref.finalize(runner, lambda: (llama.llama_free(context), llama.llama_model_free(model))).atexit = False
    return runner


def _capabilities(model: Any, plan: LoadPlan, settings: Settings, value_bytes: int) -> Capabilities:
    if settings["option.max_rolling_batch_size"] > _MAX_SEQUENCES:
        raise settings.error("option.max_rolling_batch_size", f"llama.cpp takes at most {_MAX_SEQUENCES}")
    length = sizing.context_length(
        SimpleNamespace(max_position_embeddings=llama.llama_model_n_ctx_train(model)), settings
    )
    num_heads = llama.llama_model_n_layer(model) * max(1, llama.llama_model_n_head_kv(model))
    token_bytes = num_heads * (_head_size(model, "key") + _head_size(model, "value")) * value_bytes
    most = max(_USUAL_CACHE_TOKENS, settings["option.max_model_len"] or 0)
    sizes = (Footprint(token_bytes), llama.llama_model_size(model), most)
    paged = sizing.paged_capabilities(plan.share, settings, length, _BLOCK_SIZE, *sizes)
    return replace(paged, shares_blocks=False, cache_size=CacheSize())  # The library takes all its memory at once.


def _head_size(model: Any, kind: str) -> int:
    """A file states it where the heads do not simply divide the hidden size, as in Qwen3 and Gemma."""
    stated = read_metadata(model, f"{read_metadata(model, 'general.architecture')}.attention.{kind}_length")
    return int(stated or llama.llama_model_n_embd(model) // max(1, llama.llama_model_n_head(model)))


def read_metadata(model: Any, key: str) -> str:
    """Empty if the file has no such key."""
    text = ctypes.create_string_buffer(128)
    llama.llama_model_meta_val_str(model, key.encode(), text, len(text))
    return text.value.decode()


class LlamaCppRunner:
    def __init__(self, context: Any, tokenizer: Tokenizer, vocab_size: int, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.capabilities = capabilities
        self._context = context
        self._batch = llama.llama_batch_init(capabilities.max_step_tokens, 0, 1)
        self._sequence_ids: dict[int, int] = {}  # By a sequence's first block.

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        self._assign_ids(batch)
        for part in bounded_batches(batch):
            wanted = self._fill(part)
            if status := llama.llama_decode(self._context, self._batch):
                raise RuntimeError(f"llama_decode gave {status}: {'; '.join(_errors)}")
            for row in wanted:
                yield np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (1, self.vocab_size))

    def _assign_ids(self, batch: Sequence[Chunk]) -> None:
        for ended in self._sequence_ids.keys() - {chunk.block_ids[0] for chunk in batch if chunk.start}:
            llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), self._sequence_ids.pop(ended), -1, -1)
        taken = set(self._sequence_ids.values())
        free = (seq_id for seq_id in range(self.capabilities.max_sequences) if seq_id not in taken)
        self._sequence_ids |= {chunk.block_ids[0]: next(free) for chunk in batch if not chunk.start}

    def _fill(self, chunks: Sequence[Chunk]) -> list[int]:
        """Returns the rows that will have logits."""
        batch, row = self._batch, 0
        wanted: list[int] = []
        for chunk in chunks:
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                batch.token[row], batch.pos[row], batch.n_seq_id[row] = token_id, position, 1
                batch.seq_id[row][0] = self._sequence_ids[chunk.block_ids[0]]
                batch.logits[row] = position >= chunk.end - chunk.num_logits
                row += 1
            wanted += range(row - chunk.num_logits, row)
        batch.n_tokens = row
        return wanted
