"""Tells from a config how its checkpoint is quantised."""

from collections.abc import Mapping
from typing import Any


def quantization_method(config: Mapping[str, Any]) -> str | None:
    """Such as fp8, mxfp4 or awq, from the plain config.json. None for a checkpoint of floats."""
    return (config.get("quantization_config") or {}).get("quant_method")


def has_readable_scales(quantization: Mapping[str, Any]) -> bool:
    """Whether `scaled.py` reads the checkpoint: not if it is sparse, rotated, or of another number of bits."""
    method = quantization.get("quant_method")
    if method != "compressed-tensors":
        return method == "fp8" or (method == "modelopt" and quantization.get("quant_algo") in ("FP8", "NVFP4"))
    schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    is_sparse = (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    is_plain = not (is_sparse or quantization.get("transform_config") or "marlin" in str(quantization.get("format")))
    return is_plain and all(
        own.get("num_bits", 8) == 4 or (own.get("num_bits", 8) == 8 and own.get("symmetric", True)) for own in schemes
    )


def int4_layout(quantization: Mapping[str, Any]) -> str | None:
    """The int4 layout that a `quantization_config` names, or None. AWQ's usual layout is called gemm."""

    def word(*keys: str) -> str:
        return str(next(filter(None, map(quantization.get, keys)), "")).lower()

    if word("bits") != "4":
        return None
    gptq = "marlin" if word("is_marlin_format") else word("checkpoint_format", "format") or "gptq"
    return {"awq": word("version", "format") or "gemm", "gptq": gptq}.get(word("quant_method"))
