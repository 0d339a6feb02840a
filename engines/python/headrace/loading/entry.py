"""Finds the user's Python code in a model directory."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings
from headrace.loading.sources import fetch, is_url

_KEY = "option.entryPoint"
_BUILT_IN = (
    "huggingface",
    "deepspeed",
    "fastertransformer",
    "transformers-neuronx",
    "transformers_neuronx",
    "tensorrt_llm",
    "tensorrt_llm_python",
    "sentence_transformer",
    "lmi_vllm.vllm_async_service",
    "lmi_trtllm.trtllm_async_service",
)


@dataclass(frozen=True, slots=True)
class Entry:
    target: Path | str  # A file, or a module's name.
    handles: bool  # If not, only its formatters count.
    takes_adapters: bool = False  # A handler that defines `register_adapter`.


def with_entry_fetched(settings: Settings) -> Settings:
    return settings.with_value(_KEY, str(fetch(named))) if is_url(named := settings[_KEY] or "") else settings


def find_entry(model_dir: Path | None, settings: Settings) -> Entry | None:
    """None if Headrace's own services are all that runs."""
    named: str | None = settings[_KEY]
    default = model_dir / "model.py" if model_dir and (model_dir / "model.py").is_file() else None
    if not named or named == "DEFAULT":
        return _file_entry(default, settings) if default else None
    if named.startswith("djl_python."):
        if named.removeprefix("djl_python.") not in _BUILT_IN:
            raise settings.error(_KEY, "Headrace has no such built-in handler; load the model in a model.py")
        return Entry(default, handles=False) if default and b"_formatter" in default.read_bytes() else None
    if not named.endswith(".py"):
        return Entry(named, handles=True)
    file = (model_dir or Path.cwd()) / named
    if not file.is_file():
        raise settings.error(_KEY, f"there is no {file}")
    return _file_entry(file, settings)


def _file_entry(file: Path, settings: Settings) -> Entry:
    """Judged from its text, because that decides how many processes import it."""
    source, name = file.read_bytes(), settings["option.handler"]
    try:
        names = set(_names_bound(ast.parse(source)))
    except (SyntaxError, ValueError):  # The import will say what is wrong.
        return Entry(file, handles=True)
    handles = name in names or ("*" in names and b"_formatter" not in source)
    if not handles and b"_formatter" not in source:
        raise ConfigError(f"{file}: it has no function `{name}`, and no input or output formatter")
    return Entry(file, handles, "register_adapter" in names)


def _names_bound(node: ast.AST) -> Iterator[str]:
    """By definitions, assignments and imports, outside any function or class."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        yield from (
            each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        )
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_bound(child)
