"""Picks the backend for a model that embeds, reranks or classifies."""

from pathlib import Path

from headrace.backends.native.support import why_unsupported_encoder
from headrace.checkpoints.files import find_onnx, wants_onnx
from headrace.checkpoints.sentence_transformers import Recipe, read_classifier_recipe, read_recipe
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import EMBEDDING
from headrace.planning.backend import choose_quantization
from headrace.planning.notes import Notes

_ENGINE = "option.engine"


def recipe_for(task: str, weights: Path) -> Recipe:
    return read_recipe(weights) if task == EMBEDDING else read_classifier_recipe(weights)


def name_encoder_backend(task: str, weights: Path, settings: Settings, notes: Notes) -> str:
    folder, asked = recipe_for(task, weights).transformer_dir, settings[_ENGINE]
    if task == EMBEDDING and wants_onnx(folder, settings) and find_onnx(folder, settings):
        return "onnxruntime"
    if asked not in ("auto", "native"):
        return "transformers"
    if not (obstacle := why_unsupported_encoder(folder, classifies=task != EMBEDDING)):
        return "native"
    if asked == "native":
        raise settings.error(_ENGINE, f"{obstacle}; use transformers")
    notes.info(f"The transformers backend takes this model, since {obstacle}")
    return "transformers"


def fit_encoder(name: str, task: str, weights: Path, settings: Settings, share: Share, notes: Notes) -> LoadPlan:
    """On a GPU the native backend runs an encoder only if it is named, since that has not met a card."""
    if name == "native" and share.device != "cpu" and settings[_ENGINE] == "auto":
        name = "transformers"
    if name != "native" and settings["option.quantize"] != "none":
        notes.warn(str(settings.error("option.quantize", f"ignored; this model runs on {name}, as it is stored")))
    quantize = choose_quantization(name, weights, settings, notes) if name == "native" else None
    return LoadPlan(str(recipe_for(task, weights).transformer_dir), name, quantize, share)
