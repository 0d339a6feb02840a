"""Triton kernels, each with a reference in plain PyTorch. `checks.verified` returns one or the other."""

import os

from headrace.storage.cache_files import cache_dir

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir("triton")))


def uses_triton(device: str) -> bool:
    """TRITON_INTERPRET=1 also sends a CPU down the GPU path, so that the path can be tested without a GPU."""
    return device != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
