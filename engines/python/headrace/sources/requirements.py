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
        "--progress-bar=off",
        "--disable-pip-version-check",
        "--requirement",
        str(file),
        *(["--find-links", str(wheels)] if wheels.is_dir() else []),
    ]
    if os.environ.get("DJL_OFFLINE", "").lower() == "true":
        command.append("--no-index")
    result = subprocess.run(command, cwd=model_dir, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if result.returncode:
        output = result.stdout.decode(errors="replace").strip()
        ending = output.splitlines()[-_NUM_QUOTED_LINES:]
        raise ConfigError("\n  ".join([f"{file}: pip could not install it:", *ending, *_advice(file, output)]))


def _advice(file: Path, output: str) -> Iterator[str]:
    """Names the pin that pip found no wheel for, or could not build."""
    blamed = re.findall(r"(?:No matching distribution found for|Failed to build|wheel for) '?([\w.-]+)", output)
    if "subprocess-exited-with-error" in output or "Traceback" in output:
        blamed += re.findall(r"(?m)^Collecting ([\w.-]+)", output)[-1:]
    for name in blamed[-1:] + blamed[:1]:
        # For a dependency pip says "Collecting it (from parent->-r requirements.txt (line 3))".
        parents = re.findall(rf"(?m)^Collecting {re.escape(name)}\b.*\(from (?:.*->)?([\w.-]+)[^>]*->-r ", output)
        wanted = {_normalized(each) for each in (name, *parents)}
        for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            pin = re.match(r"\s*(([\w.-]+)(?:\[.*?\])?)\s*(==|<|~=)[^#]*", line)
            if pin and _normalized(pin[2]) in wanted:
                yield f"`{pin[0].strip()}` seems to have no wheel for this Python. Change that line to: {pin[1]}"
                return


def _normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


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
