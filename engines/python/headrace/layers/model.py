"""A decoder: an embedding, a list of residual blocks, and an LM head."""

from dataclasses import dataclass, replace
from functools import cached_property

from headrace.layers.cache import Cache
from headrace.layers.layer import Layer
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Rows
from headrace.layers.rank import ONLY_RANK, Rank
from headrace.layers.weights import Linear, Part, Role, Vector


@dataclass(frozen=True, slots=True)
class Block:
    """hidden += post_norm(layer(norm(hidden))) * scale. A transformer's layer is two of these."""

    norm: RMSNorm
    layer: Layer
    post_norm: RMSNorm | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Model:
    vocab_size: int
    blocks: list[Block]
    norm: RMSNorm
    ties_embeddings: bool
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    rank: Rank = ONLY_RANK

    def forward(self, ops: Ops) -> Rows:
        """The hidden states. Each block's update is added by the next norm, in one fused operation."""
        update, post_norm, scale = ops.all_reduce(ops.embed(self.embedding)), None, self.embedding_scale
        for block in self.blocks:
            x = ops.add_and_norm(update, post_norm, scale, block.norm)
            update, post_norm, scale = ops.all_reduce(block.layer.forward(ops, x)), block.post_norm, block.scale
        return ops.add_and_norm(update, post_norm, scale, self.norm)

    def logits(self, ops: Ops, hidden_states: Rows) -> Rows:
        return ops.all_reduce(ops.logits(self.lm_head, hidden_states, self.logit_softcap))

    def on_rank(self, rank: Rank) -> "Model":
        blocks = [replace(block, layer=replace(block.layer, rank=rank)) for block in self.blocks]
        return replace(self, blocks=blocks, rank=rank)

    @cached_property
    def embedding(self) -> Linear:
        return Linear(self._vocabulary("model.embed_tokens"), self.norm.size, role=Role.EMBEDDING)

    @cached_property
    def lm_head(self) -> Linear:
        tied_to = self.embedding if self.ties_embeddings else None
        return Linear(self._vocabulary("lm_head"), self.norm.size, role=Role.LM_HEAD, tied_to=tied_to)

    @cached_property
    def weights(self) -> list[Linear | Vector]:
        weights: list[Linear | Vector] = [self.embedding, self.lm_head, self.norm.weight]
        for block in self.blocks:
            weights += [*(norm.weight for norm in (block.norm, block.post_norm) if norm), *block.layer.weights]
        return weights

    @property
    def linears(self) -> list[Linear]:
        return [weight for weight in self.weights if isinstance(weight, Linear)]

    @property
    def lora_targets(self) -> list[Linear]:
        return [linear for linear in self.linears if linear.is_lora_target]

    @property
    def caches(self) -> dict[Layer, Cache]:
        return {block.layer: block.layer.cache for block in self.blocks if block.layer.cache}

    @property
    def max_world_size(self) -> int:
        return min(block.layer.max_world_size or self.vocab_size for block in self.blocks)

    def _vocabulary(self, name: str) -> tuple[Part]:
        return (Part(name, self.vocab_size, (self.rank.share(self.vocab_size),)),)
