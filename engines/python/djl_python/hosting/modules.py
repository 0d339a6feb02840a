"""Imports a user's entry point."""

import importlib
import importlib.util
import sys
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
