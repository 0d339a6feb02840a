"""The cache of packed weights."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from driving import load, logits_of, random_ids
from headrace.backends.native.cpu import store
from tiny_models import save_model

NUMBERS = np.arange(5000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_dir", lambda kind: tmp_path / "cache" / kind)
    return tmp_path / "cache/weights"


def get(made, name="a", version=1):
    def make():
        made.append(name)
        return [{"odd": np.ones(3, np.uint8), "numbers": NUMBERS * version}, None]

    first, second = store.mapped(name, version, NUMBERS.nbytes, make)
    assert (second, first["numbers"].tolist()) == (None, (NUMBERS * version).tolist())
    return first["numbers"]


def test_workers_that_start_together_pack_once_and_map_the_file(folder):
    with ThreadPoolExecutor(4) as workers:
        arrays = list(workers.map(get, [made := []] * 4))
    assert (made, {(each.flags.writeable, each.ctypes.data % 64) for each in arrays}) == (["a"], {(False, 0)})


def test_a_new_version_takes_the_place_of_the_old_which_stays_readable(folder):
    old = get([])
    get([], version=2)
    assert (len([*folder.glob("*.packed")]), old.tolist()) == (1, NUMBERS.tolist())


@pytest.mark.parametrize("length", [0, 5, 20_000, -1])
def test_a_damaged_file_is_made_again(folder, length):
    get(made := [])
    (file,) = folder.glob("*.packed")
    file.write_bytes(file.read_bytes()[:length])
    get(made)
    assert made == ["a", "a"]


def test_a_file_with_a_zeroed_page_is_made_again_and_only_its_owner_can_read_it(folder):
    get(made := [])
    (file,) = folder.glob("*.packed")
    with file.open("r+b") as stream:
        stream.seek(8192)
        stream.write(bytes(4096))
    get(made)
    assert made == ["a", "a"]
    assert [path.stat().st_mode & 0o777 for path in (folder, file)] == [0o700, 0o600]


def test_with_nowhere_to_write_the_weights_stay_in_memory(folder, caplog):
    folder.parent.write_text("not a folder")
    assert (get([]).flags.writeable, "cannot be cached" in caplog.text) == (True, True)


def test_without_room_or_if_it_is_turned_off_nothing_is_written(folder, tiny_llama, monkeypatch, caplog):
    load(tiny_llama, cache_weights=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    get(made := [])
    assert (made, [*folder.glob("*.pa*")], "MiB free" in caplog.text) == (["a"], [], True)


def test_the_least_recently_used_go_when_they_are_old_or_the_disk_is_full(folder, monkeypatch):
    made = []
    for days, name in ((40, "a"), (3, "b"), (2, "c")):
        known = set(folder.glob("*"))
        get(made, name)
        for file in set(folder.glob("*")) - known:
            os.utime(file, (time.time() - days * 86400,) * 2)
    get(made, "b")
    assert len([*folder.glob("*.packed")]) == 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=70_000))
    for name in "db":
        get(made, name)
    assert (made, len([*folder.glob("*.packed")])) == ([*"abcd"], 2)


def test_weights_that_are_written_again_are_packed_again(folder, tmp_path):
    before = logits_of(load(save_model(tmp_path / "model")), random_ids(5))
    shutil.copy(save_model(tmp_path / "other", initializer_range=0.3) / "model.safetensors", tmp_path / "model")
    after, other = (logits_of(load(tmp_path / name), random_ids(5)) for name in ("model", "other"))
    assert (np.array_equal(after, other), np.array_equal(after, before)) == (True, False)
