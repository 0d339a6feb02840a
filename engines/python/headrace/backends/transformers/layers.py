"""Tells from a `transformers` model's config whether its attention can be replaced."""

from typing import Any


def layer_types(model: Any) -> set[str]:
    """Empty if the config has no `layer_types`."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def has_plain_layers(model: Any) -> bool:
    """True unless the config names a layer type other than causal attention, such as a recurrent layer."""
    return layer_types(model) <= {"full_attention", "sliding_attention"}


def can_replace_attention(model: Any) -> bool:
    config = model.config.get_text_config()
    # These RoPE scalings depend on the longest position in the batch, which would let one request change another.
    rescales = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    return bool(model.is_backend_compatible() and has_plain_layers(model) and not rescales)


def has_window(model: Any) -> bool:
    """Whether the model has a sliding window. Some models put it only in a mask, which our attention never sees."""
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    return bool(window) and layer_types(model) != {"full_attention"}


def refuse_unusual_attention(mask: Any, options: dict[str, Any]) -> None:
    """Raises if the model passes its attention function an argument that ours cannot honour."""
    if mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention needs a mask, a softcap, sinks or a bias of its own")


def input_device(model: Any) -> Any:
    """A model whose first layer is on disk says "meta", and takes its input on the CPU."""
    return "cpu" if model.device.type == "meta" else model.device
