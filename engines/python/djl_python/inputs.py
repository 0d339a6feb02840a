"""What a handler is called with."""

import json
import re
from collections.abc import Sequence
from typing import Any

from djl_python.pair_list import PairList
from headrace.dialects.djl.ndlist import read_ndlist
from headrace.dialects.djl.payloads import read_csv, read_image
from headrace.dialects.parsing import media_type

BATCH_KEY = re.compile(r"batch_(\d+)[._](.*)", re.DOTALL)


class Input:
    def __init__(self) -> None:
        self.function_name: str | None = None
        self.properties: dict[str, Any] = {}
        self.content = PairList()
        self._submits: Sequence[Any] = ()  # The Submit frame of each request in this Input.

    def __str__(self) -> str:
        return f"properties: {self.properties}, content: {self.content.keys}"

    def get_function_name(self) -> str | None:
        return self.function_name

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return next((value for name, value in reversed(self.properties.items()) if name.lower() == key.lower()), None)

    def get_content(self) -> PairList:
        return self.content

    def is_empty(self) -> bool:
        return self.content.is_empty()

    def contains_key(self, key: str) -> bool:
        return self.content.get(key) is not None

    def get_as_bytes(self, key: str | None = None) -> Any:
        if self.content.is_empty():
            return None
        if key is None:
            key = "data" if "data" in self.content.keys else self.content.key_at(0)
        if key not in self.content.keys:
            raise KeyError(f"The request has no {key!r}. It has {self.content.keys}.")
        return self.content.get(key)

    def get_as_string(self, key: str | None = None) -> str:
        return str(self.get_as_bytes(key), "utf-8-sig")

    def get_as_json(self, key: str | None = None) -> Any:
        return json.loads(self.get_as_bytes(key))

    def get_as_image(self, key: str | None = None) -> Any:
        return read_image(self.get_as_bytes(key))

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        return read_csv(self.get_as_bytes(key), self.get_property("content-type"))

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        return read_ndlist(self.get_as_bytes(key))

    def get_as_npz(self, key: str | None = None) -> list[Any]:
        return self.get_as_numpy(key)

    def get_data(self, key: str | None = None) -> Any:
        kind = media_type(self.get_property("content-type"))
        if kind in ("tensor/ndlist", "tensor/npz"):
            return self.get_as_numpy(key)
        if kind.startswith("application/json"):
            return self.get_as_json(key)
        if kind.startswith("text/"):
            return self.get_as_string(key)
        return self.get_as_image(key) if kind.startswith("image/") else self.get_as_bytes(key) or None

    def is_batch(self) -> bool:
        return "batch_size" in self.properties

    def get_batch_size(self) -> int:
        return int(self.properties.get("batch_size", 1))

    def get_batches(self) -> list["Input"]:
        matches = [BATCH_KEY.fullmatch(key or "") for key in self.content.keys]
        if not (self.is_batch() and any(matches)):
            return [self]
        items = [Input() for _ in range(self.get_batch_size())]
        for number, item in enumerate(items):
            item.function_name, item._submits = self.function_name, self._submits[number : number + 1]
        for name, value in self.properties.items():
            if match := BATCH_KEY.fullmatch(name):
                items[int(match[1])].properties[match[2]] = value
            elif name != "batch_size":
                for item in items:
                    item.properties[name] = value
        for match, value in zip(matches, self.content.values, strict=True):
            if match:
                items[int(match[1])].content.add(match[2], value)
        return items


def join_batch(items: Sequence[Input], shared: dict[str, Any]) -> Input:
    """The opposite of `get_batches`. `shared` are the properties that every call has."""
    batch = Input()
    batch.function_name = items[0].function_name
    batch._submits = [submit for item in items for submit in item._submits]
    for number, item in enumerate(items):
        prefix = f"batch_{number:03}."
        batch.properties |= {prefix + name: value for name, value in item.properties.items() if name not in shared}
        batch.content.add_all(PairList([f"{prefix}{key}" for key in item.content.keys], item.content.values))
    if len({item.get_property("content-type") for item in items}) == 1 and items[0].get_property("content-type"):
        batch.properties["Content-Type"] = items[0].get_property("content-type")  # Where handlers of 2023 look for it.
    batch.properties |= {**shared, "batch_size": str(len(items))}
    return batch
