"""Decides when half-precision weights are widened to float32. It does not import PyTorch, so the planner can ask."""

from pathlib import Path

from llvmlite.binding import get_host_cpu_features

from headrace.checkpoints.files import read_config, stored_dtype
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings

_INSTRUCTIONS = {"bfloat16": ("avx512bf16", "amx-bf16", "bf16"), "float16": ("avx512fp16", "amx-fp16", "fullfp16")}
_ROOM = 1.5  # The widened weights leave a third of the memory for the KV cache and the load itself.


def widens(weights: Path, settings: Settings, share: Share) -> bool:
    """On a CPU with no instructions for the stored type, PyTorch's matmuls are several times slower than in float32."""
    config = read_config(weights)
    if share.device != "cpu" or settings["option.dtype"] in ("fp32", "bf16") or config.get("quantization_config"):
        return False
    needed = _INSTRUCTIONS.get(stored_dtype(config))
    if not needed or any(map(get_host_cpu_features().get, needed)):
        return False
    files = [*weights.glob("*.safetensors")] or [*weights.glob("*model*.bin")]
    return 2 * sum(file.stat().st_size for file in files) * _ROOM <= share.memory_bytes
