"""Writes random weights for the config of a real model that is too large, or unavailable, to download."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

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
    tied = ["lm_head.weight"] if config.tie_word_embeddings else []
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name not in tied}
    files: dict[str, str] = {}
    for number, (name, shape) in enumerate(shapes.items(), 1):
        is_mxfp4 = config.model_type == "gpt_oss" and len(shape) == 3
        tensors = _mxfp4_experts(name, *shape) if is_mxfp4 else {name: _floats(name, shape)}
        files |= dict.fromkeys(tensors, file := f"model-{number:05}-of-{len(shapes):05}.safetensors")
        save_file(tensors, folder / file)
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def save_gemma_tokenizer(folder: Path, vocab_size: int) -> None:
    """Made-up words in Gemma's form, the only one that the peer converts for Gemma 4."""
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    tokens = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "w", "▁w", "\n"]
    tokens += [f"▁w{number}" for number in range(len(tokens), vocab_size)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "w")], unk_token="<unk>", byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    for name in ("vocab.json", "merges.txt", "special_tokens_map.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def _floats(name: str, shape: torch.Size) -> torch.Tensor:
    """A bias of ones would give all tokens the same experts."""
    is_gain = len(shape) == 1 and not name.endswith("bias")
    values = torch.ones(shape, dtype=torch.bfloat16)
    return values if is_gain else values.normal_(std=0.02)


def _mxfp4_experts(name: str, num_experts: int, num_inputs: int, num_outputs: int) -> dict[str, torch.Tensor]:
    blocks = torch.randint(256, (num_experts, num_outputs, num_inputs // 32, 16), dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint(119, 121, blocks.shape[:-1], dtype=torch.uint8)}
