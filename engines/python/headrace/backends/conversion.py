"""Rewrites weights: PyTorch's pickles as safetensors, and a model with an adapter as one model."""

import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from headrace.backends.lora import check_shapes, read_factors
from headrace.backends.weights import MERGED_FROM, adapter_digest
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings


def convert_pickles(files: Iterable[Path], target: Path) -> None:
    """Each pytorch_model*.bin or adapter_model.bin. They appear together, so that a failure leaves no part."""
    with TemporaryDirectory(prefix=".converting-", dir=target) as work:
        places: dict[str, str] = {}
        mode = 0o644
        for file in files:
            mode &= file.stat().st_mode  # No more readable than what they are made from.
            name = file.with_suffix(".safetensors").name.removeprefix("pytorch_")
            try:
                tensors = torch.load(file, map_location="cpu", weights_only=True)
                own = {key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()}
            except Exception as error:  # The unpickler raises all kinds.
                raise ConfigError(f"{file}: it is damaged, or holds more than tensors") from error
            save_file(own, Path(work, name), {"format": "pt"})
            places |= dict.fromkeys(own, name)
        if any("-of-" in name for name in places.values()):
            Path(work, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        for file in Path(work).iterdir():
            file.chmod(mode | 0o600)
            file.replace(target / file.name)


def merge_adapter(adapter_dir: Path, base_dir: Path, target: Path, settings: Settings) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    from headrace.backends.transformers.adapters import linear_shapes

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
        if not all(file.stat().st_mode & 0o004 for file in weights):  # No more readable than what it is made from.
            merged.chmod(0o700)
        merged.rename(target)


if __name__ == "__main__":
    try:
        convert_pickles([Path(sys.argv[1])], Path(sys.argv[2]))
    except ConfigError as error:
        sys.exit(str(error))
