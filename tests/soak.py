"""`make soak`: mixed requests from many clients, while workers are killed and frozen and the model is reloaded."""

import argparse
import itertools
import json
import random
import re
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.worst_bodies import FOR_ANY_GENERATOR
from harness import CHAT, TEXT, Server, user, wait_until, without_keep_alives
from tiny_models import save_model

NUM_CLIENTS, NUM_KINDS = 32, 300
COSTLY_SCALE = 0.05
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CALL = {"tools": [{"function": {"name": "f", "parameters": FLAG}}], "tool_choice": "f", "truncate": 40}
MALFORMED = [b"", b"{", b"[" * 5000, b"\xff\xfe\x00", b'{"prompt": 5}', b'{"prompt": "a", "max_tokens": 999999999}']
# Ids, times, and what was found in the cache.
PASSING = re.compile(r'[0-9a-f]{24,32}|\b1\d{9}\b|"(cached|cache_read_input|input)_tokens":\d+')
GROWTH_ALLOWED = {"megabytes": 20, "threads": 34, "descriptors": 40}  # A worker starts parsers as it needs them.


def valid_request(number):
    chance = random.Random(number)
    prompt = "".join(chance.choices([*"abc de🦒", "</s>"], k=chance.choice([3, 30, 200])))
    length, streams = chance.choice([4, 30, 150]), chance.random() < 0.7
    common = {"seed": number, "stream": streams}
    parameters = {"seed": number, "do_sample": True, "max_new_tokens": length}
    return chance.choice(
        [
            (TEXT, {**common, "prompt": prompt, "max_tokens": length, "logprobs": 1, "n": chance.choice([1, 3])}),
            (TEXT, {**common, "prompt": [prompt] * 3, "max_tokens": length}),
            (CHAT, {**common, "messages": user(prompt), "max_tokens": length, "guided_json": FLAG}),
            (CHAT, {**common, "messages": user(prompt), "max_tokens": 80, **CALL}),
            ("/v1/messages", {**common, "messages": user(prompt), "max_tokens": length, "stop_sequences": ["ab"]}),
            ("/v1/responses", {**common, "input": prompt, "max_output_tokens": length}),
            ("/", {"inputs": prompt, "parameters": parameters, "stream": streams}),
            ("/invocations", {"inputs": prompt, "parameters": parameters, "stream": streams}),
        ]
    )


def answer(server, number):
    route, body = valid_request(number)
    response = server.post(route, **body)
    lines = PASSING.sub("", without_keep_alives(response)).split("\n")
    return response.status_code, sorted(lines, key=lambda line: re.findall(r'"choices":\[\{"index":(\d)', line))


def act(server, solo, number):
    """What it did, or what went wrong."""
    chance = random.Random(f"act {number}")
    if (lot := chance.random()) < 0.05:
        status = server.http.post(TEXT, content=chance.choice(MALFORMED)).status_code
        return "malformed" if status == 400 else f"FAULT: a malformed body got {status}"
    if lot < 0.06:
        case = chance.choice(FOR_ANY_GENERATOR)
        body = case.body(COSTLY_SCALE)
        if chance.random() < 0.5:
            with server.open_request(case.route, **json.loads(body)):
                return "hung up on a costly body"
        status = server.http.post(case.route, content=body).status_code
        return "costly" if status == case.status else f"FAULT: {case.name} got {status}"
    if lot < 0.07:
        status = server.http.post(TEXT, json={"prompt": "a"}, headers={"origin": "https://page.example"}).status_code
        return "from a page" if status == 403 else f"FAULT: a page got {status}"
    if lot < 0.15:
        with server.open_request(TEXT, prompt=f"{number} " * 9, max_tokens=500, stream=lot < 0.1):
            time.sleep(chance.random() / 20)
        return "hung up"
    kind = chance.randrange(len(solo))
    actual = answer(server, kind)
    return "equal" if actual == solo[kind] else f"FAULT: request {kind} got {str(actual)[:300]}"


def disturb(server, folder, seconds, is_over, counts):
    """A reload comes between each two faults. The new version serves before the old one goes."""
    for version, fault in enumerate(itertools.cycle([signal.SIGKILL, signal.SIGSTOP]), start=1):
        if is_over.wait(seconds / 2):
            return
        with suppress(psutil.NoSuchProcess, IndexError):
            server.workers()[0].send_signal(fault)
            counts[fault.name] += 1
        if is_over.wait(seconds / 2):
            return
        server.http.post("/models", params={"url": folder, "model_version": version}).raise_for_status()
        server.http.delete(f"/models/tiny/{version - 1}").raise_for_status()
        counts["reloads"] += 1


def usage(process):
    with process.oneshot():
        memory = process.memory_full_info()
        return {
            "megabytes": (memory.rss + memory.swap) >> 20,
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
        }


def soak(folder, num_requests, seconds_between_faults, num_kinds=NUM_KINDS):
    """Counts of what happened, and what each process used after each tenth. A key that starts with FAULT is one."""
    # A small cache, since that grows to its limit by design.
    options = [
        "-o",
        "option.predict_timeout=5",
        "-o",
        "option.max_batch_total_tokens=16384",
        "-o",
        "retry_threshold=99",
    ]
    counts, is_over, history = Counter(), threading.Event(), {"frontend": [], "worker": []}
    with (
        Server(["-m", f"tiny:0={folder}", *options]) as server,
        ThreadPoolExecutor(NUM_CLIENTS) as clients,
        ThreadPoolExecutor(1) as aside,
    ):
        solo, numbers = [answer(server.ready() if not n else server, n) for n in range(num_kinds)], itertools.count()
        assert {status for status, _ in solo} == {200}

        def run_tenths(count):
            for _ in range(count):
                part = itertools.islice(numbers, num_requests // 10)
                counts.update(clients.map(lambda number: act(server, solo, number), part))
                server.wait_until_idle()
                history["frontend"].append(usage(psutil.Process(server.process.pid)))
                history["worker"] += map(usage, server.workers() if is_over.is_set() else ())

        disturbing = aside.submit(disturb, server, folder, seconds_between_faults, is_over, counts)
        try:
            run_tenths(7)
        finally:
            is_over.set()
        disturbing.result()
        wait_until(lambda: server.metric("workers") == len(server.workers()) == 1)
        run_tenths(3)  # The last worker is left alone, to show whether it levels off.
        for name, samples in history.items():
            before, after = samples[len(samples) // 3], samples[-1]
            counts.update(
                f"FAULT: the {name}'s {k} grew" for k, most in GROWTH_ALLOWED.items() if after[k] - before[k] > most
            )
        counts.update("FAULT: in the log" for _ in re.findall("Traceback|ERROR", server.log))
    return counts, history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds-between-faults", type=float, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        model = save_model(Path(home, "tiny"), max_position_embeddings=4096)
        counts, history = soak(model, arguments.requests, arguments.seconds_between_faults)
    print(json.dumps(counts, indent=2))
    for name, key in itertools.product(history, GROWTH_ALLOWED):
        print(f"The {name}'s {key}:", *(each[key] for each in history[name]))
    raise SystemExit(any(each.startswith("FAULT") for each in counts))
