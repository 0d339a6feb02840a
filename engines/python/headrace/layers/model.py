"""A model: an embedding, a list of residual blocks, and for a decoder an LM head."""

from dataclasses import dataclass, replace
from functools import cached_property

from headrace.layers.attention import Attention
from headrace.layers.cache import Cache
from headrace.layers.layer import Layer
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Residual, Rows
from headrace.layers.rank import ONLY_RANK, Rank
from headrace.layers.weights import Linear, Part, Role, Table, Vector, Weights


@dataclass(frozen=True, slots=True)
class Block:
    """hidden = (hidden + post_norm(layer(norm(hidden))) * scale) * gain. A transformer's layer is two of these."""

    norm: RMSNorm | None
    layer: Layer
    post_norm: RMSNorm | None = None
    scale: float = 1.0
    gain: Vector | None = None  # One number.

    @property
    def weights(self) -> Weights:
        norms = [weight for norm in (self.norm, self.post_norm) if norm for weight in norm.weights]
        return [*norms, *([self.gain] if self.gain else []), *self.layer.weights]


@dataclass(frozen=True, eq=False)
class Model:
    vocab_size: int
    blocks: list[Block]
    norm: RMSNorm
    ties_embeddings: bool
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    additions: tuple[int, ...] = ()  # After each of these numbers of blocks, a batch may add vectors of its own.
    is_causal: bool = True  # If not, a sequence is one chunk, and no cache outlives its step.
    has_lm_head: bool = True
    rank: Rank = ONLY_RANK

    def forward(self, ops: Ops) -> Rows:
        """The hidden states. Each block's update is added by the next norm, in one fused operation."""
        update, residual = ops.embed(self.embedding), Residual(None, self.embedding_scale, None)
        update = self._with_additions(ops, update, 0)
        for num_blocks, block in enumerate(self.blocks, start=1):
            update = block.layer.forward(ops, ops.add_and_norm(update, residual, block.norm))
            update = ops.all_reduce(update) if block.layer.needs_all_reduce else update
            update = self._with_additions(ops, update, num_blocks)
            residual = Residual(block.post_norm, block.scale, block.gain)
        return ops.add_and_norm(update, residual, self.norm)

    def logits(self, ops: Ops, hidden_states: Rows) -> Rows:
        """With no LM head, the hidden states themselves. Then the last norm must be kept."""
        if not self.has_lm_head:
            return ops.states(hidden_states)
        return ops.all_reduce(ops.logits(self.lm_head, hidden_states, self.logit_softcap))

    def on_rank(self, rank: Rank) -> "Model":
        blocks = [replace(block, layer=block.layer.on_rank(rank)) for block in self.blocks]
        return replace(self, blocks=blocks, rank=rank)

    @cached_property
    def embedding(self) -> Linear:
        return Linear(self._vocabulary("model.embed_tokens"), self.norm.size, role=Role.EMBEDDING)

    @cached_property
    def lm_head(self) -> Linear:
        tied_to = self.embedding if self.ties_embeddings else None
        return Linear(self._vocabulary("lm_head"), self.norm.size, role=Role.LM_HEAD, tied_to=tied_to)

    @cached_property
    def weights(self) -> Weights:
        """Each once, though layers may share some."""
        in_blocks = dict.fromkeys(weight for block in self.blocks for weight in block.weights)
        return [self.embedding, *[self.lm_head] * self.has_lm_head, *self.norm.weights, *in_blocks]

    @property
    def tables(self) -> list[Table]:
        return [weight for weight in self.weights if isinstance(weight, Table)]

    @property
    def linears(self) -> list[Linear]:
        return [weight for weight in self.weights if isinstance(weight, Linear)]

    @property
    def num_weights(self) -> int:
        return sum(weight.num_weights for weight in self.weights if not isinstance(weight, Vector))

    @property
    def lora_targets(self) -> list[Linear]:
        return [linear for linear in self.linears if linear.is_lora_target]

    @property
    def caches(self) -> dict[str, Cache]:
        """By the layer's name."""
        return {block.layer.name: block.layer.cache for block in self.blocks if block.layer.cache}

    @property
    def max_world_size(self) -> int:
        return min(block.layer.max_world_size or self.vocab_size for block in self.blocks)

    def rope_bytes(self, max_model_len: int) -> list[bytes]:
        """The frequencies in use, which some scalings work out from the context's length."""
        ropes = dict.fromkeys(block.layer.rope for block in self.blocks if isinstance(block.layer, Attention))
        return [rope.table(max_model_len).tobytes() for rope in ropes]

    def _with_additions(self, ops: Ops, update: Rows, num_blocks: int) -> Rows:
        return ops.add_given(update, self.additions.index(num_blocks)) if num_blocks in self.additions else update

    def _vocabulary(self, name: str) -> tuple[Part]:
        return (Part(name, self.vocab_size, (self.rank.share(self.vocab_size),)),)
