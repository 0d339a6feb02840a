"""Finds the class with which `transformers` generates from a model, or says in one line why there is none."""

from typing import Any

import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from headrace.contracts.errors import ConfigError

_DECODERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")
_SUFFIXES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "BloomModel", "MTModel", "EncoderDecoderModel")


def generating_class(config: Any) -> Any:
    """One of the Auto classes. A model that also takes images is loaded whole, though its own tower is not used."""
    # AutoModelForCausalLM would also load an encoder or a classifier, under a head of random weights.
    if config.architectures and not config.architectures[0].endswith(_SUFFIXES):
        raise ConfigError(f"config.json: {config.architectures[0]} does not generate text")
    for name in ["AutoModelForSeq2SeqLM"] if config.is_encoder_decoder else _DECODERS:
        kind = getattr(transformers, name)
        if name in getattr(config, "auto_map", {}) or type(config) in kind._model_mapping:
            return kind
    raise ConfigError(f"config.json: transformers has no class that generates text from text for {config.model_type}")


def check_quantization(config: Any, device: str) -> None:
    """Raises if a quantised checkpoint needs a library or a device that is not here."""
    if quantization := getattr(config, "quantization_config", None):
        try:
            AutoHfQuantizer.from_config(quantization, pre_quantized=True).validate_environment(device_map={"": device})
        except (ImportError, RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[0][:200]
            raise ConfigError(f"config.json: transformers cannot run this quantisation here: {cause}") from error
