"""Picks the backend for a model that generates text."""

from pathlib import Path

from headrace.backends.catalog import BACKENDS, other_python
from headrace.backends.native.support import why_unlike, why_unsupported
from headrace.checkpoints.config import scales_rope
from headrace.checkpoints.files import is_onnx_only, read_config
from headrace.checkpoints.vision import has_vision_tower, max_images
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings
from headrace.planning.notes import Notes

_ENGINE = "option.engine"
_ONLY_NATIVE = (
    "option.speculate",
    "option.speculative_draft_model",
    "option.kv_cache_dtype",
    "option.prefix_cache_dir",
)
_BY_DJL_NAME = {
    **dict.fromkeys(("deepspeed", "djl_python.deepspeed"), "deepspeed"),
    **dict.fromkeys(("djl_python.transformers-neuronx", "djl_python.transformers_neuronx"), "transformers-neuronx"),
    "onnxruntime": "onnxruntime",
}


def fit_backend(name: str, weights: Path, settings: Settings, share: Share, notes: Notes) -> LoadPlan:
    """Checks the named backend against the device and the settings, and picks the quantisation."""
    if name == "native" and share.device == "auto" and settings[_ENGINE] == "auto":
        name = _fallback(weights)  # The native backend cannot spread one process over several GPUs.
    if scales_rope(settings) and not BACKENDS[name].scales_rope:
        raise settings.error("option.rope_factor", f"the {name} backend does not support RoPE scaling")
    for key in (
        key for key in _ONLY_NATIVE if name != "native" and key in settings.entries and settings[key] != "auto"
    ):
        notes.warn(str(settings.error(key, f"ignored; only the native backend has that, and this is {name}")))
    return LoadPlan(str(weights), name, choose_quantization(name, weights, settings, notes), share)


def name_backend(weights: Path, settings: Settings, notes: Notes | None = None) -> str:
    name: str = settings[_ENGINE]
    if name == "auto":
        return _infer(weights, settings, notes or Notes())
    if obstacle := _obstacle(name, weights):
        raise settings.error(
            _ENGINE, f"{obstacle}; use {_fallback(weights) if _obstacle('native', weights) else 'native'}"
        )
    return name


def takes_images(name: str, weights: Path, settings: Settings) -> bool:
    return BACKENDS[name].takes_images and has_vision_tower(weights) and max_images(settings) > 0


def _infer(weights: Path, settings: Settings, notes: Notes) -> str:
    """The file format decides first. Next comes an engine that is named in DJL's way, if it can run here."""
    if is_onnx_only(weights):
        return "onnxruntime"
    name = _BY_DJL_NAME.get(settings["engine"]) or _BY_DJL_NAME.get(settings["option.entryPoint"])
    if name and not _obstacle(name, weights):
        if BACKENDS[name].is_installed or other_python(settings):
            return name
        notes.warn(f"The settings suggest {name}, but another backend will do. For {name}, {BACKENDS[name].install}")
    if obstacle := _obstacle("native", weights):
        notes.info(f"The {_fallback(weights)} backend takes this model, since {obstacle}")
    elif not weights.is_file() and (obstacle := why_unlike(read_config(weights), settings)):
        notes.info(f"option.engine=native would be faster, but {obstacle}")
    return _fallback(weights) if obstacle else "native"


def _fallback(weights: Path) -> str:
    return "llama.cpp" if weights.is_file() else "onnxruntime" if is_onnx_only(weights) else "transformers"


def _obstacle(name: str, weights: Path) -> str | None:
    if name != "native" and weights.is_file() != (name == "llama.cpp"):
        return "only native and llama.cpp read GGUF files" if weights.is_file() else "llama.cpp reads only GGUF files"
    if name != "onnxruntime" and is_onnx_only(weights):
        return "the weights are an ONNX file"
    if name == "native":
        return why_unsupported(weights)
    if read_config(weights).get("is_encoder_decoder") and not BACKENDS[name].runs_encoders:
        return f"the {name} backend does not run encoder-decoders"
    return None


def choose_quantization(name: str, weights: Path, settings: Settings, notes: Notes) -> str | None:
    supported, asked = BACKENDS[name].quantizes, settings["option.quantize"]
    if asked in ("int8", "int4"):
        if asked not in supported:
            able = " and ".join(other for other, backend in BACKENDS.items() if asked in backend.quantizes)
            raise settings.error("option.quantize", f"only {able} can do that, and this model runs on {name}")
        if weights.is_file():
            notes.info("option.quantize changes only the matrices that the GGUF file has as floats")
        return str(asked)
    if asked == "other" or settings["option.load_in_8bit"] or settings["option.dtype"] == "int8":
        nearest = "are quantised to int8; see option.quantize for the others" if supported else "stay as stored"
        notes.info(f"The settings ask for another server's quantisation. Here the weights {nearest}")
        return "int8" if supported else None
    return None
