"""Runs a list of operations on several threads, in one native call.

Each operation is split into tasks, which threads claim from a shared counter. A task waits for the earlier operations'
tasks, not at a barrier of all threads, so a descheduled thread delays only the task that it holds.
"""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import I32, I64, Builder, Value
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import callback, kernel
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.cpu.vectors import instruction

BAND_ROWS = 16  # A band is the rows that one task of a row-wise operation takes.
_SPINS_BEFORE_YIELD = 2000


class Per(IntEnum):
    """What an operation's number of tasks grows with."""

    STEP = 0
    BAND = 1  # BAND_ROWS rows.
    QUERY_TILE = 2
    SEGMENT = 3  # Rows that share a LoRA adapter.
    EXPERT = 4  # Each expert that the step's rows can be routed to.
    CHUNK = 5
    KEY_RANGE = 6  # A query tile, or one segment of its keys.
    SPLIT_TILE = 7


class Counts(NamedTuple):
    """A step's size, in the units of `Per`."""

    num_rows: int
    num_query_tiles: int = 0
    num_segments: int = 0
    num_experts: int = 0
    num_chunks: int = 0
    num_key_ranges: int = 0
    num_split_tiles: int = 0


@dataclass(frozen=True, slots=True)
class Operation:
    task: Any  # From `compile_task`.
    arguments: dict[str, Any]  # The fields of the task's record. An array stands for its address, and None is 0.
    num_tasks: int
    per: Per
    scratch_bytes: int = 0
    then: "Operation | None" = None  # A second stage, which is always recorded with it.
    states: Any = None  # The recurrent states that it owns, by their id.


def record(*integers: str, floats: Sequence[str] = ()) -> np.dtype[np.void]:
    """The type of an operation's arguments."""
    return np.dtype([*((name, np.int64) for name in integers), *((name, np.float32) for name in floats)], align=True)


def compile_task(arguments: np.dtype[np.void]) -> Callable[[Callable[..., None]], Any]:
    """Compiles `function(op, task, num_rows, scratch)`: `op` is the record, `scratch` the thread's own memory."""
    signature = types.void(numba.from_dtype(arguments), types.int64, types.int64, types.int64)
    return lambda function: (callback(function, signature), arguments)


class Threads:
    """A thread pool: the calling thread and `count - 1` helpers, which sleep between programs."""

    def __init__(self, count: int, cores: Sequence[int] = ()) -> None:
        """With `cores`, each helper is pinned to one core. The first core is left for the caller."""
        self.count = count
        inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count)]
        self._first_inboxes = inboxes[1:3]
        for number in range(1, count):  # They wake each other as a binary tree, so that the caller can start at once.
            arguments = number, inboxes[number], inboxes[2 * number + 1 : 2 * number + 3]
            thread = threading.Thread(target=_help, args=arguments, name="headrace-compute", daemon=True)
            thread.start()
            if cores and thread.native_id:
                os.sched_setaffinity(thread.native_id, [cores[number]])
            weakref.finalize(self, inboxes[number].put, None)

    def work(self, *job: Any) -> None:
        for inbox in self._first_inboxes:
            inbox.put(job)
        _work(0, *job)


def _help(number: int, inbox: SimpleQueue[Any], next_inboxes: list[SimpleQueue[Any]]) -> None:
    while job := inbox.get():
        for other in next_inboxes:
            other.put(job)
        _work(number, *job)


class Program:
    def __init__(self, operations: Sequence[Operation], threads: Threads) -> None:
        self.operations = operations  # Keeps alive what the addresses point to.
        self.threads = threads
        stages = [[operation, *filter(None, [operation.then])] for operation in operations]
        self._firsts, operations = np.cumsum([0, *map(len, stages)]), [stage for own in stages for stage in own]
        self._records = [_fill_record(operation) for operation in operations]
        functions = [operation.task[0].address for operation in operations]
        self._calls = np.array([functions, [fields.ctypes.data for fields in self._records]], np.int64)
        self._num_tasks = np.array([operation.num_tasks for operation in operations], np.int64)
        self._per = np.array([operation.per for operation in operations])
        self._scratch = allocate(
            (threads.count, round_up(max(operation.scratch_bytes for operation in operations) + 1, 4096)), np.uint8
        )

    def part(self, first: int, end: int) -> "Program":
        """A slice of this program. The two share their scratch memory, so they must not run at the same time."""
        part = copy.copy(self)
        part.operations, first, end = self.operations[first:end], self._firsts[first], self._firsts[end]
        part._calls = self._calls[:, first:end].copy()
        part._num_tasks, part._per = self._num_tasks[first:end], self._per[first:end]
        return part

    def run(self, counts: Counts) -> None:
        if not self.operations:
            return
        units = np.array([1, -(-counts.num_rows // BAND_ROWS), *counts[1:]])
        ends = (self._num_tasks * units[self._per]).cumsum()
        # New counters each time: a helper that wakes late finds its own run finished, and touches nothing.
        self.threads.work(np.zeros(32, np.int64), self._calls, ends, counts.num_rows, self._scratch)


def _fill_record(operation: Operation) -> Any:
    kind = operation.task[1]
    values = (operation.arguments[name] for name in kind.names)
    return np.array(tuple(value.ctypes.data if isinstance(value, np.ndarray) else value or 0 for value in values), kind)


@kernel
def _work(thread: int, counters: Any, calls: Any, ends: Any, num_rows: int, scratch: Any) -> None:
    claimed, done = counters[8:].ctypes.data, counters[24:].ctypes.data  # On cache lines of their own.
    own_scratch = scratch[thread].ctypes.data
    operation, first, spins, ticket, is_claimed = 0, 0, 0, 0, False
    while True:
        while ticket >= ends[operation] and operation < len(ends) - 1:
            first = ends[operation]
            operation += 1
        if ticket >= ends[-1] and (thread > 0 or _read(done) == ends[-1]):
            return
        if ticket >= ends[-1] or _read(done) < first:  # Waiting reads one cache line, and writes none.
            spins += 1
            if spins < _SPINS_BEFORE_YIELD:
                _pause()
            else:
                _yield()
        elif is_claimed:
            _call(calls[0, operation], calls[1, operation], ticket - first, num_rows, own_scratch)
            _increment(done)
            ticket, is_claimed, spins = _read(claimed), False, 0
        elif _read(claimed) >= ends[operation]:
            ticket = _read(claimed)
        else:  # Unlike a compare-and-swap this never has to be retried, though it may give a later operation's task.
            ticket, is_claimed = _increment(claimed), True


_pause = instruction(types.none)(ISA.pause)
_call = instruction(types.none, *[types.int64] * 5)(emit.call_address)


@instruction(types.none)
def _yield(b: Builder) -> None:
    emit.call(b, "sched_yield", I32)


@instruction(types.int64, types.int64)
def _read(b: Builder, counter: Value) -> Value:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@instruction(types.int64, types.int64)
def _increment(b: Builder, counter: Value) -> Value:
    """Returns the value before."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")
