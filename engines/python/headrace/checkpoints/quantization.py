"""Tells from a config how its checkpoint is quantised."""

from collections.abc import Mapping
from typing import Any


def quantization_method(config: Mapping[str, Any]) -> str | None:
    """Such as fp8, mxfp4 or awq, from the plain config.json. None for a checkpoint of floats."""
    return (config.get("quantization_config") or {}).get("quant_method")


def int4_layout(quantization: Mapping[str, Any]) -> str | None:
    """The int4 layout that a `quantization_config` names, or None. AWQ's usual layout is called gemm."""

    def word(*keys: str) -> str:
        return str(next(filter(None, map(quantization.get, keys)), "")).lower()

    if word("bits") != "4":
        return None
    gptq = "marlin" if word("is_marlin_format") else word("checkpoint_format", "format") or "gptq"
    return {"awq": word("version", "format") or "gemm", "gptq": gptq}.get(word("quant_method"))
