"""Tells from a config how its checkpoint is quantised."""

from collections.abc import Mapping
from typing import Any

_COMPRESSED_FORMATS = {
    "dense",
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")),
}
_BITS_AND_SYMMETRY = ((4, True), (4, False), (8, True))


def quantization_method(config: Mapping[str, Any]) -> str | None:
    """Such as fp8, mxfp4 or awq, from the plain config.json. None for a checkpoint of floats."""
    return (config.get("quantization_config") or {}).get("quant_method")


def has_readable_scales(quantization: Mapping[str, Any]) -> bool:
    """Whether `scaled.py` reads the checkpoint: not if it is sparse, rotated, or of another number of bits."""
    method = quantization.get("quant_method")
    if method != "compressed-tensors":
        return method == "fp8" or (method == "modelopt" and quantization.get("quant_algo") in ("FP8", "NVFP4"))
    groups = (quantization.get("config_groups") or {}).values()
    is_sparse = (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    formats = {group.get("format") or quantization.get("format") for group in groups}
    if is_sparse or quantization.get("transform_config") or formats - _COMPRESSED_FORMATS:
        return False
    schemes = weight_schemes(quantization)
    return all((own.get("num_bits", 8), own.get("symmetric", True)) in _BITS_AND_SYMMETRY for own in schemes)


def weight_schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How each of a compressed-tensors config's groups of layers has its weights quantised."""
    groups = (quantization.get("config_groups") or {}).values()
    return [group.get("weights") or {} for group in groups if isinstance(group, dict)]


def int4_layout(quantization: Mapping[str, Any]) -> str | None:
    """The int4 layout that a `quantization_config` names, or None. AWQ's usual layout is called gemm."""

    def word(*keys: str) -> str:
        return str(next(filter(None, map(quantization.get, keys)), "")).lower()

    if word("bits") != "4":
        return None
    gptq = "marlin" if word("is_marlin_format") else word("checkpoint_format", "format") or "gptq"
    return {"awq": word("version", "format") or "gemm", "gptq": gptq}.get(word("quant_method"))
