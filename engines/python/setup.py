"""Puts the frontend's jar into the package. A checkout builds it with Gradle; an sdist carries it ready-made."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
JAR = HERE / "headrace" / "headrace.jar"


def build_frontend() -> None:
    is_checkout = not (HERE / "PKG-INFO").exists()
    if is_checkout and os.environ.get("HEADRACE_SKIP_FRONTEND") != "1":
        if subprocess.run([CHECKOUT / "gradle" / "run", "frontendJar"], check=False).returncode:
            raise SystemExit("The frontend did not build: see above.")
        shutil.copyfile(CHECKOUT / "serving" / "build" / "libs" / JAR.name, JAR)


class BuildPy(build_py):
    def run(self) -> None:
        if not self.editable_mode:  # In development the Makefile keeps the jar up to date.
            build_frontend()
        super().run()


class Sdist(sdist):
    def run(self) -> None:
        build_frontend()
        super().run()


setup(cmdclass={"build_py": BuildPy, "sdist": Sdist})
