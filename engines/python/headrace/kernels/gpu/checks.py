"""Checks a Triton kernel against its PyTorch reference before it is used."""

import logging
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.gpu import plain
from headrace.kernels.gpu.trials import Arguments

log = logging.getLogger(__name__)

MODULES = {
    "attend": "attention",
    **dict.fromkeys(("add_and_norm", "norm", "rope_and_store", "gate"), "rows"),
    **dict.fromkeys(("delta_rule", "gated_norm"), "delta_net"),
    "convolve": "convolution",
    "selective_scan": "mamba",
    "matmul": "matmul",
    "perturb": "noise",
}
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}  # For values of about 1.


def verified(name: str, trials: Iterable[Arguments]) -> Callable[..., Any]:
    """The named Triton kernel, or its PyTorch reference if the kernel fails to compile, to run or to agree."""
    try:
        for arguments in trials:
            compare(name, arguments)
        return triton_kernel(name)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[-400:]
        log.warning("The GPU kernel %s failed its check, so slower PyTorch takes its place: %s", name, cause)
        return getattr(plain, name)


def is_triton(kernel: Callable[..., Any]) -> bool:
    return kernel.__module__ != plain.__name__


def triton_kernel(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{__package__}.{MODULES[name]}"), name)


def compare(name: str, arguments: Arguments) -> None:
    """Raises unless kernel and reference agree, in their results and in the arguments that they write to."""
    outcomes = []
    for function in (triton_kernel(name), getattr(plain, name)):
        own = [_copy(argument) if isinstance(argument, Tensor) else argument for argument in arguments]
        outcomes.append([value for value in (function(*own), *own) if isinstance(value, Tensor)])
    for actual, expected in zip(*outcomes, strict=True):
        assert_agree(actual, expected)


def assert_agree(actual: Tensor, expected: Tensor) -> None:
    tolerance = _TOLERANCES.get(expected.dtype, 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
