"""Installs a model's requirements.txt into a virtual environment for that model alone."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.sources.interpreter import Interpreter
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder
from headrace.storage.stamps import Stamp, stamp

log = logging.getLogger(__name__)

_NUM_QUOTED_LINES = 8


def python_for(model_dir: Path | None, base: Interpreter) -> str:
    """The environment falls back on the base's packages, so PyTorch is not installed again."""
    if model_dir is None or not (file := model_dir / "requirements.txt").is_file():
        return base.python
    key = (base, model_dir, file.read_bytes(), *_local_files(model_dir))
    return str(cached_folder(cache_dir("environments"), key, partial(_install, model_dir, base)) / "bin/python")


def _install(model_dir: Path, base: Interpreter, folder: Path) -> None:
    file, wheels = model_dir / "requirements.txt", model_dir / "requirements"
    log.info("Installing %s", file)
    subprocess.run([base.python, "-P", "-m", "venv", "--without-pip", folder], check=True)
    lines = [f"import site; site.addsitedir({path!a})\n" for path in base.package_folders]
    (next(folder.glob("lib/*/site-packages")) / "zz-server.pth").write_text("".join(lines))
    command = [sys.executable, "-P", "-m", "pip", "--python", str(folder), "install", "--no-input"]
    command += [
        "--quiet",
        "--disable-pip-version-check",
        "--requirement",
        str(file),
        *(["--find-links", str(wheels)] if wheels.is_dir() else []),
    ]
    if os.environ.get("DJL_OFFLINE", "").lower() == "true":
        command.append("--no-index")
    result = subprocess.run(command, cwd=model_dir, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if result.returncode:
        ending = result.stdout.decode(errors="replace").strip().splitlines()[-_NUM_QUOTED_LINES:]
        raise ConfigError("\n  ".join([f"{file}: pip could not install it:", *ending]))


def _local_files(model_dir: Path) -> Iterator[Stamp]:
    """The local wheels, packages and nested requirements files that requirements.txt may refer to."""
    words = re.split(r"[\s=]+", (model_dir / "requirements.txt").read_text(errors="replace"))
    for word in dict.fromkeys(["requirements", *filter(re.compile(r"(\.{1,2}/)?\w[\w./+-]{0,200}").fullmatch, words)]):
        path = model_dir / word
        files = (file for file in sorted([path, *path.rglob("*")]) if file.is_file())
        # pip builds a local package in place.
        yield from (
            stamp(file)
            for file in files
            if not re.search(r"/(build|__pycache__)/|egg-info/", str(file)[len(str(path)) :])
        )
