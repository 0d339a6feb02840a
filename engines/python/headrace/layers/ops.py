"""What a layer's forward pass is written in."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from headrace.layers.norm import RMSNorm
from headrace.layers.weights import Linear, Table, Vector

if TYPE_CHECKING:
    from headrace.layers.attention import Attention
    from headrace.layers.convolution import GatedConvolution
    from headrace.layers.delta_net import GatedDeltaNet
    from headrace.layers.latent_attention import LatentAttention
    from headrace.layers.mamba import Mamba2
    from headrace.layers.mlp import Activation
    from headrace.layers.moe import MixtureOfExperts

Rows = Any
"""A row for each token of the batch. Only the Ops that made it may look inside."""


class Residual(NamedTuple):
    """How an update joins the residual stream: hidden = (hidden + norm(update) * scale) * gain."""

    norm: RMSNorm | None
    scale: float
    gain: Vector | None


class Ops(Protocol):
    """The CPU's records the pass once, as a program of kernels. The GPU's launches kernels at every step.

    The CPU writes some results straight into the format that a matmul reads, so these may only go into matmuls: those
    of `add_and_norm`, `gated_matmul`, `activate`, `squared_relu`, `attend`, `delta_rule` and `dispatch`. A layer begins
    with a matmul of its input, which is the router's if it has one.
    """

    hidden: Rows  # The residual stream.
    embedded: Rows  # What `embed` gave.

    def embed(self, embedding: Linear) -> Rows:
        """Also sets the residual stream to zero."""

    def look_up(self, table: Table, number: int) -> Rows:
        """One slice of each token's row."""

    def add_and_norm(self, update: Rows, residual: Residual, norm: RMSNorm | None) -> Rows:
        """Adds the update to the residual stream, and returns the stream's norm, or else the stream itself."""

    def norm(self, rows: Rows, norm: RMSNorm) -> Rows: ...

    def add(self, total: Rows, addend: Rows, scale: float = 1.0, gate: Rows | None = None) -> Rows:
        """total + addend * scale * sigmoid(gate), with one gate for each row. It overwrites `total`."""

    def add_given(self, total: Rows, number: int) -> Rows:
        """Adds one of the additions of the batch's GivenRows. It overwrites `total`."""

    def matmul(self, linear: Linear, x: Rows) -> Rows:
        """With the bias, and each row's LoRA adapter."""

    def gated_matmul(self, linear: Linear, x: Rows, activation: "Activation") -> Rows:
        """`activate`, fused with the matmul that gives its gate and its up. If it is not gated, the up is 1."""

    def activate(self, gate: Rows, up: Rows, activation: "Activation") -> Rows:
        """activation(gate) * up"""

    def squared_relu(self, rows: Rows) -> Rows: ...

    def attend(self, layer: "Attention", qkv: Rows, gate: Rows | None) -> Rows:
        """Applies the norms and RoPE, caches keys and values, attends, and multiplies by sigmoid(gate)."""

    def join_latents(self, layer: "LatentAttention", queries: tuple[Rows, Rows], key: tuple[Rows, Rows]) -> Rows:
        """The `qkv` for `attend`, without values. Each head is given as its latent part and its rotary part.

        In the result, each half of a head is half of its rotary part and then half of its latent part.
        """

    def delta_rule(self, layer: "GatedDeltaNet", qkvz: Rows, ba: Rows) -> Rows:
        """All that lies between the layer's input projections and its output projection. So do the next two."""

    def selective_scan(self, layer: "Mamba2", projected: Rows) -> Rows: ...

    def gated_convolution(self, layer: "GatedConvolution", projected: Rows) -> Rows: ...

    def dispatch(self, layer: "MixtureOfExperts", scores: Rows, x: Rows) -> Rows:
        """Copies each row to its top experts. Until `combine`, a matmul with experts uses each copy's own."""

    def combine(self, results: Rows) -> Rows:
        """Sums each row's results, weighted by the router."""

    def all_reduce(self, part: Rows) -> Rows:
        """The sum over all ranks."""

    def logits(self, lm_head: Linear, x: Rows, softcap: float | None) -> Rows: ...

    def states(self, x: Rows) -> Rows:
        """The result of an `add_and_norm` whose norm is kept, as plain floats."""
