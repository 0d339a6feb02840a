"""What a model's configuration says about its layers."""

from typing import Any


def layer_types(model: Any) -> set[str]:
    """Empty if the configuration names none."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def has_plain_layers(model: Any) -> bool:
    """True unless it names a kind other than causal attention, such as a recurrent one."""
    return layer_types(model) <= {"full_attention", "sliding_attention"}
