"""Gives a model's settings their types, as settings.json declares them."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from headrace.contracts.errors import ConfigError

DECLARATIONS: list[dict[str, Any]] = json.loads(files(__package__).joinpath("settings.json").read_bytes())
_BY_NAME = {name.lower(): each for each in DECLARATIONS for name in (each["key"], *each.get("aliases", ()))}


@dataclass(frozen=True, slots=True)
class Setting:
    """One value as the user wrote it. `source` says where, for messages."""

    key: str
    value: str
    source: str


class Settings:
    """Validated settings. Of two entries for one key the later wins, and an empty value means the default."""

    def __init__(self, entries: Iterable[Setting] = ()) -> None:
        self._entries: dict[str, Setting] = {}
        for entry in entries:
            name = entry.key.strip()
            key = _BY_NAME[name.lower()]["key"] if name.lower() in _BY_NAME else name
            self._entries[key] = Setting(name, entry.value.strip(), entry.source)
        self._values = {each["key"]: self._read(each) for each in DECLARATIONS}

    def __getitem__(self, key: str) -> Any:
        """The typed value of a declared key, or None if it has neither a value nor a default."""
        return self._values[key]

    def error(self, key: str, problem: str) -> ConfigError:
        """An error that names the source, key and value at fault."""
        entry = self._entries.get(key)
        return ConfigError(f"{entry.source}: {entry.key}={entry.value}: {problem}" if entry else f"{key}: {problem}")

    def warnings(self) -> Iterator[str]:
        """One message for each key that nothing reads."""
        for key, entry in self._entries.items():
            if key not in self._values:
                # Without their shared prefix, or every option would be near every other.
                names = {name.removeprefix("option."): each["key"] for name, each in _BY_NAME.items()}
                near = difflib.get_close_matches(key.lower().removeprefix("option."), names, n=1, cutoff=0.85)
                hint = f" Did you mean {names[near[0]]}?" if near else ""
                yield f"{entry.source}: {key} is not a setting of Headrace.{hint}"

    def _read(self, declaration: dict[str, Any]) -> Any:
        key = declaration["key"]
        entry = self._entries.get(key)
        text = entry.value if entry and entry.value else declaration.get("default")
        if text is None or declaration["type"] == "text":
            return text
        word = text.lower()
        if declaration["type"] == "count":
            if not re.fullmatch(r"0*[1-9][0-9]{0,8}", word):
                raise self.error(key, "expected a whole number from 1 to 999999999")
            return int(word)
        choices = declaration.get("choices", ["true", "false"])
        word = declaration.get("synonyms", {}).get(word, word)
        if word not in choices:
            raise self.error(key, f"expected one of {', '.join(choices)}")
        return word == "true" if declaration["type"] == "flag" else word
