"""Compiles kernels through a disk cache that is keyed on the CPU and on every kernel's source."""

import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from headrace.kernels.cpu.isa import TARGET
from headrace.storage.cache_files import cache_dir, entry_name, make_private, read_entry, source_digest, write_entry

# No reference counts, and IEEE division instead of exceptions. No fast-math either: sums keep their written order.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def helper(function: Callable[..., Any]) -> Any:
    """A function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(_named_for_variant(function))
    compiled._cache = _DiskCache(function)
    return compiled


def callback(function: Callable[..., Any], signature: Any) -> Any:
    """A function that native code calls through its `.address`."""
    types = signature.args, signature.return_type
    compiled: Any = CFunc(_named_for_variant(function), types, locals={}, options={"forceinline": True, **_OPTIONS})
    compiled._cache = _DiskCache(function)
    with ExitStack() as locks:  # Of the workers that start together one compiles it, and the others then load it.
        with suppress(OSError):
            make_private(folder := cache_dir("kernels") / kernels_key())
            locks.enter_context(FileLock(folder / f"{entry_name(function.__qualname__)}.lock"))
        compiled.compile()
    return compiled


@cache
def kernels_key() -> str:
    """The cache key. It covers every file under kernels/, since a kernel may inline code from any of them."""
    return entry_name((TARGET, numba.__version__, source_digest(Path(__file__).parents[1])))


def _named_for_variant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives each variant of a closure its own symbol names, which would otherwise clash when loaded from the cache."""
    function.__qualname__ = "-".join([function.__name__, *(str(c.cell_contents) for c in function.__closure__ or ())])
    return function


class _DiskCache(NullCache):
    """Replaces Numba's cache, which fails on a damaged file, a full disk or a read-only folder."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        data = read_entry(self._file(signature, context.codegen()))
        return CompileResult._rebuild(context, *pickle.loads(data)) if data else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # Dynamic globals are addresses in this process.
            write_entry(self._file(signature, result.codegen), dumps(result._reduce()))

    def _file(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        place = function.__module__, function.__code__.co_firstlineno, function.__qualname__
        key = place, str(signature), codegen.magic_tuple(), sys.version_info[:2]
        return cache_dir("kernels") / kernels_key() / f"{function.__name__}-{entry_name(key)}"
