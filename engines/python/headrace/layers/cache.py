"""How a layer declares what it keeps between steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil

from headrace.contracts.cache import Footprint

_STATE_ITEM_BYTES = 4  # Rounding the state between steps would make the bits depend on how a prompt was chunked.


@dataclass(frozen=True, slots=True)
class KeysAndValues:
    """Of every token, or with a `window` of only that many."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None
    has_values: bool = True  # If not, the keys serve as the values too.

    def padded(self, multiple: int) -> "KeysAndValues":
        return replace(self, head_size=_round_up(self.head_size, multiple))

    @property
    def num_values(self) -> int:
        """For each token."""
        return (1 + self.has_values) * self.num_kv_heads * self.head_size


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A [key_size, value_size] matrix for each value head, and the latest inputs of a short convolution."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @classmethod
    def of_convolution(cls, num_channels: int, conv_width: int) -> "Recurrent":
        """With no matrix."""
        return cls(0, 1, 0, num_channels, conv_width)

    def padded(self, multiple: int) -> "Recurrent":
        key_size, value_size = (_round_up(size, multiple) for size in (self.key_size, self.value_size))
        return replace(self, key_size=key_size, value_size=value_size)

    @property
    def num_channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size

    @property
    def num_values(self) -> int:
        """For each sequence."""
        return self.conv_width * self.num_channels + self.num_value_heads * self.key_size * self.value_size


Cache = KeysAndValues | Recurrent


def footprint_of(caches: Iterable[Cache], kv_item_bytes: float, head_multiple: int = 1) -> Footprint:
    """`head_multiple` is what the device pads the size of a head to."""
    full_bytes = window_bytes = window = state_bytes = 0
    for cache in (cache.padded(head_multiple) for cache in caches):
        if isinstance(cache, Recurrent):
            state_bytes += cache.num_values * _STATE_ITEM_BYTES
        elif cache.window:
            window_bytes, window = window_bytes + ceil(cache.num_values * kv_item_bytes), max(window, cache.window)
        else:
            full_bytes += ceil(cache.num_values * kv_item_bytes)
    return Footprint(full_bytes, window_bytes, window, state_bytes)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
