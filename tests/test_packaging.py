"""Each way to install gives a working `headrace serve` outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import ROOT, TEXT, Server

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
    """The dependencies are borrowed from this environment, since PyTorch alone is gigabytes."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-cache-dir",
        requirement,
        env=environment,
    )
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(run(python, "-c", "import djl_python; print(djl_python.__file__)", cwd=folder)).is_relative_to(folder)
    return folder / "bin/headrace"


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_package_serves(form, request, checkout, with_gradle, tiny_dir, tmp_path):
    if form == "git":
        command = install(f"git+file://{checkout}#subdirectory=engines/python", tmp_path, with_gradle)
    else:  # These two need no JDK.
        command = install(
            next(request.getfixturevalue("dist").glob(form)), tmp_path, {**os.environ, "JAVA_HOME": "/none"}
        )
    with Server([tiny_dir], command=[command, "serve"], cwd=tmp_path) as server:
        assert server.ready().json(TEXT, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_the_python_side_installs_alone_and_says_what_it_lacks(checkout, tiny_dir, tmp_path):
    environment = {**os.environ, "JAVA_HOME": "/none", "HEADRACE_SKIP_FRONTEND": "1"}
    command = install(f"git+file://{checkout}#subdirectory=engines/python", tmp_path, environment)
    with Server([tiny_dir], command=[command, "serve"], cwd=tmp_path) as server:
        assert server.process.wait() == 1
        assert "installed without its frontend" in server.log
