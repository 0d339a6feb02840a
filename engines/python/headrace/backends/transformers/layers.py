"""What a model says about its layers."""

from typing import Any


def layer_types(model: Any) -> set[str]:
    """Empty if the configuration names none."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def has_plain_layers(model: Any) -> bool:
    """True unless it names a kind other than causal attention, such as a recurrent one."""
    return layer_types(model) <= {"full_attention", "sliding_attention"}


def input_device(model: Any) -> Any:
    """A model whose first layer is on disk says "meta", and takes its input on the CPU."""
    return "cpu" if model.device.type == "meta" else model.device
