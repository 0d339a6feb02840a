"""Writes random weights for the config of a real model that is too large, or unavailable, to download."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks import load


def save_random_model(folder: Path, config: Any) -> Path:
    """The model gets the small model's tokenizer, which both servers pad to the larger vocabulary."""
    if (index := folder / "model.safetensors.index.json").exists():
        return folder
    shutil.copytree(load.model_dir(), folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], "bfloat16"
    config.save_pretrained(folder)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    files = {name: f"model-{number:05}-of-{len(shapes):05}.safetensors" for number, name in enumerate(shapes, 1)}
    for name, shape in shapes.items():
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape).mul_(0.02)
        save_file({name: values.bfloat16()}, folder / files[name])
    index.write_text(json.dumps({"weight_map": files}))
    return folder
