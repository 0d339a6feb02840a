"""Does what the header x-do names. Files in its directory let a test hold it up, and see what it did."""

import itertools
import logging
import os
import sys
import time
from pathlib import Path

from djl_python import Output

warm_up = {}


def handle(inputs):
    if inputs.is_empty():
        warm_up.update(inputs.get_properties())
        return None
    return globals()[inputs.get_property("x-do") or "double"](inputs)


def describe(inputs):
    content = [
        [key, value.decode("latin-1")] for key, value in zip(inputs.content.keys, inputs.content.values, strict=True)
    ]
    seen = {"warm_up": warm_up, "properties": inputs.get_properties(), "content": content, "cwd": str(Path.cwd())}
    return Output().add(seen | {"environment": dict(os.environ), "pid": os.getpid()})


def double(inputs):
    return Output().add_as_numpy([each + each for each in inputs.get_as_numpy()])


def obey(inputs):
    order = inputs.get_as_json()
    output = Output(order.get("code", 200), order.get("message", "OK")).add("first", "other").add("body", "data")
    output.properties |= order.get("headers", {})
    return output


def evaluate(inputs):
    return eval(inputs.get_property("x-code") or inputs.get_as_string())


def fail(error):
    raise error


def chatter(inputs):
    print("printed", inputs.get_as_string())
    os.write(1, b"\x00\x00\x00\x05bytes\n")
    logging.info("logged %s", inputs.get_as_string())
    return Output().add(sys.stdin.read() or "quiet").finalize(print, "finalized", inputs.get_as_string())


def failing_stream(*items):
    yield from items
    raise ValueError("It broke")


def endless(inputs):
    def numbers():
        try:
            for number in itertools.count():
                yield number
                time.sleep(0.01)
        finally:
            Path("closed").touch()

    return Output().add_stream_content(numbers())


def wait(inputs):
    while not Path(inputs.get_as_string()).exists():
        time.sleep(0.01)
    return Output().add(str(os.getpid()))
