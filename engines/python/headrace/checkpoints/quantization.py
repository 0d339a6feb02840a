"""Tells from a config how its checkpoint is quantised."""

from collections.abc import Mapping
from typing import Any


def int4_layout(quantization: Mapping[str, Any]) -> str | None:
    """The int4 layout that a `quantization_config` names, or None. AWQ's usual layout is called gemm."""

    def word(*keys: str) -> str:
        return str(next(filter(None, map(quantization.get, keys)), "")).lower()

    if word("bits") != "4":
        return None
    gptq = "marlin" if word("is_marlin_format") else word("checkpoint_format", "format") or "gptq"
    return {"awq": word("version", "format") or "gemm", "gptq": gptq}.get(word("quant_method"))
