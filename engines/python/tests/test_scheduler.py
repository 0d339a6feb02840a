"""The engine over a fake Runner, whose logits are a hash of everything that its cache holds for a sequence."""

import random
from dataclasses import replace

import numpy as np
import pytest

from driving import engine_of, run, tokens_of
from headrace.contracts.cache import PoolSize
from headrace.contracts.events import Finish, PrefillDone, RequestFailed
from headrace.contracts.request import Request
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, bounded_batches

PAGED = Capabilities(
    max_model_len=48,
    max_sequences=6,
    max_step_tokens=8,
    num_blocks=14,
    block_size=4,
    shares_blocks=True,
    max_idle_blocks=6,
)
SLOTS = Capabilities(
    48, 6, 8, 3, block_size=48, shares_blocks=False, chunks_prefill=False, mixes_prefill_with_decode=False
)
ROOMY = replace(PAGED, num_blocks=1000, max_step_tokens=100, shares_blocks=False)
LONG = replace(PAGED, num_blocks=1000, max_model_len=500, max_idle_blocks=1000)
WINDOWED = replace(PAGED, window=6, window_blocks=PoolSize(9, 4))
RECURRENT = replace(PAGED, states=PoolSize(5, 2))
HYBRID = replace(WINDOWED, states=PoolSize(30, 30), max_draft_tokens=3)
POISON = 20


class FakeRunner:
    vocab_size = 21

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.cells = {}
        self.window_cells = {}
        self.states = {}
        self.batches = []

    def run(self, batch):
        self._check(batch)
        self.batches.append([replace(each, block_ids=[*each.block_ids]) for each in batch])
        for chunk in batch:
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                self.cells[self._cell(chunk, position)] = token_id
        self._check_other_groups(batch)
        for chunk in batch:
            for end in range(chunk.end - chunk.num_logits + 1, chunk.end + 1):
                seen = [self.cells[self._cell(chunk, position)] for position in range(end)]
                logits = np.random.default_rng([end, *seen]).normal(size=(1, self.vocab_size)).astype(np.float32)
                logits[0, POISON] = -np.inf
                yield logits * np.nan if POISON in seen else logits

    def _check_other_groups(self, batch):
        """They must hold what the full group does. A window's cell has all the tokens so far, as a real key does."""
        can, written = self.capabilities, {}
        histories = [[self.cells[self._cell(chunk, position)] for position in range(chunk.end)] for chunk in batch]
        for chunk, history in zip(batch, histories, strict=True):
            for position in range(chunk.start, chunk.end) if can.window else ():
                self.window_cells[self._window_cell(chunk, position)] = history[: position + 1]
            if can.states.num_blocks:
                assert not chunk.start or self.states[chunk.state_id] == history[: chunk.start]
                assert chunk.saved_states[-1][0] == chunk.end
                others = [other.state_id for other in batch if other.start and other is not chunk]
                for end, state_id in chunk.saved_states:
                    assert state_id not in [*written, *others]
                    assert state_id < can.states.num_blocks
                    written[state_id] = history[:end]
        self.states |= written
        for chunk, history in zip(batch, histories, strict=True):
            for position in range(max(0, chunk.start + 1 - can.window), chunk.end) if can.window else ():
                assert self.window_cells[self._window_cell(chunk, position)] == history[: position + 1]

    def _window_cell(self, chunk, position):
        index, slot = divmod(position, self.capabilities.block_size)
        assert 0 <= chunk.window_block_ids[index] < self.capabilities.window_blocks.num_blocks
        return chunk.window_block_ids[index], slot

    def _cell(self, chunk, position):
        index, slot = divmod(position, self.capabilities.block_size)
        assert 0 <= chunk.block_ids[index] < self.capabilities.num_blocks
        return chunk.block_ids[index], slot

    def _check(self, batch):
        can = self.capabilities
        assert 0 < len(batch) <= can.max_sequences
        assert sum(len(each.token_ids) for each in batch) <= can.max_step_tokens or (
            len(batch) == 1 and not can.chunks_prefill
        )
        if not can.chunks_prefill:
            assert all(each.num_logits and (each.start == 0 or len(each.token_ids) == 1) for each in batch)
        if can.mixes_prefill_with_decode:  # None that goes on was absent from the last batch.
            ends = {(each.block_ids[0], each.end) for each in (self.batches or [[]])[-1]}
            assert can.shares_blocks or all((each.block_ids[0], each.start) in ends for each in batch if each.start)
        else:
            assert len({each.start == 0 for each in batch}) == 1


def a_request(request_id, prompt, max_tokens=4, **rest):
    return Request(request_id, (tuple(prompt),), (max_tokens,), **rest)


def random_request(request_id, chance):
    shared = [[1, 2, 3, 4] * 5, [5] * 20][chance.randrange(2)][: chance.randrange(21)]
    prompt = shared + chance.choices(range(20), k=chance.randint(1, 8))
    prompt += [POISON] * (chance.random() < 0.05)
    extras = {"num_samples": chance.choice([1, 1, 3]), "scores_prompt": chance.random() < 0.2, "num_top_logprobs": 1}
    extras["priority"] = chance.randrange(3)
    return a_request(request_id, prompt, chance.randint(0, 20), seed=request_id, end_token_ids=frozenset({0}), **extras)


def most_cached(request, others):
    """The longest start of its prompt that another request's prompt has. Answers are too random to add a block."""
    (prompt,), prompts = request.prompts, [other.prompts[0] for other in others if other is not request]
    return max(length for length in range(len(prompt)) if any(each[:length] == prompt[:length] for each in prompts))


def by_choice(events):
    """Without the cached tokens, which depend on the other requests."""
    plain = [replace(each, num_cached_tokens=0) if isinstance(each, PrefillDone) else each for each in events]
    return sorted(plain, key=lambda each: each.choice)


@pytest.mark.parametrize(
    "capabilities",
    [PAGED, replace(PAGED, shares_blocks=False), SLOTS, WINDOWED, RECURRENT, HYBRID],
    ids=["paged", "unshared", "fixed slots", "windowed", "recurrent", "hybrid"],
)
@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_gives_each_request_its_solo_events_and_returns_every_block(capabilities, seed):
    chance, engine, num_steps = random.Random(seed), engine_of(FakeRunner(capabilities)), 0
    requests = [random_request(number, chance) for number in range(40)]
    arriving, events, cancelled = requests[::-1], {each.id: [] for each in requests}, set()
    while arriving or not engine.is_idle:
        if arriving and chance.random() < 0.3:
            engine.add(arriving.pop())
        if chance.random() < 0.05:
            cancelled.add(victim := chance.randrange(40))
            engine.retire(victim)
        for event in engine.step():
            events[event.request_id].append(event)
        assert (num_steps := num_steps + 1) < 5000, "A request starves."
    for request in (each for each in requests if each.id not in cancelled):
        if POISON in request.prompts[0] and request.max_tokens[0]:
            assert (
                [each for each in events[request.id] if isinstance(each, RequestFailed)]
                == events[request.id][-1:]
                != []
            )
        elif POISON not in request.prompts[0]:
            assert by_choice(events[request.id]) == by_choice(*run(engine_of(FakeRunner(ROOMY)), request))
            first = next(each for each in events[request.id] if isinstance(each, PrefillDone) and each.choice == 0)
            assert first.num_cached_tokens <= most_cached(request, requests) or request.num_samples > 1
            assert sum(each.finish is not None for each in events[request.id]) == request.num_choices
    load = engine.load()
    assert (load.num_running, load.num_waiting) == (0, 0)
    assert not any(group.pool.num_used_blocks for group in engine._scheduler.cache.groups)
    assert load.num_preemptions > 0 or capabilities is SLOTS


def test_a_long_prompt_gets_what_running_requests_leave():
    engine = engine_of(runner := FakeRunner(PAGED))
    engine.add(a_request(0, [1], max_tokens=10))
    engine.step()
    engine.add(a_request(1, [2] * 20))
    assert [event.request_id for event in engine.step()] == [0]
    assert sorted(len(chunk.token_ids) for chunk in runner.batches[-1]) == [1, 7]


@pytest.mark.parametrize(
    "capabilities", [replace(PAGED, max_sequences=1), replace(PAGED, num_blocks=7)], ids=["seats", "blocks"]
)
def test_a_lower_priority_number_gets_what_is_scarce(capabilities):
    engine, order = engine_of(FakeRunner(capabilities)), []
    for number, priority in enumerate([2, 0, 1, 0, -1]):
        engine.add(a_request(number, [number] * 4, max_tokens=20, priority=priority))
    while not engine.is_idle:
        order += [event.request_id for event in engine.step() if event.finish]
    assert order == [4, 1, 3, 2, 0]


def test_short_prompts_pass_a_long_one_which_still_gets_on():
    engine, order = engine_of(FakeRunner(replace(ROOMY, max_model_len=500, max_step_tokens=20))), []
    engine.add(a_request(0, [1] * 400, max_tokens=1))
    for number in range(1, 82):
        order += [event.request_id for event in engine.step() if event.finish]
        engine.add(a_request(number, [2] * 15, max_tokens=1))
    assert (order[:3], 0 in order) == ([1, 2, 3], True)


def test_a_turn_that_is_mostly_cached_passes_a_long_prefill():
    engine, order = engine_of(FakeRunner(replace(LONG, max_step_tokens=20))), []
    run(engine, a_request(0, [2] * 400, max_tokens=1))
    engine.add(a_request(1, [1] * 400, max_tokens=1))
    engine.step()
    engine.add(a_request(2, [2] * 400 + [3] * 8, max_tokens=1))
    while not engine.is_idle:
        order += [event.request_id for event in engine.step() if event.finish]
    assert order == [2, 1]


def test_blocks_that_a_preempted_prompt_finds_again_do_not_count_as_cached():
    engine = engine_of(FakeRunner(replace(PAGED, num_blocks=12, max_step_tokens=4)))
    engine.add(a_request(0, [1] * 3, max_tokens=12))
    engine.step()
    engine.add(a_request(1, [2] * 40, max_tokens=1))
    events = [event for _ in range(50) for event in engine.step() if isinstance(event, PrefillDone)]
    assert engine.load().num_preemptions
    assert [event.num_cached_tokens for event in events] == [0]


def test_each_key_has_a_prefix_cache_of_its_own():
    engine = engine_of(FakeRunner(LONG))
    requests = [a_request(number, range(16), key_name=name) for number, name in enumerate(["alice", "bob", "alice"])]
    assert [run(engine, request)[0][0].num_cached_tokens for request in requests] == [0, 0, 12]


def test_a_priority_does_not_pass_another_keys_requests():
    engine, order = engine_of(FakeRunner(replace(PAGED, max_sequences=1))), []
    for number, (name, priority) in enumerate([("modest", 0), ("greedy", -8), ("greedy", -9)]):
        engine.add(a_request(number, [number], key_name=name, priority=priority))
    while not engine.is_idle:
        order += [event.request_id for event in engine.step() if event.finish]
    assert order == [0, 2, 1]


def test_a_repeated_prompt_runs_only_its_last_block():
    engine = engine_of(FakeRunner(PAGED))
    counts = [run(engine, a_request(number, range(16)))[0][0].num_cached_tokens for number in range(2)]
    assert counts == [0, 12]


def test_samples_of_one_prompt_share_it_within_the_step_and_differ():
    runner = FakeRunner(replace(PAGED, max_step_tokens=40, num_blocks=40))
    (events,) = run(engine_of(runner), a_request(0, range(17), max_tokens=8, num_samples=3))
    assert [len(chunk.token_ids) for chunk in runner.batches[0]] == [17, 1, 1]
    assert len({tuple(tokens_of(events, choice)) for choice in range(3)}) == 3


def test_freed_blocks_are_reused_before_untouched_ones():
    engine = engine_of(runner := FakeRunner(ROOMY))
    for number in range(20):
        run(engine, a_request(number, [number] * 9))
    assert {block for block, _ in runner.cells} == {0, 1, 2}


def test_old_prefixes_take_no_more_memory_than_their_allowance():
    engine = engine_of(runner := FakeRunner(replace(PAGED, num_blocks=1000)))
    for number in range(20):
        run(engine, a_request(number, [number] * 9))
    assert 6 < len({block for block, _ in runner.cells}) <= 6 + 3


def test_a_request_with_many_samples_makes_room_for_a_newcomer():
    engine = engine_of(FakeRunner(ROOMY))
    engine.add(a_request(0, [1], max_tokens=40, num_samples=100))
    engine.step()
    engine.add(a_request(1, [2]))
    assert {event.request_id for event in engine.step()} == {0, 1}


def test_a_request_that_fills_the_whole_cache_finishes():
    engine = engine_of(FakeRunner(replace(PAGED, num_blocks=12)))
    results = run(engine, *(a_request(number, [number] * 8, max_tokens=40) for number in range(3)))
    assert [(len(tokens_of(each)), each[-1].finish) for each in results] == [(40, Finish.LENGTH)] * 3


def test_a_row_of_nan_fails_its_request_alone():
    engine = engine_of(FakeRunner(PAGED))
    bad, good = run(engine, a_request(0, [POISON], num_samples=2), a_request(1, [3]))
    assert [each for each in bad if not isinstance(each, PrefillDone)] == [RequestFailed(0, bad[-1].message)]
    assert [good] == run(engine, a_request(1, [3]))


def test_bounded_batches_keep_every_token_and_every_wanted_row():
    def cells(batch):
        return [
            (chunk.block_ids, position, token_id, position >= chunk.end - chunk.num_logits)
            for chunk in batch
            for position, token_id in enumerate(chunk.token_ids, chunk.start)
        ]

    batch = [Chunk(range(n), 3, [n], wanted) for n, wanted in [(70, 64), (5, 1), (200, 190), (9, 0), (1, 1), (2, 2)]]
    parts = list(bounded_batches(batch))
    assert [each for part in parts for each in cells(part)] == cells(batch)
    assert max(sum(chunk.num_logits for chunk in part) for part in parts) == MAX_LOGIT_ROWS
