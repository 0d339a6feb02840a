"""Mixtures of experts."""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.layer import Layer
from headrace.layers.mlp import MLP
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Role, Vector, Weights


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's experts and their weights follow from the router's scores."""

    num_experts: int
    num_active: int
    renormalises: bool = True  # The weights of the experts that are picked add up to one.
    uses_sigmoid: bool = False  # In place of a softmax.
    scale: float = 1.0  # Of the final weights.
    num_groups: int = 1
    num_active_groups: int = 1  # Experts come only from the groups whose best two score highest.


@dataclass(frozen=True, eq=False)
class MixtureOfExperts(Layer):
    """Every rank has a slice of every expert. Two projections adapt experts that are narrower than the layer."""

    routing: Routing
    experts: MLP
    shared_expert: MLP | None = None  # Every token also passes through it.
    has_shared_gate: bool = False  # A sigmoid gate on the shared expert.
    router_name: str = "gate"
    choice_bias: Vector | None = None  # Added to the scores for the choice of experts, but not for their weights.
    expert_scales: Vector | None = None  # A factor of each expert's weight.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        routed = self.mix(ops, ops.matmul(self.router, x), x)
        if not self.shared_expert:
            return routed
        gate = ops.matmul(self.shared_gate, x) if self.shared_gate else None
        return ops.add(routed, self.shared_expert.forward(ops, x), gate=gate)

    def mix(self, ops: Ops, scores: Rows, x: Rows) -> Rows:
        x = ops.matmul(self.projections[0], x) if self.projections else x
        routed = ops.combine(self.experts.forward(ops, ops.dispatch(self, scores, x)))
        return ops.matmul(self.projections[1], routed) if self.projections else routed

    @property
    def weights(self) -> Weights:
        optional: Weights = [weight for weight in (self.shared_gate, self.choice_bias, self.expert_scales) if weight]
        shared = self.shared_expert.weights if self.shared_expert else []
        return [self.router, *self.experts.weights, *shared, *self.projections, *optional]

    @cached_property
    def router(self) -> Linear:
        return self._linear(self.router_name, self.routing.num_experts, self.hidden_size, Role.ROUTER)

    @cached_property
    def shared_gate(self) -> Linear | None:
        return self._linear("shared_expert_gate", 1, self.hidden_size, Role.GATE) if self.has_shared_gate else None

    @cached_property
    def projections(self) -> tuple[Linear, ...]:
        wide, narrow = self.hidden_size, self.experts.hidden_size
        both = self._linear("fc1_latent_proj", narrow, wide), self._linear("fc2_latent_proj", wide, narrow)
        return both if narrow != wide else ()

    def _linear(self, name: str, num_outputs: int, num_inputs: int, role: Role = Role.BLOCK) -> Linear:
        return Linear((Part.whole(f"{self.name}.{name}", num_outputs),), num_inputs, role=role)


@dataclass(frozen=True, eq=False)
class ExpertsBesideMLP(Layer):
    """The sum of a dense MLP and a mixture, each normalised. The mixture reads the residual stream by its own norms."""

    mlp: MLP
    mlp_post_norm: RMSNorm
    mixture: MixtureOfExperts
    router_norm: RMSNorm
    mixture_norm: RMSNorm
    mixture_post_norm: RMSNorm

    needs_all_reduce = False

    def forward(self, ops: Ops, x: Rows) -> Rows:
        dense = ops.norm(ops.all_reduce(self.mlp.forward(ops, x)), self.mlp_post_norm)
        scores = ops.matmul(self.mixture.router, ops.norm(ops.hidden, self.router_norm))
        routed = self.mixture.mix(ops, scores, ops.norm(ops.hidden, self.mixture_norm))
        return ops.add(dense, ops.norm(ops.all_reduce(routed), self.mixture_post_norm))

    @property
    def weights(self) -> Weights:
        norms = self.mlp_post_norm, self.router_norm, self.mixture_norm, self.mixture_post_norm
        return [*self.mlp.weights, *self.mixture.weights, *(norm.weight for norm in norms)]
