"""Each way to install gives a working `headrace serve` outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from gguf_models import convert, save_for_gguf
from harness import ROOT, TEXT, Server
from tiny_models import SMOLLM2

pytestmark = pytest.mark.slow_install


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def with_gradle():
    return {**os.environ, "PATH": f"{os.environ['PATH']}:{ROOT / '.tools/gradle/bin'}"}  # Saves fetching it again.


@pytest.fixture(scope="module")
def dist(checkout, with_gradle):
    run(sys.executable, "-m", "build", checkout / "engines/python", env=with_gradle)
    return checkout / "engines/python/dist"


def install(requirement, folder, environment):
    venv.create(folder, symlinks=True)
    python, uv = folder / "bin/python", Path(sys.executable).with_name("uv")
    run(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, requirement, env=environment)
    assert Path(run(python, "-c", "import djl_python; print(djl_python.__file__)", cwd=folder)).is_relative_to(folder)
    assert sum(file.lstat().st_size for file in folder.rglob("*")) < 10**9
    return folder / "bin/headrace"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    (file,) = convert("q8_0", save_for_gguf(tmp_path_factory.mktemp("gguf") / "tiny", "llama"))
    return file


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_package_serves(form, request, checkout, with_gradle, gguf, tmp_path):
    if form == "git":
        command = install(f"git+file://{checkout}#subdirectory=engines/python", tmp_path, with_gradle)
    else:  # These two need no JDK.
        command = install(
            next(request.getfixturevalue("dist").glob(form)), tmp_path, {**os.environ, "JAVA_HOME": "/none"}
        )
    with Server([f"a={SMOLLM2}", f"b={gguf}"], command=[command, "serve"], cwd=tmp_path) as server:
        assert server.ready().text("The capital of France is", model="a").startswith(" Paris")
        assert server.json(TEXT, model="b", prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_the_python_side_installs_alone_and_says_what_it_lacks(checkout, tiny_dir, tmp_path):
    environment = {**os.environ, "JAVA_HOME": "/none", "HEADRACE_SKIP_FRONTEND": "1", "UV_NO_CACHE": "1"}
    command = install(f"git+file://{checkout}#subdirectory=engines/python", tmp_path, environment)
    with Server([tiny_dir], command=[command, "serve"], cwd=tmp_path) as server:
        assert server.process.wait() == 1
        assert "installed without its frontend" in server.log
