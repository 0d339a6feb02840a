"""The model configs and workloads that are measured."""

from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig

STREAMS = (128, 1, 16)  # Most important first, since a contender may run out of time.
CONTENDERS = {"native": "Headrace", "generate": "`generate`", "batching": "Continuous batching"}


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    layers: int
    is_tied: bool
    seconds: tuple[int, int, int]  # Each contender's time limit, loading and compiling included.
    heads: tuple[int, int] = (32, 8)
    vocab_size: int = 128_256
    prompt_tokens: int = 128
    output_tokens: int = 256

    def config(self) -> Any:
        return LlamaConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads[0],
            num_key_value_heads=self.heads[1],
            tie_word_embeddings=self.is_tied,
            max_position_embeddings=8192,
            rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
            bos_token_id=None,
            eos_token_id=None,
        )

    @property
    def num_step_bytes(self) -> int:
        """The bytes of bfloat16 weights that each step reads: the layers' matmuls and the LM head."""
        attention = 2 * self.hidden * (self.heads[0] + self.heads[1]) // self.heads[0]
        return 2 * self.hidden * (self.layers * (attention + 3 * self.inner) + self.vocab_size)


SHAPES = {
    "1B": Shape(2048, 8192, 16, is_tied=True, seconds=(50, 105, 50)),
    "8B": Shape(4096, 14336, 32, is_tied=False, seconds=(85, 195, 85)),
    "tiny": Shape(32, 64, 1, False, (200, 200, 200), heads=(2, 1), vocab_size=99, prompt_tokens=3, output_tokens=3),
}
