"""A gated short convolution: output = C * conv(B * x), over each channel's last few tokens."""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.cache import Recurrent
from headrace.layers.layer import Layer
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Vector, Weights


@dataclass(frozen=True, eq=False)
class GatedConvolution(Layer):
    """Ranks divide the channels."""

    conv_width: int
    has_conv_bias: bool

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.output, ops.gated_convolution(self, ops.matmul(self.input, x)))

    @property
    def weights(self) -> Weights:
        return [weight for weight in (self.input, self.conv, self.conv_bias, self.output) if weight]

    @cached_property
    def cache(self) -> Recurrent:
        return Recurrent.of_convolution(len(self._channels), self.conv_width)

    @cached_property
    def input(self) -> Linear:
        """B, C and x."""
        return Linear(tuple(self._part("in_proj", 3, number) for number in range(3)), self.hidden_size)

    @cached_property
    def conv(self) -> Vector:
        return Vector((self._part("conv.weight"),), row_shape=(1, self.conv_width))

    @cached_property
    def conv_bias(self) -> Vector | None:
        return Vector((self._part("conv.bias"),)) if self.has_conv_bias else None

    @cached_property
    def output(self) -> Linear:
        part = Part.whole(f"{self.name}.out_proj", self.hidden_size)
        return Linear((part,), self.hidden_size, self._channels, len(self._channels))

    @property
    def _channels(self) -> range:
        return self.rank.share(self.hidden_size)

    def _part(self, name: str, num_parts: int = 1, number: int = 0) -> Part:
        first, own = number * self.hidden_size, self._channels
        rows = range(first + own.start, first + own.stop)
        return Part(f"{self.name}.{name}", num_parts * self.hidden_size, (rows,), head_size=len(own))
