"""A mixture of experts with a softmax router."""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.layer import Layer
from headrace.layers.mlp import Activation, GatedMLP
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Role, Vector


@dataclass(frozen=True, eq=False)
class MixtureOfExperts(Layer):
    """Every rank has a slice of every expert."""

    expert_size: int
    activation: Activation
    num_experts: int
    num_active: int
    renormalises: bool = True  # The weights of the experts that are picked add up to one.
    shared_expert_size: int = 0  # If set, every token also passes through this one, behind a sigmoid gate.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        copies = ops.dispatch(self, ops.matmul(self.router, x), x)
        routed = ops.combine(self.experts.forward(ops, copies))
        if not self.shared_expert_size:
            return routed
        return ops.add_gated(routed, self.shared_expert.forward(ops, x), ops.matmul(self.shared_expert_gate, x))

    @property
    def weights(self) -> list[Linear | Vector]:
        shared = [*self.shared_expert.weights, self.shared_expert_gate] if self.shared_expert_size else []
        return [self.router, *self.experts.weights, *shared]

    @cached_property
    def router(self) -> Linear:
        return Linear((Part.whole(f"{self.name}.gate", self.num_experts),), self.hidden_size, role=Role.ROUTER)

    @cached_property
    def experts(self) -> GatedMLP:
        sizes = self.hidden_size, self.expert_size
        name = f"{self.name}.experts.{{}}"
        return GatedMLP(name, *sizes, self.activation, num_experts=self.num_experts, rank=self.rank)

    @cached_property
    def shared_expert(self) -> GatedMLP:
        sizes = self.hidden_size, self.shared_expert_size
        return GatedMLP(f"{self.name}.shared_expert", *sizes, self.activation, rank=self.rank)

    @cached_property
    def shared_expert_gate(self) -> Linear:
        return Linear((Part.whole(f"{self.name}.shared_expert_gate", 1),), self.hidden_size, role=Role.GATE)
