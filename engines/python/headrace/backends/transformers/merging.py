"""Saves a model with a LoRA adapter merged into its weights."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from headrace.backends.transformers.adapters import linear_shapes
from headrace.checkpoints.files import MERGED_FROM, adapter_digest
from headrace.checkpoints.lora import check_shapes, read_factors
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings


def merge_adapter(adapter_dir: Path, base_dir: Path, target: Path, settings: Settings) -> None:
    if target.exists() and not (target / MERGED_FROM).is_file():
        raise ConfigError(f"{target}: this folder is in the way, and Headrace did not make it")
    factors, trust = read_factors(adapter_dir), {"trust_remote_code": settings["option.trust_remote_code"]}
    has_encoder = AutoConfig.from_pretrained(base_dir, **trust).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(base_dir, **trust)
    check_shapes(factors, linear_shapes(model))
    for name, (a, b) in factors.items():
        layer, change = model.get_submodule(name), torch.from_numpy(b @ a)
        is_transposed = hasattr(layer, "nf")
        layer.weight.data = (layer.weight.float() + (change.T if is_transposed else change)).to(layer.weight.dtype)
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
