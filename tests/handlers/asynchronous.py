import asyncio
from pathlib import Path

from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

meeting = asyncio.Barrier(3)


async def handle(inputs):
    if inputs.is_empty():
        return None
    body = inputs.get_as_json()
    if "meet" in body:
        await meeting.wait()
    if "count" in body:
        return count(body["count"])
    return create_non_stream_output({"echo": body["text"]}, {"x-mine": 1}, body.get("error"), body.get("code"))


async def count(limit):
    try:
        for number in range(limit):
            yield create_stream_chunk_output({"n": number}, last_chunk=number == limit - 1)
            await asyncio.sleep(0.01)
    finally:
        Path(f"closed-{limit}").touch()
