"""Gives settings their types, as a settings.json declares them."""

import ast
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from importlib.resources import files
from typing import Any

from headrace.contracts.errors import ConfigError

Declarations = list[dict[str, Any]]

DECLARATIONS: Declarations = json.loads(files(__package__).joinpath("settings.json").read_bytes())
# Java's syntax has neither quotes nor comments after a value, but people write both.
_DECORATED = re.compile(r"""(?:"(.*?)"|'(.*?)'|\u201c(.*?)\u201d|(.*?))(?:(?:^|\s+)#.*)?""", re.DOTALL)
_GUARDS = ("api_key", "api_keys", "management_key", "allowed_model_sources")  # Server-wide, never per model.
_BOOLEANS = dict.fromkeys(("1", "yes", "on"), "true") | dict.fromkeys(("0", "no", "off"), "false")
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # As in vLLM.
_AS_WRITTEN = ("verbatim", "list")


@dataclass(frozen=True, slots=True)
class Setting:
    """One value as the user wrote it. `source` says where, for messages."""

    key: str
    value: str
    source: str


class Settings:
    """Of two entries for one key the later wins, and an empty value means the default.

    A value is checked when it is read, because a handler may give a key a meaning of its own.
    """

    def __init__(
        self, entries: Iterable[Setting] = (), declarations: Declarations = DECLARATIONS, *, are_tidy: bool = False
    ) -> None:
        """`are_tidy` marks entries that were cleaned before: any quotes or # still in them are part of the value."""
        self._declarations = {declaration["key"]: declaration for declaration in declarations}
        self._keys = {
            (prefix + name).lower(): prefix + declaration["key"]
            for declaration in declarations
            for name in (declaration["key"], *declaration.get("aliases", ()))
            for prefix in (("", "cpu.", "gpu.") if declaration.get("by_device") else ("",))
        }
        self._values: dict[str, Any] = {}
        self.entries: dict[str, Setting] = {}  # By the key's declared spelling, lowest precedence first.
        for entry in entries:
            name, value = entry.key.strip(), entry.value.strip()
            key = self._keys.get(name.lower(), name)
            if not are_tidy and self.knows(name) and self._declarations.get(key, {}).get("type") not in _AS_WRITTEN:
                value = _undecorated(value)
            self.entries.pop(key, None)
            self.entries[key] = Setting(name, value, entry.source)

    def __getitem__(self, key: str) -> Any:
        """The typed value of a declared key, or None if it has neither a value nor a default."""
        if key not in self._values:
            self._values[key] = self._read(self._declarations[key])
        return self._values[key]

    def knows(self, name: str) -> bool:
        return name.lower() in self._keys

    def check(self) -> None:
        """Raises for any value that cannot be read."""
        for error in self.errors():
            raise error

    def errors(self) -> Iterator[ConfigError]:
        for key in self._declarations:
            try:
                self[key]
            except ConfigError as error:
                yield error

    def with_value(self, key: str, value: str) -> "Settings":
        """A copy with a value derived from the user's. The entry keeps the user's spelling and source."""
        entry = replace(self.entries.get(key, Setting(key, "", "the model's files")), value=value)
        return Settings([*self.entries.values(), entry], are_tidy=True)

    def on(self, device_kind: str) -> "Settings":
        """Settings for one device kind: `gpu.minWorkers` overrides the same source's `minWorkers`, and so on."""
        sources = [entry.source for entry in self.entries.values()]
        prefix = device_kind + "."
        ranked = sorted(self.entries.items(), key=lambda item: (sources.index(item[1].source), prefix in item[0]))
        plain = [replace(entry, key=key.removeprefix(prefix)) if self.knows(key) else entry for key, entry in ranked]
        return Settings(plain, are_tidy=True)

    def error(self, key: str, problem: str) -> ConfigError:
        """An error that names the source, key and value at fault."""
        entry = self.entries.get(key)
        return ConfigError(f"{entry.source}: {entry.key}={entry.value}: {problem}" if entry else f"{key}: {problem}")

    def warnings(self, has_handler: bool = False) -> Iterator[str]:
        """One message for each unknown key. A handler may read any key, so then only likely typos are reported."""
        # Compare without the shared prefix, or every option would resemble every other.
        names = {name.removeprefix("option."): key for name, key in self._keys.items()}
        for key, entry in self.entries.items():
            if self.knows(key):
                continue
            if key.lower() in _GUARDS:
                yield f"{entry.source}: {key} does not protect the server here. Put it in config.properties."
                continue
            near = difflib.get_close_matches(key.lower().removeprefix("option."), names, n=1, cutoff=0.85)
            if near or not has_handler:
                hint = f" Did you mean {names[near[0]]}?" if near else ""
                yield f"{entry.source}: {key} is not a setting of Headrace.{hint}"
            if has_handler and _undecorated(entry.value) != entry.value:
                yield f"{entry.source}: the handler gets {key} as it is written, with its quotes or its comment."

    def _read(self, declaration: dict[str, Any]) -> Any:
        key, kind = declaration["key"], declaration["type"]
        entry = self.entries.get(key)
        text = entry.value if entry and entry.value else declaration.get("default")
        if text is None or kind in ("text", "verbatim"):
            return text
        if kind == "list":
            return self._read_list(key, text)
        word = text.lower()
        if kind == "word":
            if not re.fullmatch(r"[\w*;,. -]+", word):
                raise self.error(key, "expected a plain word")
            return word
        if kind == "number":
            if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", word):
                raise self.error(key, "expected a number such as 0.5")
            return float(word)
        if kind == "tokens" and word in ("auto", "-1"):
            return None
        if kind == "tokens" and (parts := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", text)):
            word = str(int(Decimal(parts[1]) * _MULTIPLIERS[parts[2]]))
        if kind in ("count", "amount", "tokens"):
            least = int(kind != "amount")
            if not re.fullmatch(r"0*[0-9]{1,9}", word) or int(word) < least:
                raise self.error(key, f"expected a whole number from {least} to 999999999")
            return int(word)
        choices = declaration.get("choices", ["true", "false"])
        word = _BOOLEANS.get(word, word)
        word = declaration.get("synonyms", {}).get(word, word)
        if word not in choices:
            raise self.error(key, f"expected one of {', '.join(choices)}")
        return word == "true" if kind == "flag" else word

    def _read_list(self, key: str, text: str) -> list[str]:
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text.replace("\n", "\\n"))  # The file's syntax has already turned \n into a break.
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return value
        raise self.error(key, 'expected a list of strings, such as ["a", "b"]')


def read_keywords(values: Mapping[str, Any], source: str, declarations: Declarations = DECLARATIONS) -> list[Setting]:
    """Reads the Python API's keyword arguments, where an unknown key is an error. None leaves a setting unset."""
    given = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in values.items()}
    settings = [Setting(key, str(value), source) for key, value in given.items() if value is not None]
    for warning in Settings(settings, declarations).warnings():
        raise ConfigError(warning)
    return settings


def _undecorated(value: str) -> str:
    match = _DECORATED.fullmatch(value)
    assert match
    return next(group for group in match.groups() if group is not None).strip()
