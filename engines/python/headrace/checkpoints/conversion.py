"""Rewrites PyTorch's pickles as safetensors."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from headrace.contracts.errors import ConfigError


def convert_pickles(files: Iterable[Path], target: Path) -> None:
    """Converts pytorch_model*.bin or adapter_model.bin files. The results appear only once all have converted."""
    with TemporaryDirectory(prefix=".converting-", dir=target) as work:
        places: dict[str, str] = {}
        mode = 0o644
        for file in files:
            mode &= file.stat().st_mode  # The results are no more readable than their sources.
            name = file.with_suffix(".safetensors").name.removeprefix("pytorch_")
            try:
                tensors = torch.load(file, map_location="cpu", weights_only=True)
                own = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
            except Exception as error:  # The unpickler raises many exception types.
                raise ConfigError(f"{file}: it is damaged, or holds more than tensors") from error
            save_file(own, Path(work, name), {"format": "pt"})
            places |= dict.fromkeys(own, name)
        if any("-of-" in name for name in places.values()):
            Path(work, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        for file in Path(work).iterdir():
            file.chmod(mode | 0o600)
            file.replace(target / file.name)


if __name__ == "__main__":
    try:
        convert_pickles([Path(sys.argv[1])], Path(sys.argv[2]))
    except ConfigError as error:
        sys.exit(str(error))
