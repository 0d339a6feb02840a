"""Imports a user's entry point."""

import importlib
import importlib.util
import sys
import uuid
from pathlib import Path
from types import ModuleType


def import_entry(target: Path | str, model_dir: Path | None) -> ModuleType:
    """The entry point can import the modules beside it, and they can import the entry point by name."""
    sys.dont_write_bytecode = True  # The directory is the user's.
    folders = [model_dir, target.parent if isinstance(target, Path) else None]
    sys.path[:0] = dict.fromkeys(str(folder) for folder in folders if folder)
    if isinstance(target, str):
        return importlib.import_module(target)
    spec = importlib.util.spec_from_file_location(target.stem, target)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_apart(file: Path) -> ModuleType:
    """Under a name of its own, since the model and each adapter may have a model.py."""
    module = ModuleType(f"adapter_{uuid.uuid4().hex}")
    sys.modules[module.__name__], module.__file__ = module, str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def code_in(model_dir: Path | None) -> bytes:
    """All of its Python files. An editor's lock on one is a link that leads nowhere."""
    return b"\n".join(file.read_bytes() for file in (model_dir.rglob("*.py") if model_dir else ()) if file.is_file())
