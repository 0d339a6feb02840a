"""Where a model with a sliding window or recurrent state can resume, and what that holds."""

from dataclasses import replace

import pytest

from driving import engine_of, run, settings_of, tokens_of
from headrace.backends.sizing import paged_capabilities
from headrace.contracts.cache import Footprint, PoolSize
from headrace.contracts.events import PrefillDone
from headrace.contracts.plan import Share
from test_scheduler import LONG, FakeRunner, a_request

WINDOWED = replace(LONG, window=10, window_blocks=PoolSize(1000, 1000))
RECURRENT = replace(LONG, states=PoolSize(20, 20))
SYSTEM = [n % 19 for n in range(200)]

each_kind = pytest.mark.parametrize("capabilities", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])


def num_cached(engine, prompt):
    return run(engine, a_request(0, prompt))[0][0].num_cached_tokens


@each_kind
def test_a_turn_resumes_near_the_last_prompts_end_though_its_template_has_rewritten_that(capabilities):
    engine = engine_of(FakeRunner(capabilities))
    run(engine, a_request(0, [*SYSTEM, 1, 2, 3, 4, 5], max_tokens=60))
    assert num_cached(engine, [*SYSTEM, 9, 9, 9, 9, 9, 9]) == 188


@each_kind
def test_a_turn_resumes_at_the_end_of_the_last_answer(capabilities):
    engine = engine_of(FakeRunner(capabilities))
    (events,) = run(engine, a_request(0, SYSTEM, max_tokens=63))
    assert num_cached(engine, [*SYSTEM, *(token.id for token in tokens_of(events)), 1]) == 260


@each_kind
def test_the_third_chat_resumes_where_the_second_left_the_first(capabilities):
    engine = engine_of(FakeRunner(capabilities))
    assert [num_cached(engine, SYSTEM + [number] * 100) for number in range(3)] == [0, 0, 200]


@each_kind
def test_a_prefix_that_is_computed_again_stays_cached_in_a_small_pool(capabilities):
    engine = engine_of(FakeRunner(replace(capabilities, num_blocks=90)))
    assert [num_cached(engine, SYSTEM + [number] * 20) for number in range(5)] == [0, 0, 200, 200, 200]


@each_kind
def test_the_samples_of_a_prompt_prefill_it_once(capabilities):
    (events,) = run(
        engine_of(FakeRunner(replace(capabilities, max_step_tokens=64))), a_request(0, SYSTEM, num_samples=4)
    )
    counts = [event.num_cached_tokens for event in events if isinstance(event, PrefillDone)]
    assert min(counts[1:]) >= 184


def test_a_long_sequence_reuses_the_blocks_behind_its_window():
    run(engine_of(runner := FakeRunner(WINDOWED)), a_request(0, SYSTEM, max_tokens=250))
    assert len({block for block, _ in runner.window_cells}) <= 9  # The window, a step, and the prompt's last window.


def test_a_long_answer_keeps_only_its_latest_snapshot():
    run(engine_of(runner := FakeRunner(RECURRENT)), a_request(0, SYSTEM, max_tokens=250))
    assert len(runner.states) <= 4


def test_a_replacement_fits_in_what_the_lost_worker_claimed():
    alone, weight_bytes, settings = Share(1, 8 << 30, 0.01), 1 << 30, settings_of(max_model_len=8192)
    sizes = settings, 8192, 32, Footprint(full_token_bytes=1 << 17), weight_bytes
    cache = paged_capabilities(alone, *sizes).cache_size
    crowded = replace(alone, granted_bytes=weight_bytes + cache.bytes_with(cache.least_blocks))
    assert paged_capabilities(crowded, *sizes).max_model_len == 8192
