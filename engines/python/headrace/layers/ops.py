"""What a layer's forward pass is written in."""

from typing import TYPE_CHECKING, Any, Protocol

from headrace.layers.weights import Linear

if TYPE_CHECKING:
    from headrace.layers.attention import Attention
    from headrace.layers.delta_net import GatedDeltaNet
    from headrace.layers.mlp import Activation
    from headrace.layers.moe import MixtureOfExperts
    from headrace.layers.norm import RMSNorm

Rows = Any
"""A row for each token of the batch. Only the Ops that made it may look inside."""


class Ops(Protocol):
    """The CPU's records the pass once, as a program of kernels. The GPU's launches kernels at every step.

    The results of `add_and_norm`, `gated_matmul`, `attend`, `delta_rule` and `dispatch` may only go into matmuls,
    and a router's must come first. The CPU writes them straight into the format that the matmul reads.
    """

    def embed(self, embedding: Linear) -> Rows:
        """Also sets the residual stream to zero."""

    def add_and_norm(self, update: Rows, update_norm: "RMSNorm | None", update_scale: float, norm: "RMSNorm") -> Rows:
        """Adds update_norm(update) * update_scale to the residual stream, and returns the stream's norm."""

    def matmul(self, linear: Linear, x: Rows) -> Rows:
        """With the bias, and each row's LoRA adapter."""

    def gated_matmul(self, linear: Linear, x: Rows, activation: "Activation") -> Rows:
        """activation(gate(x)) * up(x)"""

    def attend(self, layer: "Attention", qkv: Rows, gate: Rows | None) -> Rows:
        """Applies the QK norm and RoPE, caches keys and values, attends, and multiplies by sigmoid(gate)."""

    def delta_rule(self, layer: "GatedDeltaNet", qkvz: Rows, ba: Rows) -> Rows:
        """All that lies between the layer's input projections and its output projection."""

    def dispatch(self, layer: "MixtureOfExperts", scores: Rows, x: Rows) -> Rows:
        """Copies each row to its top experts. Until `combine`, a matmul with experts uses each copy's own."""

    def combine(self, results: Rows) -> Rows:
        """Sums each row's results, weighted by the router."""

    def add_gated(self, total: Rows, addend: Rows, gate: Rows) -> Rows:
        """total + sigmoid(gate) * addend, with one gate for each row."""

    def all_reduce(self, part: Rows) -> Rows:
        """The sum over all ranks."""

    def logits(self, lm_head: Linear, x: Rows, softcap: float | None) -> Rows: ...
