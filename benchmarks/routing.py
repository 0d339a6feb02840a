"""`python -m benchmarks.routing`: how often a conversation's next turn hits the prefix cache, with two workers."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean
from typing import Any

from benchmarks import load, report, servers

_NUM_CONVERSATIONS, _NUM_TURNS = 8, 6
_OPENING_TOKENS, _TURN_TOKENS, _ANSWER_TOKENS, _PAUSE_SECONDS = 256, 48, (16, 48), 2
_SEEDS = itertools.count()
Turn = tuple[bool, float, float]  # Whether the turn hit, the cached share of its history, and its time to first token.


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=3).parse_args()
    turns: dict[bool, list[Turn]] = {False: [], True: []}
    with servers.headrace(load.model_dir(), "quantize=int8", settings=["minWorkers=2"]) as server:
        for _, has_key in itertools.product(range(arguments.rounds), turns):
            with ThreadPoolExecutor(_NUM_CONVERSATIONS) as threads:
                seeds = itertools.islice(_SEEDS, _NUM_CONVERSATIONS)
                turns[has_key] += itertools.chain(*threads.map(partial(_converse, server.port, has_key), seeds))
    rows = []
    for name, results in zip(("To the least busy", "By `prompt_cache_key`"), turns.values(), strict=True):
        hits, shares, seconds = zip(*results, strict=True)
        rows.append([name, f"**{mean(hits):.0%}** of {len(hits)}", f"{mean(shares):.0%}", f"{mean(seconds):.2f} s"])
    head = ["Routing", "Later turns that hit", "History found", "Mean time to first token"]
    report.publish("routing", report.table(head, rows), arguments)


def _converse(port: int, has_key: bool, seed: int) -> list[Turn]:
    """Every turn but the first. A turn hits if more tokens are cached than the turn before last can have left."""
    generator, turns, lengths = random.Random(seed), [], [0]
    (history,) = load.make_prompts(1, _OPENING_TOKENS)
    key: dict[str, Any] = {"prompt_cache_key": str(seed)} if has_key else {}
    for _ in range(_NUM_TURNS):
        history += load.make_prompts(1, _TURN_TOKENS)[0]
        answer = load.complete(port, history, generator.randint(*_ANSWER_TOKENS), return_token_ids=True, **key)
        if lengths[1:]:
            turns.append(
                (answer.num_cached_tokens > lengths[-2], answer.num_cached_tokens / lengths[-1], answer.times[0])
            )
        history += answer.token_ids
        lengths.append(len(history))
        time.sleep(generator.uniform(0, _PAUSE_SECONDS))
    return turns


if __name__ == "__main__":
    main()
