"""Finds the user's Python code in a model directory."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings
from headrace.sources.locations import fetch, is_url

_KEY = "option.entryPoint"
_ASYNC_SERVICES = ("lmi_vllm.vllm_async_service", "lmi_trtllm.trtllm_async_service")
_BUILT_IN = (
    "huggingface",
    "deepspeed",
    "fastertransformer",
    "transformers-neuronx",
    "transformers_neuronx",
    "tensorrt_llm",
    "tensorrt_llm_python",
    "sentence_transformer",
    *_ASYNC_SERVICES,
)
_SAGEMAKER_FUNCTIONS = ("model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn")
_WRAPS_BUILT_IN = re.compile(b"|".join(name.encode() for name in _BUILT_IN))
_USUAL_SCRIPTS = ("model.py", "inference.py", "handler.py", "code/model.py", "code/inference.py")


@dataclass(frozen=True, slots=True)
class Entry:
    target: Path | str  # A file, or a module's name.
    handles: bool  # False if the code has only formatters, and no handler that is called.
    takes_adapters: bool = False  # A handler that defines `register_adapter`.
    falls_back: bool = False  # A request for which the handler returns None goes on to the built-in service.


def with_entry_fetched(settings: Settings) -> Settings:
    return settings.with_value(_KEY, str(fetch(named))) if is_url(named := settings[_KEY] or "") else settings


def find_entry(model_dir: Path | None, settings: Settings) -> Entry | None:
    """None if only the built-in services run."""
    named: str | None = settings[_KEY]
    default = model_dir / "model.py" if model_dir and (model_dir / "model.py").is_file() else None
    if not named or named == "DEFAULT":
        return _file_entry(default, settings) if default else None
    if named.startswith("djl_python."):
        if named.removeprefix("djl_python.") not in _BUILT_IN:
            raise settings.error(_KEY, "Headrace has no such built-in handler; load the model in a model.py")
        return _beside_built_in(default, named) if default else None
    if not named.endswith(".py"):
        return Entry(named, handles=True)
    file = (model_dir or Path.cwd()) / named
    if not file.is_file():
        raise settings.error(_KEY, f"there is no {file}")
    return _file_entry(file, settings)


def unused_code(model_dir: Path | None, settings: Settings, entry: Entry | None) -> Iterator[str]:
    """A warning for each piece of the user's code that is not run. DJL does not run it either."""
    target = entry.target if entry else None
    source = target.read_bytes() if isinstance(target, Path) else b""
    for file in filter(Path.is_file, (model_dir / name for name in _USUAL_SCRIPTS) if model_dir else ()):
        if file != target and not isinstance(target, str) and not _imports(source, file.stem):
            yield f"{file} is not run, because the entry point is {settings[_KEY] or target or 'the built-in service'}."
    if entry and isinstance(target, Path):
        if not entry.handles and "handle" in (_names_in(source) or ()):
            yield f"{target}: its `handle` is not called, because the entry point is {settings[_KEY]}."
        has_formatters = re.search(rb"(?m)^@(in|out)put_formatter", source)
        if has_formatters and entry.handles and not entry.falls_back and not _WRAPS_BUILT_IN.search(source):
            yield f"{target}: its formatters are not applied, because `{settings['option.handler']}` answers."


def may_chat(entry: Entry) -> bool:
    """False for a handler that neither reads `messages` nor passes requests on to the built-in service."""
    if entry.falls_back or not isinstance(entry.target, Path):
        return True
    return b"messages" in (source := entry.target.read_bytes()) or bool(_WRAPS_BUILT_IN.search(source))


def _beside_built_in(file: Path, entry_point: str) -> Entry | None:
    """LMI's async services call a model.py's `handle` first. Other entry points use only its formatters."""
    source = file.read_bytes()
    names = _names_in(source)
    if entry_point.endswith(_ASYNC_SERVICES):
        for name in (name for name in _SAGEMAKER_FUNCTIONS if name in (names or ()) and _is_unused(name, source)):
            raise ConfigError(f"{file}: `{name}` is not supported; call it from a `handle`, or write formatters")
        if names is None or names & {"handle", "*"}:
            return Entry(file, handles=True, takes_adapters=True, falls_back=True)
    return Entry(file, handles=False) if b"_formatter" in source else None


def _file_entry(file: Path, settings: Settings) -> Entry:
    """Reads the source without importing it, because the result decides how many processes import it."""
    source, name = file.read_bytes(), settings["option.handler"]
    if (names := _names_in(source)) is None:
        return Entry(file, handles=True)
    handles = name in names or ("*" in names and b"_formatter" not in source)
    if not handles and b"_formatter" not in source:
        raise ConfigError(f"{file}: it has no function `{name}`, and no input or output formatter")
    return Entry(file, handles, "register_adapter" in names)


def _is_unused(function: str, source: bytes) -> bool:
    """True if the function is mentioned only where it is defined, and is not marked as a formatter."""
    name = function.encode()
    return len(re.findall(rb"\b%s\b" % name, source)) == 1 and not re.search(rb"_formatter\s+def %s\b" % name, source)


def _imports(source: bytes, module: str) -> bool:
    return bool(re.search(rb"(?m)^\s*(from|import) .*\b%s\b" % module.encode(), source))


def _names_in(source: bytes) -> set[str] | None:
    """None if the source does not parse. Importing it will report the error."""
    try:
        return set(_names_bound(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None


def _names_bound(node: ast.AST) -> Iterator[str]:
    """The names that definitions, assignments and imports bind outside any function or class."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        yield from (
            child.id for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
        )
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_bound(child)
