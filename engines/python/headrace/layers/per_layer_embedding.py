"""Per-layer embeddings: each layer looks the token up again, in a table too large to multiply but cheap to index."""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.layer import Layer
from headrace.layers.mlp import Activation
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Table, Weights


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding(Layer):
    """The residual stream gates the sum of the table's slice and a projection of the token's first embedding.

    It is small, so every rank computes all of it.
    """

    table: Table
    number: int  # Of its slice.
    table_scale: float
    projection_norm: RMSNorm
    activation: Activation

    needs_all_reduce = False

    def forward(self, ops: Ops, x: Rows) -> Rows:
        gate = ops.matmul(self.gate, x)
        projected = ops.norm(ops.matmul(self.projection, ops.embedded), self.projection_norm)
        embedding = ops.add(projected, ops.look_up(self.table, self.number), self.table_scale)
        return ops.matmul(self.output, ops.activate(gate, embedding, self.activation))

    @property
    def weights(self) -> Weights:
        return [self.gate, self.projection, self.projection_norm.weight, self.table, self.output]

    @cached_property
    def gate(self) -> Linear:
        return Linear((Part.whole(f"{self.name}.per_layer_input_gate", self.table.slice_size),), self.hidden_size)

    @cached_property
    def projection(self) -> Linear:
        size = self.table.slice_size
        rows = range(self.number * size, (self.number + 1) * size)
        part = Part("model.per_layer_model_projection", self.table.num_slices * size, (rows,))
        return Linear((part,), self.hidden_size)

    @cached_property
    def output(self) -> Linear:
        return Linear((Part.whole(f"{self.name}.per_layer_projection", self.hidden_size),), self.table.slice_size)
