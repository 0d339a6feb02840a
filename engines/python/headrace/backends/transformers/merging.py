"""Saves a model with a LoRA adapter merged into its weights."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from headrace.backends.transformers.adapters import adapter_base
from headrace.checkpoints.files import MERGED_FROM, adapter_digest
from headrace.checkpoints.lora import read_tuning
from headrace.checkpoints.lora_changes import Dense, find_changes
from headrace.contracts.adapter import Tuning
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings


def merge_adapter(adapter_dir: Path, base_dir: Path, target: Path, settings: Settings) -> None:
    if target.exists() and not (target / MERGED_FROM).is_file():
        raise ConfigError(f"{target}: this folder is in the way, and Headrace did not make it")
    tuning, trust = read_tuning(adapter_dir), {"trust_remote_code": settings["option.trust_remote_code"]}
    has_encoder = AutoConfig.from_pretrained(base_dir, **trust).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(base_dir, **trust)
    _merge(model, tuning)
    has_tokenizer = (adapter_dir / "tokenizer_config.json").exists()
    with TemporaryDirectory(prefix=".merging-", dir=target.parent) as work:
        model.save_pretrained(merged := Path(work, "merged"))
        AutoTokenizer.from_pretrained(adapter_dir if has_tokenizer else base_dir, **trust).save_pretrained(merged)
        (merged / MERGED_FROM).write_text(adapter_digest(adapter_dir))
        shutil.rmtree(target, ignore_errors=True)
        weights = [*base_dir.glob("*.safetensors"), *base_dir.glob("*.bin"), *adapter_dir.glob("adapter_model.*")]
        if not all(file.stat().st_mode & 0o004 for file in weights):  # No more readable than its sources.
            merged.chmod(0o700)
        merged.rename(target)


def _merge(model: Any, tuning: Tuning) -> None:
    base = adapter_base(model)
    saved = (
        tuning.get(name or "", {}).get(role)
        for name in (base.embedding, base.head)
        for role in ("weight", "shared_weight")
    )
    if num_tokens := next((len(weight) for weight in saved if weight is not None), None):
        model.resize_token_embeddings(num_tokens, mean_resizing=False)  # The adapter may have added tokens.
        base = adapter_base(model)
    in_blocks, embedding, head = find_changes(tuning, base)
    for name, (a, b, scales, shift) in in_blocks.items():
        weight, bias = base.read(name)
        _assign(model, name, Dense((weight + b @ a) * scales[:, None], bias * scales + shift))
    for own, replacement in ((base.embedding, embedding), (base.head, head)):
        if own and replacement:
            _assign(model, own, replacement)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _assign(model: Any, name: str, dense: Dense) -> None:
    layer = model.get_submodule(name)
    weight, bias = (torch.from_numpy(array).to(layer.weight.dtype) for array in dense)
    layer.weight = torch.nn.Parameter(weight.T.contiguous() if hasattr(layer, "nf") else weight)
    if getattr(layer, "bias", None) is not None:
        layer.bias.data = bias
    elif bias.any():
        raise ConfigError(f"The adapter gives {name} a bias, and the model has no place for one")
