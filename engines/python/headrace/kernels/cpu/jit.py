"""Compiles kernels through a disk cache that is keyed on the CPU and on every kernel's source."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba

from headrace.contracts.caches import cache_dir, source_digest
from headrace.kernels.cpu.isa import TARGET

# No reference counts, and IEEE division instead of exceptions. No fast-math either: sums keep their written order.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def helper(function: Callable[..., Any]) -> Any:
    """A function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL."""
    with _cached(function):
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """A function that native code calls through its `.address`."""
    with _cached(function):
        return numba.cfunc(signature, cache=True, forceinline=True, **_OPTIONS)(function)


@contextmanager
def _cached(function: Callable[..., Any]) -> Iterator[None]:
    # Variants of one closure get files of their own: processes that compile at once would mix up a shared index.
    function.__qualname__ = "-".join([function.__name__, *(str(c.cell_contents) for c in function.__closure__ or ())])
    users_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_directory())
    try:
        yield
    finally:
        numba.config.CACHE_DIR = users_directory


@cache
def kernels_key() -> str:
    """Numba's own key covers only the file that defines a kernel, not the files it draws on."""
    key = repr((TARGET, numba.__version__, source_digest(Path(__file__).parents[1])))
    return hashlib.sha256(key.encode()).hexdigest()[:16]


@cache
def _cache_directory() -> Path:
    directory = cache_dir("kernels") / kernels_key()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="headrace-kernels-"))
    return directory
