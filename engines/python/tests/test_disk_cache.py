"""The prefix cache on disk gives another process the same bits, and anything else only a miss."""

import stat
import threading
from dataclasses import replace

import pytest

from driving import random_ids, run, settings_of, tokens_of
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from headrace.loading import load_generator
from headrace.planning.machine import share_out
from headrace.planning.notes import Notes
from headrace.planning.planner import resolve_model
from headrace.storage.block_files import BlockFolder
from tiny_models import ARCHITECTURES, save_model

ASKED = Request(0, (tuple(random_ids(150)),), (20,), Sampling(temperature=0.9), seed=1, num_top_logprobs=2)


def loaded(model, folder, **options):
    settings = settings_of(prefix_cache_dir=folder, **options)
    return load_generator(resolve_model(model, settings, Notes()), share_out(settings))[0]


def started(model, folder, **options):
    return loaded(model, folder, **options).engine


def answer(engine, request=ASKED):
    """The number of cached tokens, and the answer, once all is written."""
    (events,) = run(engine, request)
    engine._disk._writer.submit(int).result()
    assert not any(group.pool.num_used_blocks for group in engine._scheduler.cache.groups)
    return events[0].num_cached_tokens, tokens_of(events)


def files_in(folder):
    return sorted(folder.glob("prefixes/" + "?" * 64), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_a_new_engine_resumes_a_prompt_and_an_answer_with_the_same_bits(tmp_path, family, cache):
    model = save_model(tmp_path / "model", family, **ARCHITECTURES.get(family, {}))
    cached, tokens = answer(first := started(model, tmp_path, kv_cache_dtype=cache))
    assert (cached, answer(started(model, tmp_path, kv_cache_dtype=cache, num_cores=3))) == (0, (128, tokens))
    next_turn = replace(ASKED, prompts=((*ASKED.prompts[0], *(token.id for token in tokens), 5, 6),))
    assert answer(started(model, tmp_path, kv_cache_dtype=cache), next_turn) == (160, answer(first, next_turn)[1])


def test_nothing_is_shared_where_the_bits_or_the_client_differ(tiny_llama, tmp_path):
    answer(engine := started(tiny_llama, tmp_path))
    others = [{"quantize": "int8"}, {"dtype": "fp32"}, {"kv_cache_dtype": "int8"}, {"rope_factor": 2}]
    engines = [started(tiny_llama, tmp_path, **options) for options in others]
    engines.append(started(save_model(tmp_path / "other", rms_norm_eps=0.1), tmp_path))
    assert [answer(other)[0] for other in engines] == [0] * 5
    assert [answer(engine, replace(ASKED, **{name: "other"}))[0] for name in ("key_name", "cache_salt")] == [0, 0]


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "another's contents", "deleted"])
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny_llama, tmp_path, damage):
    _, tokens = answer(started(tiny_llama, tmp_path))
    other, _, file, *_ = files_in(tmp_path)
    data = file.read_bytes()
    contents = {"a flipped bit": data[:-1] + bytes([data[-1] ^ 1]), "another's contents": other.read_bytes()}
    file.unlink() if damage == "deleted" else file.write_bytes(contents.get(damage, data[:99]))
    assert answer(started(tiny_llama, tmp_path)) == (64, tokens)
    assert answer(started(tiny_llama, tmp_path)) == (128, tokens)


def test_the_files_are_private_and_keep_to_the_limit_by_dropping_the_oldest(tiny_llama, tmp_path):
    engines = [started(tiny_llama, tmp_path, prefix_cache_size_mb=1) for _ in range(4)]
    (unknown := tmp_path / "prefixes/notes.txt").write_text("Not ours")
    requests = [replace(ASKED, prompts=(tuple(random_ids(150, seed)),)) for seed in range(20)]
    for request, engine in zip(requests, engines * 5, strict=True):
        answer(engine, request)
        assert sum(file.stat().st_size for file in files_in(tmp_path)) <= 1 << 20
    later = started(tiny_llama, tmp_path)
    assert [answer(later, requests[number])[0] for number in (-1, 0)] == [128, 0]
    modes = {stat.S_IMODE(file.stat().st_mode) for file in unknown.parent.iterdir() if file != unknown}
    assert (modes, stat.S_IMODE(unknown.parent.stat().st_mode), unknown.exists()) == ({0o600}, 0o700, True)


def test_requests_that_wait_for_the_disk_can_leave_and_share_a_small_cache(tiny_llama, tmp_path):
    requests = [replace(ASKED, id=seed, prompts=(tuple(random_ids(150, seed)),), num_samples=2) for seed in range(4)]
    first = started(tiny_llama, tmp_path)
    expected = [answer(first, request)[1] for request in requests]
    engine = started(tiny_llama, tmp_path, max_batch_total_tokens=256)
    engine.add(requests[0])
    engine.step()
    engine.retire(0)
    assert [*map(tokens_of, run(engine, *requests))] == expected
    assert answer(engine, requests[0])[1] == expected[0]


def test_a_block_that_is_over_the_limit_alone_does_not_lift_it(tmp_path):
    files = BlockFolder(tmp_path, 1, 100_000)
    for number in range(40):
        files.write(bytes([number]), bytes(200_000 if number % 2 else 10_000))
    assert 50_000 < sum(file.stat().st_size for file in files_in(tmp_path)) <= 100_000


@pytest.mark.parametrize("call", ["has", "read"])
def test_a_request_does_not_wait_for_a_disk_that_hangs(tiny_llama, tmp_path, monkeypatch, call):
    _, tokens = answer(started(tiny_llama, tmp_path))
    engine, is_mended = started(tiny_llama, tmp_path), threading.Event()
    monkeypatch.setattr("headrace.engine.cache.disk._STALL_SECONDS", 0.2)
    monkeypatch.setattr(BlockFolder, call, lambda *_: is_mended.wait() and None)
    try:
        assert tokens_of(*run(engine, ASKED)) == tokens
    finally:
        is_mended.set()


def test_after_an_interrupted_step_no_other_prompts_blocks_are_saved_under_the_old_keys(tiny_llama, tmp_path):
    generator, may_write = loaded(tiny_llama, tmp_path), threading.Event()
    (writer := generator.engine._disk._writer).submit(may_write.wait)
    (events,) = run(generator.engine, ASKED)
    generator.reset()
    answer(generator.engine, replace(ASKED, prompts=(tuple(random_ids(150, 1)),)))
    may_write.set()
    writer.shutdown()
    assert answer(started(tiny_llama, tmp_path))[1] == tokens_of(events)


@pytest.mark.parametrize("given", ["{}/config.json", "{}/config.json/within", "s3://bucket/prefixes", "True"])
def test_what_cannot_be_a_folder_stops_the_load(tiny_llama, given):
    with pytest.raises(ConfigError, match=r"option\.prefix_cache_dir=.*(not a folder|a local folder)"):
        started(tiny_llama, given.format(tiny_llama))
