"""Refuses a body that would take far more memory, or time under the GIL, than its bytes suggest."""

import gzip
import io
import json
import zlib
from array import array
from dataclasses import dataclass
from itertools import accumulate

from headrace.contracts.errors import InvalidRequestError

MAX_NESTING = 256

_GZIP_MAGIC, _MAX_GZIP_RATIO = b"\x1f\x8b", 50
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@dataclass(frozen=True, slots=True)
class BodyLimits:
    """Python needs some 40 bytes for a number, and 60 to 200 for a string, an array or an object."""

    num_bytes: int
    num_values: int
    num_containers: int  # Strings, arrays and objects.

    def check_json(self, body: bytes) -> None:
        self.check_size(body)
        if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
            body = body.decode(encoding, errors="replace").encode()
        marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
        num_strings = marks.count(b'"') // 2
        self._check(num_strings, self.num_containers, "strings, arrays and objects")
        structure = b"".join(marks.split(b'"')[::2])
        self._check(structure.count(b","), self.num_values, "values")
        steps = structure.translate(_DEPTH_STEPS, b",")
        self._check(num_strings + len(steps) // 2, self.num_containers, "strings, arrays and objects")
        if max(accumulate(array("b", steps)), default=0) > MAX_NESTING:
            raise InvalidRequestError(f"The JSON is nested more than {MAX_NESTING} deep.")

    def check_size(self, body: bytes) -> None:
        self._check(len(body), self.num_bytes, "bytes")

    def check_csv(self, text: str, separator: str) -> None:
        self._check(sum(map(text.count, (separator, "\n", "\r"))), self.num_containers, "separators and line breaks")

    def max_unpacked_bytes(self, body: bytes) -> int:
        """The most that compressed tensors may unpack to."""
        return max(32 * self.num_values, 4 * len(body))

    @staticmethod
    def _check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise InvalidRequestError(f"The body has more than the limit of {limit} {what}.")


def most_unzipped_bytes(body: bytes) -> int:
    """BodyFields.java has the same limits."""
    is_zipped = body.startswith(_GZIP_MAGIC)
    return min(FOR_TEXT.num_bytes, max(1 << 20, _MAX_GZIP_RATIO * len(body))) if is_zipped else len(body)


def unzipped(body: bytes) -> bytes:
    """It goes by the first bytes, since SageMaker does not pass Content-Encoding on."""
    if not body.startswith(_GZIP_MAGIC):
        return body
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(body)).read((limit := most_unzipped_bytes(body)) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequestError(f"The body's gzip is damaged: {error}.") from error
    if len(data) > limit:
        raise InvalidRequestError(f"The gzip body unpacks to more than its limit of {limit} bytes. Send it unpacked.")
    return data


FOR_TEXT = BodyLimits(num_bytes=12 << 20, num_values=1 << 21, num_containers=1 << 19)
FOR_IMAGES = BodyLimits(num_bytes=64 << 20, num_values=1 << 21, num_containers=1 << 19)
FOR_MEDIA = BodyLimits(num_bytes=1 << 31, num_values=1 << 21, num_containers=1 << 19)
"""Also for tensors, which have binary forms for more values. `max_request_size` bounds the bytes."""
FOR_HANDLERS = BodyLimits(1 << 31, 1 << 31, 1 << 31)
"""No practical limit: a custom handler decides what a body may cost."""
