"""Runs a `transformers` vision-language model up to its language model, and takes what that would be given.

So each family's own code arranges the features, positions and masks. If it gives its language model anything that a
PromptImage cannot hold, its images are refused.
"""

import inspect
import logging
from typing import Any

import torch
from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor

from headrace.backends.transformers.pretrained import detach_from_files, loading_options
from headrace.checkpoints.config import load_config
from headrace.checkpoints.vision import processor_options
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.vision.messages import Described, Encoded, Started

log = logging.getLogger(__name__)

_UNDERSTOOD = ("inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs", "cache_position")
_OF_DEEPSTACK = ("deepstack_visual_embeds", "visual_pos_masks")


class _Reached(Exception):
    """Ends the forward pass, with the language model's keyword arguments."""


class _BlankEmbedding(torch.nn.Module):
    """Gives NaN, so the rows that are numbers afterwards are the image's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.token_ids = size, torch.zeros(0)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        self.token_ids = token_ids
        return torch.full((*token_ids.shape, self.size), torch.nan, device=token_ids.device)


class Tower:
    def __init__(self, weights_dir: str, settings: Settings, share: Share) -> None:
        trusted = settings["option.trust_remote_code"]
        self._processor = AutoProcessor.from_pretrained(weights_dir, trust_remote_code=trusted)
        self._options = processor_options(settings)
        known = {*self._processor.image_processor.valid_kwargs.__annotations__}
        if unknown := ", ".join(sorted(self._options.keys() - known)):
            takes = ", ".join(sorted(known))
            log.warning("option.mm_processor_kwargs has %s, but the image processor takes only %s", unknown, takes)
        self._model = _load_without_language_model(weights_dir, settings, share)
        self._decoder = self._model.get_decoder()
        self._decoder.register_forward_pre_hook(_stop, with_kwargs=True)
        placeholder, token_id = (getattr(self._processor, "image_token", None), self._model.config.image_token_id)
        if not placeholder:
            raise ConfigError("its processor has no placeholder for an image")
        self.started = Started(str(placeholder), token_id)

    def process(self, image: Image.Image) -> Any:
        """The model's inputs, for the image between two words."""
        text, options = f"a{self.started.placeholder}a a", {"return_text_replacement_offsets": True, **self._options}
        return self._processor(images=[[image]], text=[text], return_tensors="pt", **options)

    def describe(self, inputs: Any) -> Described:
        ((replacement,),) = inputs["text_replacement_offsets"]
        return Described(replacement["replacement"], int((inputs["input_ids"] == self.started.token_id).sum()))

    @torch.inference_mode()
    def encode(self, inputs: Any) -> Encoded:
        given, is_image = self._language_inputs(inputs), inputs["input_ids"][0] == self.started.token_id
        embeddings = given["inputs_embeds"][0].float().cpu()
        if not torch.equal(embeddings.isfinite().all(1), is_image):
            raise ConfigError("its vision tower gives no finite embedding for each of an image's tokens")
        layers = [
            torch.cat([*own]) if isinstance(own, list | tuple) else own for own in given.get(_OF_DEEPSTACK[0]) or ()
        ]
        features = torch.stack([embeddings[is_image], *(layer.float().cpu() for layer in layers)], 1)
        first, last = is_image.nonzero()[[0, -1], 0].tolist()
        positions, masks = given.get("position_ids"), given.get("attention_mask")
        axes = positions[-3:, 0].T if positions is not None and positions.dim() == 3 else None
        masks = (
            [masks.get(f"{kind}_attention") for kind in ("full", "sliding")] if isinstance(masks, dict) else [masks] * 2
        )
        window = getattr(self._decoder.config, "sliding_window", None)
        return Encoded(
            features.numpy().tobytes(),
            features.shape[2],
            None if axes is None else (axes[first : last + 2] - axes[first]).tolist(),
            (_is_bidirectional(masks[0], is_image, None), _is_bidirectional(masks[1], is_image, window)),
            int(self._decoder.get_input_embeddings().token_ids[0, first]),
        )

    def _language_inputs(self, inputs: Any) -> dict[str, Any]:
        weight = next(self._model.parameters())
        tensors = {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor)
        }
        try:
            self._model(**tensors, use_cache=False)
        except _Reached as reached:
            given: dict[str, Any] = reached.args[0]
        taken = inspect.signature(self._decoder.forward).parameters.keys() - {*_UNDERSTOOD, *_OF_DEEPSTACK}
        if unknown := [name for name in taken if isinstance(given.get(name), torch.Tensor | list | tuple)]:
            raise ConfigError(f"its language model takes images through {min(unknown)}, which is not supported")
        return given


def _load_without_language_model(weights_dir: str, settings: Settings, share: Share) -> Any:
    config = load_config(weights_dir, settings.with_value("option.trust_remote_code", "false"))
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or not hasattr(config, "image_token_id"):
        raise ConfigError(f"transformers has no class that places images among the tokens of {config.model_type}")
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

    def build(model: Any, config: Any) -> None:
        whole.__init__(model, config)
        decoder, model.lm_head = model.get_decoder(), torch.nn.Identity()
        for name, child in decoder.named_children():
            is_table = isinstance(child, torch.nn.Embedding)
            setattr(decoder, name, _BlankEmbedding(child.embedding_dim) if is_table else torch.nn.Identity())
        model.base_model.audio_tower = None

    for own in (config, config.get_text_config()):
        own.tie_word_embeddings = False
        vars(own).pop("quantization_config", None)  # It is the language model's.
    hollow: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    options = loading_options(weights_dir, settings, share) | {"trust_remote_code": False}
    model, report = hollow.from_pretrained(weights_dir, config=config, output_loading_info=True, **options)
    modules = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    scales = [key for key in report["unexpected_keys"] if key.rpartition(".")[0] in modules]
    if unread := [*report["missing_keys"], *scales]:
        raise ConfigError(f"its vision tower is incomplete, or quantised: see {min(unread)}")
    return detach_from_files(model).eval()


def _stop(decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
    raise _Reached(kwargs)


def _is_bidirectional(mask: Any, is_image: torch.Tensor, window: int | None) -> bool:
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
        return False
    sees = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu()
    if not sees.triu(1).any():
        return False
    run, positions = (~is_image).cumsum(0), torch.arange(len(is_image))
    distance, is_same_image = positions[:, None] - positions, (run[:, None] == run) & is_image & is_image[:, None]
    if not torch.equal(sees, ((distance >= 0) | is_same_image) & (distance < (window or len(positions)))):
        raise ConfigError("its text attends in both directions, or an image sees past its sliding window")
    return True
