"""Caches rebuild themselves, or are done without, and never mix two versions of a model."""

import os
import shutil
import subprocess
import sys

import pytest

from driving import settings_of
from headrace.backends import load_runner
from headrace.contracts.errors import ConfigError
from headrace.planning.machine import share_out
from headrace.storage.cached_folder import cached_folder
from headrace.storage.identity import model_identity
from headrace.worker.services.built_in import load_model
from tiny_models import replace_keeping_size_and_mtime

LARGE = bytes(range(256)) * 5000
KERNELS = """
import numpy as np
from numba import types
from headrace.kernels.cpu.jit import callback, kernel
from headrace.kernels.cpu.sampling import shuffle_front
shuffle_front(ids := np.empty(3, np.int32), np.ones(2, np.uint32))
double = callback(lambda x: 2 * x, types.int64(types.int64))
print(ids.tolist(), double.ctypes(4), sum(shuffle_front.stats.cache_hits.values()) + double.cache_hits)
"""
RESULTS = "[1, 2, 0] 8"


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def run_in(cache, code, mount=None):
    """`mount` is a shell command on $0, the cache. It takes effect in a namespace of the process's own."""
    command = [sys.executable, "-c", code]
    if mount:
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', cache, *command]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"'
FULL = 'mount -t tmpfs -o size=4k none "$0" && head -c 4096 /dev/zero > "$0/ballast"'


def test_a_damaged_kernel_is_compiled_again(cache):
    assert run_in(cache, KERNELS) == f"{RESULTS} 0"
    first, second = (file for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock")
    os.truncate(first, 100)
    second.write_bytes(second.read_bytes()[:-900] + bytes(900))
    assert [run_in(cache, KERNELS) for _ in range(2)] == [f"{RESULTS} 0", f"{RESULTS} 2"]


def test_kernels_run_with_a_full_disk_and_load_from_a_read_only_one(cache):
    assert run_in(cache, KERNELS, FULL) == f"{RESULTS} 0"
    run_in(cache, KERNELS)
    assert run_in(cache, KERNELS, READ_ONLY) == f"{RESULTS} 2"


def test_a_folder_is_found_in_a_read_only_cache(cache):
    code = f"""
from pathlib import Path
from headrace.storage.cached_folder import cached_folder
cached_folder(Path({str(cache)!r}), "key", lambda folder: print("filled"))
"""
    assert [run_in(cache, code), run_in(cache, code, READ_ONLY)] == ["filled", ""]


def test_kernels_run_where_the_cache_cannot_be_made(cache):
    (cache / "headrace").write_text("not a folder")
    assert run_in(cache, KERNELS) == f"{RESULTS} 0"


def fill(folder):
    (folder / "small").write_text("text")
    (folder / "large").write_bytes(LARGE)


@pytest.mark.parametrize(
    ("name", "damaged"), [("small", bytes(4)), ("large", LARGE[:9]), ("large", bytes(9) + LARGE[9:])], ids=range(3)
)
def test_a_damaged_folder_is_filled_again(cache, name, damaged):
    (cached_folder(cache, "key", fill) / name).write_bytes(damaged)
    folder = cached_folder(cache, "key", fill)
    assert [(folder / "small").read_text(), (folder / "large").read_bytes()] == ["text", LARGE]


def test_a_whole_folder_is_kept_with_what_was_added_and_is_private(cache):
    (cached_folder(cache, "key", fill) / "added").touch()
    folder = cached_folder(cache, "key", fill)
    assert (folder / "added").exists()
    assert folder.parent.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_its_handler_has_changed_is_not_deleted_under_it(cache):
    (in_use := cached_folder(cache, "key", fill) / "small").write_text("state")
    cached_folder(cache, "key", fill)
    assert in_use.read_text() == "state"


def test_a_folder_is_made_elsewhere_once_if_the_cache_cannot_be_written(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    assert (cached_folder(cache / "file", "key", fill) / "small").read_text() == "text"
    assert (cached_folder(cache / "file", "key", None) / "small").exists()


def test_a_folder_is_made_elsewhere_if_the_disk_fills(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"""
from pathlib import Path
from headrace.storage.cached_folder import cached_folder
print((cached_folder(Path({str(cache)!r}), "key", lambda folder: (folder / "a").write_text("text")) / "a").read_text())
"""
    assert run_in(cache, code, FULL) == "text"


@pytest.mark.parametrize("name", ["model.safetensors", "merges.txt", "m-00002-of-00002.gguf"])
def test_an_identity_follows_the_contents_and_nothing_else(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    for file in (name, "m-00001-of-00002.gguf"):
        (folder / file).write_bytes(LARGE)
    place = "m-00001-of-00002.gguf" if name.endswith(".gguf") else ""
    before = model_identity(folder / place)
    (folder / "server.log").write_text("a line")
    assert model_identity(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy) / place) == before
    replace_keeping_size_and_mtime(folder / name)
    assert model_identity(folder / place) != before


def test_weights_that_change_during_a_load_stop_it(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")

    def load(plan, settings):
        runner = load_runner(plan, settings)
        replace_keeping_size_and_mtime(folder / "model.safetensors")
        return runner

    with pytest.raises(ConfigError, match="changed while it loaded"):
        load_model(folder, "m", settings_of(), share_out(settings_of()), None, load=load)
