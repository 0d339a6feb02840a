"""Triton kernels, each with a twin in plain PyTorch. `checks.verified` hands out one or the other."""

import os


def uses_triton(device: str) -> bool:
    """Triton's own switch for its interpreter also puts a CPU on the GPU's path, which is how that is tested."""
    return device != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
