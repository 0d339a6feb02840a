"""The backends that `option.engine` can name. `load_runner` imports their loaders."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec

from headrace.contracts.extras import install_command
from headrace.contracts.settings import Settings


@dataclass(frozen=True, slots=True)
class Backend:
    library: str | None = None
    install: str = ""
    quantizes: tuple[str, ...] = ()
    shards: bool = False  # Supports tensor parallelism through `transformers` or DeepSpeed.
    adapts: bool = False  # Takes LoRA adapters.
    needs_pytorch: bool = True
    scales_rope: bool = False  # Honours RoPE scaling from the settings.
    runs_encoders: bool = False  # As part of an encoder-decoder.
    takes_images: bool = False

    @property
    def is_installed(self) -> bool:
        return self.library is None or self.library in sys.modules or find_spec(self.library) is not None


def other_python(settings: Settings) -> str | None:
    """DJL's files often name a plain `python3`. That means the server's own Python, so the result is None."""
    named: str | None = settings["option.pythonExecutable"]
    return None if named in ("python", "python3") else named


_OWN_ENVIRONMENT = "in an environment of its own, and name that with option.pythonExecutable"

BACKENDS = {
    "native": Backend(
        quantizes=("int8", "int4"), adapts=True, needs_pytorch=False, scales_rope=True, takes_images=True
    ),
    "transformers": Backend(
        "torch",
        install_command("torch"),
        shards=True,
        adapts=True,
        runs_encoders=True,
        scales_rope=True,
        takes_images=True,
    ),
    "accelerate": Backend(
        "accelerate", install_command("torch"), adapts=True, runs_encoders=True, scales_rope=True, takes_images=True
    ),
    "deepspeed": Backend(
        "deepspeed",
        install_command("deepspeed"),
        shards=True,
        adapts=True,
        runs_encoders=True,
        scales_rope=True,
    ),
    "llama.cpp": Backend("llama_cpp", install_command("gguf"), needs_pytorch=False),
    "onnxruntime": Backend("onnxruntime", install_command("onnx"), quantizes=("int8",), needs_pytorch=False),
    "xla": Backend("torch_xla", f"pip install torch_xla with the torch of its version, {_OWN_ENVIRONMENT}"),
    "transformers-neuronx": Backend(
        "transformers_neuronx", f"install transformers-neuronx from AWS's Neuron index, {_OWN_ENVIRONMENT}"
    ),
}
