"""The content of a request or an answer."""

from collections.abc import Iterable, Mapping
from typing import Any


class PairList:
    """Ordered pairs, whose keys may repeat or be None."""

    def __init__(
        self,
        keys: Iterable[Any] | None = None,
        values: Iterable[Any] | None = None,
        pair_list: Iterable[tuple[Any, Any]] | None = None,
        pair_map: Mapping[Any, Any] | None = None,
    ) -> None:
        pairs = [*zip(keys or (), values or (), strict=True), *(pair_list or ()), *(pair_map or {}).items()]
        self.keys = [key for key, _ in pairs]
        self.values = [value for _, value in pairs]

    def add(self, key: Any = None, value: Any = None, index: int | None = None, pair: Any = None) -> None:
        key, value = pair or (key, value)
        if value is not None:
            index = len(self.keys) if index is None else index
            self.keys.insert(index, key)
            self.values.insert(index, value)

    def add_all(self, other: "PairList | None") -> None:
        if other is not None:
            self.keys += other.keys
            self.values += other.values

    def get(self, key: Any) -> Any:
        return self.values[self.keys.index(key)] if key in self.keys else None

    def key_at(self, index: int) -> Any:
        return self.keys[index]

    def value_at(self, index: int) -> Any:
        return self.values[index]

    def get_keys(self) -> list[Any]:
        return self.keys

    def get_values(self) -> list[Any]:
        return self.values

    def size(self) -> int:
        return len(self.keys)

    def is_empty(self) -> bool:
        return not self.keys
