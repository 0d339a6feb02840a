"""Runs a Dense module of sentence-transformers, whose files name an activation of PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file

from headrace.checkpoints.sentence_transformers import Module


def load_dense(module: Module) -> Callable[[Any], Any]:
    safe, pickled = module.folder / "model.safetensors", module.folder / "pytorch_model.bin"
    stored = load_file(safe) if safe.exists() else torch.load(pickled, "cpu", weights_only=True)
    weights = {name: tensor.float().clone() for name, tensor in stored.items()}
    activation = getattr(torch.nn, module.config["activation_function"].rpartition(".")[2])()
    activation.load_state_dict(
        {name.partition(".")[2]: tensor for name, tensor in weights.items() if name.startswith("activation_function.")}
    )

    @torch.inference_mode()
    def layer(array: Any) -> Any:
        inputs = torch.from_numpy(array)
        outputs = activation(inputs @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if module.config.get("use_residual"):
            outputs += inputs @ weights["residual.weight"].T if "residual.weight" in weights else inputs
        return outputs.numpy()

    return layer
