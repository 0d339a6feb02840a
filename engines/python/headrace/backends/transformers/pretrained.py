"""Loads weights into a `transformers` model."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from headrace.backends.transformers.precision import widens
from headrace.checkpoints.config import load_config, scales_rope
from headrace.checkpoints.files import read_config
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)


def load_pretrained(kind: Any, weights_dir: str, settings: Settings, share: Share, **placement: Any) -> Any:
    """`kind` is one of the library's Auto classes."""
    if scales_rope(settings) or "text_config" in read_config(Path(weights_dir)):
        placement["config"] = load_config(weights_dir, settings)
    try:
        model = kind.from_pretrained(weights_dir, **loading_options(weights_dir, settings, share) | placement)
    except SafetensorError as error:
        raise ConfigError(f"{weights_dir}: a weights file is damaged or incomplete: {error}") from error
    return detach_from_files(model).eval()


def loading_options(weights_dir: str, settings: Settings, share: Share) -> dict[str, Any]:
    torch.set_num_threads(share.num_threads)
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = dtypes.get(settings["option.dtype"], "auto")
    if widens(Path(weights_dir), settings, share):
        log.info("This CPU has no instructions for the weights' type, so they are widened to float32, which is faster")
        dtype = torch.float32
    elif dtype == torch.float16 and share.device in ("cpu", "xla"):
        log.info("option.dtype=fp16: on this device the weights stay as stored")
        dtype = "auto"
    return {"dtype": dtype, "device_map": share.device, "trust_remote_code": settings["option.trust_remote_code"]}


def detach_from_files(model: Any) -> Any:
    """The library leaves weights mapped, so that copying new ones over the file would change or crash the model."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.clone()
    return model
