"""Encodes the images of all requests, one at a time, and keeps the latest results."""

import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from headrace.checkpoints.vision import max_images, processor_options
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.contracts.turns import standing_aside
from headrace.vision.files import read_image_url
from headrace.vision.messages import Describe, Described, Encode, Encoded, Start, Started
from headrace.vision.pixels import open_image
from headrace.vision.process import VisionProcess

log = logging.getLogger(__name__)
T = TypeVar("T")

_CACHE_SHARE, _LEAST_CACHE_BYTES = 1 / 16, 256 << 20  # Of the worker's memory.
_ENTRY_BYTES = 64 << 10  # Counted for each result, beside its features.
_TIME_SHARE = 0.75  # Of option.predict_timeout, after which a silent worker is taken for hung.
_RETRY_SECONDS = 60  # After a tower has failed to load.
_PATIENCE_SECONDS = 0.1  # So that a request whose client has left stops waiting.


@dataclass(frozen=True, slots=True)
class ImageFile:
    data: bytes
    is_low_detail: bool
    digest: bytes  # Of both, and of whose image it is.


class Vision:
    """Any thread may call it. Its methods raise ImageError for a bad image."""

    def __init__(self, plan: LoadPlan, settings: Settings) -> None:
        processor_options(settings)  # So that a bad value stops the load.
        self.max_images = max_images(settings)
        self.num_answers = 0  # From the vision process.
        self._hosts = (settings["option.allowed_media_domains"] or "").lower().replace(",", " ").split()
        self._process = VisionProcess(
            Start(plan.weights, [*settings.entries.values()], plan.share),
            _TIME_SHARE * settings["option.predict_timeout"],
        )
        self._thread = ThreadPoolExecutor(1, "vision")
        self._started: Started | None = None
        self._obstacle, self._retry_time = "", 0.0
        self._results: dict[type, OrderedDict[bytes, Any]] = {Describe: OrderedDict(), Encode: OrderedDict()}
        self._max_bytes = max(_LEAST_CACHE_BYTES, plan.share.memory_bytes * _CACHE_SHARE)  # For each of the two.
        self._lock = threading.Lock()

    def start(self) -> Started:
        """Raises ConfigError if the model's vision tower cannot be loaded."""
        if not self._started and time.monotonic() < self._retry_time:
            raise ConfigError(self._obstacle)
        try:
            self._started = self._started or self._in_turn(self._process.started)
        except ConfigError as error:
            log.warning("This model takes no images, since %s", error)
            self._obstacle, self._retry_time = str(error), time.monotonic() + _RETRY_SECONDS
            raise
        return self._started

    def open(self, url: str, is_low_detail: bool, owner: str) -> ImageFile:
        """Checks the limits, and decodes nothing. Images of different owners share no results, as prompts do not."""
        with standing_aside():
            data = read_image_url(url, self._hosts)
        open_image(data)
        digest = hashlib.sha256(repr((hashlib.sha256(data).digest(), is_low_detail, owner)).encode()).digest()
        return ImageFile(data, is_low_detail, digest)

    def describe(self, image: ImageFile) -> Described:
        described: Described = self._result(Describe, image)
        return described

    def encode(self, image: ImageFile) -> Encoded:
        encoded: Encoded = self._result(Encode, image)
        return encoded

    def encoded_before(self, image: ImageFile) -> Encoded | None:
        encoded: Encoded | None = self._cached(Encode, image)
        return encoded

    def _result(self, kind: type[Describe], image: ImageFile) -> Any:
        return self._cached(kind, image) or self._in_turn(partial(self._ask, kind, image))

    def _cached(self, kind: type[Describe], image: ImageFile) -> Any:
        with self._lock:
            if result := self._results[kind].get(image.digest):
                self._results[kind].move_to_end(image.digest)
            return result

    def _ask(self, kind: type[Describe], image: ImageFile) -> Any:
        if result := self._cached(kind, image):  # Another request has asked meanwhile.
            return result
        result = self._process.ask(kind(image.data, image.is_low_detail))
        self.num_answers += 1
        if isinstance(result, Encoded):
            log.info("Encoded an image of %d bytes", len(image.data))
        with self._lock:
            (results := self._results[kind])[image.digest] = result
            excess = sum(map(_size, results.values())) - self._max_bytes
            while excess > 0 and len(results) > 1:
                excess -= _size(results.popitem(last=False)[1])
        return result

    def _in_turn(self, work: Callable[[], T]) -> T:
        future = self._thread.submit(work)
        try:
            while not future.done():
                with standing_aside():
                    wait([future], _PATIENCE_SECONDS)
            return future.result()
        finally:
            future.cancel()


def _size(result: Described | Encoded) -> int:
    return _ENTRY_BYTES + (len(result.features) if isinstance(result, Encoded) else 0)
