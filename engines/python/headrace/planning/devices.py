"""Decides which devices a model's workers run on."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.contracts.extras import has_pytorch, needs
from headrace.contracts.plan import Device
from headrace.contracts.settings import Settings
from headrace.planning.notes import Notes

_DEVICES = "load_on_devices"
_DEGREE = "option.tensor_parallel_degree"


def count_gpus(settings: Settings) -> int:
    """Raises ConfigError if the machine has a GPU that cannot be used, unless the settings ask for the CPU."""
    if not _named_gpus(settings, 1) or not _has_gpu():  # Then PyTorch need not be imported.
        return 0
    otherwise = f"To run on the CPU, set {_DEVICES}=cpu."
    if not has_pytorch():
        raise ConfigError(f"This machine has a GPU. {otherwise} The GPU {needs('torch')}")
    import torch

    with warnings.catch_warnings(record=True) as caught:  # PyTorch gives the cause only as a warning.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if not torch.version.cuda:
        raise ConfigError(f"This machine has a GPU, but PyTorch is a build without CUDA. Install another. {otherwise}")
    cause = " ".join(str(warning.message) for warning in caught) or "The driver may be too old for it."
    raise ConfigError(
        f"This machine has a GPU that PyTorch for CUDA {torch.version.cuda} cannot use. {cause} {otherwise}"
    )


def _has_gpu() -> bool:
    """The device files are there even if the driver is broken. Under WSL only nvidia-smi tells."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    program = shutil.which("nvidia-smi")
    return bool(program) and subprocess.run([str(program), "-L"], capture_output=True).stdout.startswith(b"GPU ")


def choose_devices(settings: Settings, num_gpus: int, prefers_all: bool, notes: Notes | None = None) -> list[Device]:
    """With `prefers_all` and no tensor parallel degree, one copy of the model is sharded over all chosen GPUs."""
    degree = settings[_DEGREE]
    if not re.fullmatch(r"max|0*[1-9]\d{0,3}", degree or "max"):
        raise settings.error(_DEGREE, "expected a whole number from 1, or max")
    gpus = _named_gpus(settings, num_gpus)
    if not gpus or not num_gpus:
        if gpus:
            (notes or Notes()).info("The settings ask for GPUs, and there are none. This model runs on the CPU")
        return [Device()]
    if max(gpus) >= num_gpus:
        raise settings.error(_DEVICES, f"there are only {num_gpus} GPUs, numbered from 0")
    takes_all = degree == "max" or (degree is None and prefers_all)
    size = len(gpus) if takes_all else int(degree or 1) * settings["option.pipeline_parallel_degree"]
    if size > len(gpus):
        raise settings.error(_DEGREE, f"each copy needs {size} GPUs, and there are {len(gpus)}")
    return [Device("gpu", tuple(gpus[first : first + size])) for first in range(0, len(gpus) - size + 1, size)]


def show_only(device: Device) -> None:
    """Hides the other GPUs from this process. Call this before CUDA starts."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[gpu] if visible else str(gpu) for gpu in device.ids)


def _named_gpus(settings: Settings, num_gpus: int) -> list[int]:
    names = re.split(r"\s*[;,]\s*", settings[_DEVICES].strip(";, "))
    if names == ["*"]:
        return list(range(num_gpus))
    if set(names) <= {"cpu", "-1"}:
        return []
    if not all(re.fullmatch(r"(gpu)?\d{1,4}|gpu", name) for name in names):
        raise settings.error(_DEVICES, "expected *, cpu, or GPUs such as 0;1")
    return list(dict.fromkeys(int(name.removeprefix("gpu") or 0) for name in names))
