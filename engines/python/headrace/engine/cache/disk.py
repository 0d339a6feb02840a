"""Copies the prefix cache to files and back. The files are read and written on other threads than the step's."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, Protocol

from headrace.contracts.cache import FULL
from headrace.contracts.runner import CopiesBlocks, Runner
from headrace.engine.cache.cache import Cache
from headrace.engine.sequence import Sequence

log = logging.getLogger(__name__)

Piece = tuple[int, bytes]  # A block of some kind, by its key.

_READ_AHEAD = 16  # Blocks for each request. It also bounds the copying between two steps.
_MAX_UNSAVED = 256  # Sequences that may wait for the disk. Further ones are not saved.
_PATIENCE_SECONDS = 0.05  # With nothing else to do, a step waits this long for the disk.
_STALL_SECONDS = 5.0  # After this long with no answer from the disk, a request computes its prompt.


class BlockFiles(Protocol):
    def has(self, name: bytes) -> bool: ...

    def read(self, name: bytes) -> bytes | None: ...

    def write(self, name: bytes, data: bytes) -> None: ...

    def touch(self, name: bytes, nanoseconds: int) -> None:
        """Sets the time of its last use."""
        ...


@dataclass(slots=True)
class _Restoring:
    lookup: Future[deque[Piece]]  # The pieces that are still to be read.
    reading: deque[tuple[Piece, Future[bytes | None]]] = field(default_factory=deque)
    held: list[tuple[int, int]] = field(default_factory=list)  # Kinds and ids of the blocks that it keeps cached.
    progress_time: float = field(default_factory=time.monotonic)

    @property
    def awaited(self) -> Future[Any]:
        return self.reading[0][1] if self.reading else self.lookup


class DiskCache:
    """A request whose prefix is on disk waits until that is in the cache, where the scheduler finds it as usual."""

    def __init__(self, files: BlockFiles, runner: Runner, cache: Cache) -> None:
        assert isinstance(runner, CopiesBlocks)
        self._files, self._runner, self._cache = files, runner, cache
        self._block_size = runner.capabilities.block_size
        self._readers, self._writer = ThreadPoolExecutor(2, "prefix-reader"), ThreadPoolExecutor(1, "prefix-writer")
        self._restoring: dict[int, _Restoring] = {}
        self._saving: deque[Future[None]] = deque()
        self._is_closed = False

    @property
    def num_restoring(self) -> int:
        return len(self._restoring)

    def close(self) -> None:
        """Call it before another cache uses the runner's blocks."""
        self._is_closed = True
        for threads in (self._readers, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    def save(self, sequence: Sequence) -> None:
        """Call it between steps, or after the model has run, while the sequence holds its blocks."""
        while self._saving and self._saving[0].done():
            if error := self._saving.popleft().exception():
                log.warning("A prefix was not saved: %s", error)
        count, blocks = sequence.num_computed_tokens // self._block_size, []
        points = dict.fromkeys(point for point in (*sequence.resume_points, count) if 0 < point <= count)
        pieces = self._full_pieces(sequence, count) + [own for n in points for own in self._cache.pieces(sequence, n)]
        for kind, key in dict.fromkeys(pieces):
            if (block_id := (pool := self._cache.pool(kind)).find(key)) is not None:
                blocks.append(((kind, key), block_id, pool.num_uses[block_id]))
        if blocks and len(self._saving) < _MAX_UNSAVED:
            self._saving.append(self._writer.submit(self._write, blocks))

    def begin_restoring(self, request_id: int, sequences: Iterable[Sequence]) -> bool:
        """False if the disk can have nothing for it that memory lacks."""
        firsts = [own for own in sequences if own.choice % own.request.num_samples == 0 or own.num_output_tokens]
        # This also makes all the keys, so that the other thread only reads them.
        cacheable = {own: self._full_pieces(own, own.first_logit_position // self._block_size) for own in firsts}
        lasts = (piece for own, full in cacheable.items() if full for piece in self._cache.pieces(own, len(full)))
        if all(map(self._is_in_memory, chain(*cacheable.values(), lasts))):
            return False
        self._restoring[request_id] = _Restoring(self._readers.submit(self._look_up, cacheable))
        return True

    def restore(self, may_wait: bool) -> list[int]:
        """Copies in what has been read. Returns the requests that wait no longer."""
        if may_wait:
            wait([own.awaited for own in self._restoring.values()], _PATIENCE_SECONDS, "FIRST_COMPLETED")
        done = [request_id for request_id, restoring in self._restoring.items() if not self._advance(restoring)]
        return [*filter(self.end_restoring, done)]

    def end_restoring(self, request_id: int) -> bool:
        """False if the request was not waiting."""
        if restoring := self._restoring.pop(request_id, None):
            for kind, block_id in reversed(restoring.held):
                self._cache.pool(kind).release(block_id)
        return restoring is not None

    def _look_up(self, cacheable: dict[Sequence, list[Piece]]) -> deque[Piece]:
        return deque(dict.fromkeys(piece for own in cacheable.items() for piece in self._longest_prefix(*own)))

    def _longest_prefix(self, sequence: Sequence, cacheable: list[Piece]) -> list[Piece]:
        def exists(piece: Piece) -> bool:
            return self._is_in_memory(piece) or self._files.has(_name(piece))

        full = [*takewhile(exists, cacheable)]
        for count in range(len(full), 0, -1):
            if all(map(exists, others := self._cache.pieces(sequence, count))):
                return full[:count] + others
        return []

    def _full_pieces(self, sequence: Sequence, count: int) -> list[Piece]:
        return [(FULL, sequence.block_key(number, self._block_size)) for number in range(count)]

    def _is_in_memory(self, piece: Piece) -> bool:
        return self._cache.pool(piece[0]).find(piece[1]) is not None

    def _advance(self, restoring: _Restoring) -> bool:
        """False once there is no more to do. A damaged file, a full cache or a stalled disk ends it early."""
        if any(self._is_full(kind) for kind, _ in restoring.held[:1] + restoring.held[-1:]):
            return False
        if not restoring.awaited.done():
            return time.monotonic() < restoring.progress_time + _STALL_SECONDS
        wanted, restoring.progress_time = restoring.lookup.result(), time.monotonic()
        while restoring.reading and restoring.awaited.done():
            piece, future = restoring.reading.popleft()
            if not self._hold(restoring, piece, future.result()):
                return False
        while wanted and len(restoring.reading) < _READ_AHEAD:
            if not self._hold(restoring, piece := wanted.popleft(), None):
                restoring.reading.append((piece, self._readers.submit(self._files.read, _name(piece))))
        return bool(restoring.reading)

    def _is_full(self, kind: int) -> bool:
        """Each running sequence may need a block for its next token, and must not be preempted for a restored one."""
        return self._cache.pool(kind).num_free_blocks <= self._cache.num_sequences

    def _hold(self, restoring: _Restoring, piece: Piece, data: bytes | None) -> bool:
        (kind, key), pool = piece, self._cache.pool(piece[0])
        if (block_id := pool.find(key)) is not None:
            pool.share(block_id)
        elif data is None or self._is_full(kind):
            return False
        else:
            self._runner.write_block(kind, block_id := pool.take(), data)
            pool.publish(block_id, key)
        restoring.held.append((kind, block_id))
        return True

    def _write(self, blocks: list[tuple[Piece, int, int]]) -> None:
        """The steps go on meanwhile, so a copy counts only if its block has not been reused by then."""
        now = time.time_ns()
        for number, (piece, block_id, num_uses) in enumerate(blocks):
            if not self._files.has(name := _name(piece)):
                data = self._runner.read_block(piece[0], block_id)
                if self._cache.pool(piece[0]).num_uses[block_id] == num_uses and not self._is_closed:
                    self._files.write(name, data)
            self._files.touch(name, now - 1000 * number)  # A block is of no use without those before it, so they last.


def _name(piece: Piece) -> bytes:
    return bytes([piece[0]]) + piece[1]
