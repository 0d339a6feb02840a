"""Calls an ONNX decoder, under Optimum's or SparseML's names for its inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.onnx.session import dtype_of

Array = NDArray[Any]
Past = list[Array]
"""The keys and values of each layer, as [row, head, position, dimension]. A shorter row is padded on the left."""

_PAST = "past_key_values"
_POSITIONS = ("position_ids", "positions")
_OTHERS = ("input_ids", "attention_mask", "causal_mask", "use_cache_branch", "token_type_ids", *_POSITIONS)


class Decoder:
    """Wraps a session. A graph's dimension is an integer if it is fixed, as after DeepSparse has loaded the file."""

    def __init__(self, session: Any, config: Any) -> None:
        self._session = session
        inputs = {arg.name: arg for arg in session.get_inputs()}
        self._pasts = [arg for name, arg in inputs.items() if name.startswith(_PAST)]
        self._dtypes = {name: dtype_of(arg) for name, arg in inputs.items() if not name.startswith(_PAST)}
        if not self._pasts or any(len(arg.shape) != 4 for arg in self._pasts):
            raise ValueError(f"the ONNX file has no {_PAST} of [batch, head, position, size]; export it with its cache")
        if unknown := self._dtypes.keys() - _OTHERS:
            raise ValueError(f"the ONNX file has an input that a decoder should not need: {min(unknown)}")
        self._outputs = ["logits", *(arg.name.replace(_PAST, "present", 1) for arg in self._pasts)]
        num_rows, num_tokens = (_fixed(size) for size in inputs["input_ids"].shape)
        if (num_rows or 1, num_tokens or 1) != (1, 1):
            raise ValueError(f"the ONNX file takes only {inputs['input_ids'].shape} tokens; export it with free sizes")
        self.takes_one_token = num_tokens == 1
        self.takes_rows = num_rows is None and bool(self._dtypes.keys() & _POSITIONS)
        # The cached branch of a merged graph was traced with one token, and may have no causal mask.
        self.chunks_prefill = "use_cache_branch" not in inputs
        self.fixed_length = _fixed(self._pasts[0].shape[2])
        self._config = config

    def empty_past(self) -> Past:
        def shape(arg: Any) -> tuple[int, ...]:
            heads = _fixed(arg.shape[1]) or getattr(
                self._config, "num_key_value_heads", self._config.num_attention_heads
            )
            return 1, heads, 0, _fixed(arg.shape[3]) or self._config.hidden_size // self._config.num_attention_heads

        return [np.zeros(shape(arg), dtype_of(arg)) for arg in self._pasts]

    def token_bytes(self) -> int:
        return sum(array.shape[1] * array.shape[3] * array.itemsize for array in self.empty_past())

    def forward(self, token_ids: Array, starts: Array, past: Past) -> tuple[Array, Past]:
        """`starts` is each row's length so far. Returns [row, token, vocabulary] logits, and the longer past."""
        past = [padded(array, self.fixed_length) for array in past] if self.fixed_length else past
        width, count = past[0].shape[2], token_ids.shape[1]
        places = np.arange(width + count)
        mask = places >= (width - starts)[:, None]
        values: dict[str, Any] = {"input_ids": token_ids, "attention_mask": mask, "use_cache_branch": [width > 0]}
        values |= {"token_type_ids": 0 * token_ids, **dict.fromkeys(_POSITIONS, starts[:, None] + np.arange(count))}
        if "causal_mask" in self._dtypes:
            values["causal_mask"] = mask[:, None, None] & (places <= places[width:, None])
        feed = {name: np.asarray(values[name], dtype) for name, dtype in self._dtypes.items()}
        logits, *present = self._session.run(
            self._outputs, feed | {a.name: b for a, b in zip(self._pasts, past, strict=True)}
        )
        return logits, [array[:, :, -(starts.max() + count) :] for array in present]


def padded(array: Array, length: int) -> Array:
    return np.pad(array, [(0, 0), (0, 0), (length - array.shape[2], 0), (0, 0)])


def _fixed(dimension: Any) -> int | None:
    return dimension if isinstance(dimension, int) else None
