"""Requests with one `prompt_cache_key` find their history in one worker's cache."""

import random
import re

from harness import TEXT, Server, at_once


def test_later_turns_find_their_history_only_if_they_have_a_key(tiny_dir):
    def turn(history, key, route):
        history += [generator.randrange(2, 250) for _ in range(64)]
        answer = server.json(route, prompt=history, max_tokens=1, **({"prompt_cache_key": key} if key else {}))
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"] == len(history) - 64

    def hits(has_keys, route=TEXT):
        """Every other round begins while a long request makes the first worker the busier."""
        histories, found = {f"conversation {route} {n}": [] for n in range(8)}, []
        for _ in range(3):
            with server.open_request(TEXT, prompt="a", max_tokens=99_000, ignore_eos=True):
                server.wait_until_running(1)
                found += [turn(history, has_keys and key, route) for key, history in histories.items()]
            server.wait_until_idle()
            found += [turn(history, has_keys and key, route) for key, history in histories.items()]
        return found[8:]

    generator = random.Random(1)
    with Server([tiny_dir, "-o", "minWorkers=2"]) as server:
        server.ready()
        assert all(hits(True))
        assert all(hits(True, "/invocations"))
        assert not any(hits(False))
        for key in (1, 1, 2, 2):
            server.json("/generate", inputs="a", parameters={"stop": [], "max_new_tokens": 1, "prompt_cache_key": key})
        server.wait_for_log(r"(?s)(path=/generate .*){4}\n")
        assert re.findall(r"path=/generate .* worker=(\d)", server.log) in ([*"1122"], [*"2211"])
        lone = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "prompt_cache_key": "crowd"}
        at_once(*[lambda: server.json(TEXT, **lone)] * 12)
        lines = [each for each in server.log.splitlines() if "generated_tokens=2000" in each]
        assert {each.split()[-1] for each in lines} == {"worker=1", "worker=2"}
