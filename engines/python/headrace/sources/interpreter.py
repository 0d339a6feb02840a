"""Lets a worker run on another Python than the server's, for a backend whose libraries clash with ours."""

import json
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from headrace.backends.catalog import other_python
from headrace.contracts.settings import Settings
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder

_KEY = "option.pythonExecutable"
_PACKAGES = [Path(__file__).parents[2] / name for name in ("headrace", "djl_python")]
_FOR_ANY_WORKER = ("msgspec", "numpy", "psutil", "javaproperties", "xxhash")
_FOR_BUILT_IN = ("transformers", "numba", "jinja2", "llguidance")
_PROBE = """
import importlib.util, json, site, sys
folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
print(json.dumps([sys.version_info[:2], folders, missing]))
"""


@dataclass(frozen=True, slots=True)
class Interpreter:
    python: str
    package_folders: list[str]
    python_path: list[str]  # The PYTHONPATH entries with which this Python finds Headrace.


def find_interpreter(model_dir: Path | None, settings: Settings, has_handler: bool) -> Interpreter:
    if not (named := other_python(settings)):
        return Interpreter(
            sys.executable, [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages(), []
        )
    python = shutil.which((model_dir or Path.cwd()) / Path(named).expanduser()) or shutil.which(named)
    if not python:
        raise settings.error(_KEY, "there is no such program")
    try:
        version, folders, missing = _probe(str(python), _FOR_ANY_WORKER + (() if has_handler else _FOR_BUILT_IN))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise settings.error(_KEY, "that is not a Python that runs") from error
    if version < [3, 11]:
        raise settings.error(_KEY, "a worker needs Python 3.11 or later")
    if missing:
        raise settings.error(_KEY, f"a worker needs more packages there: {python} -m pip install {' '.join(missing)}")
    return Interpreter(str(python), folders, [str(cached_folder(cache_dir("links"), _PACKAGES, _link_packages))])


def _probe(python: str, modules: tuple[str, ...]) -> tuple[list[int], list[str], list[str]]:
    output = subprocess.run(
        [python, "-c", _PROBE, *modules], capture_output=True, check=True, timeout=60, cwd="/"
    ).stdout
    version, folders, missing = json.loads(output)
    return version, folders, missing


def _link_packages(folder: Path) -> None:
    """Links only our packages, because their whole site-packages would bring the server's PyTorch along."""
    for package in _PACKAGES:
        (folder / package.name).symlink_to(package)
