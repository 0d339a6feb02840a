"""Tiny vision-language models with their processors, saved by `transformers`, and pictures to show them."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tiny_models import ARCHITECTURES, LLAMA_SHAPE, SHAPE, byte_tokenizer, shaken

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_MROPE = {"rope_type": "default", "rope_theta": 100.0}


def _template(markup):
    """Like many published ones, it takes only parts."""
    parts = "{% for p in m.content %}{{ '" + markup + "' if p.type == 'image' else p.text }}{% endfor %}"
    return "<s>{% for m in messages %}{{ m.role }}:" + parts + "</s>{% endfor %}{{ 'AI:' if add_generation_prompt }}"


def _tokenizer(**named):
    tokenizer = byte_tokenizer()
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "extra_special_tokens": named},
    )


def _qwen(kind, text, vision):
    tokenizer, is_older = _tokenizer(**_QWEN_TOKENS), kind == "qwen2_5_vl"
    processor = (transformers.Qwen2_5_VLProcessor if is_older else transformers.Qwen3VLProcessor)(
        transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096}),
        tokenizer,
        (transformers.Qwen2VLVideoProcessor if is_older else transformers.Qwen3VLVideoProcessor)(),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    return processor, {"text_config": text, "vision_config": _QWEN_TOWER | {"out_hidden_size": 72} | vision, **ids}


def _gemma3(kind, text, vision):
    tokenizer = _tokenizer(**_GEMMA_TOKENS)
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<|image>"), image_seq_length=36)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()}
    tower = _TOWER | {"image_size": 48, "patch_size": 4}
    return processor, {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 36, **ids}


def _gemma4(kind, text, vision):
    tokenizer = _tokenizer(**_GEMMA_TOKENS, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    name = "Gemma4" if kind == "gemma4" else "Gemma4Unified"
    sound, images, videos, whole = (
        getattr(transformers, name + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    processor = whole(sound(), images(patch_size=4, max_soft_tokens=70), tokenizer, videos(), _template("<|image|>"))
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()}
    return processor, {"text_config": text | {"pad_token_id": 1}, "vision_config": vision, "audio_config": None, **ids}


def _mistral3(kind, text, vision):
    tokenizer = _tokenizer(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
    processor = transformers.PixtralProcessor(images, tokenizer, 4, 2, _template("[IMG]"))
    tower = _TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 8}
    return processor, {"text_config": text, "vision_config": tower, "image_token_index": tokenizer.image_token_id}


def _llava(kind, text, vision):
    tokenizer, size = _tokenizer(image_token="<image>"), {"height": 24, "width": 24}
    images = transformers.CLIPImageProcessor(size=size, crop_size=size)
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", _template("<image>"), "<image>", 1)
    tower = _TOWER | {"image_size": 24, "patch_size": 4}
    return processor, {"text_config": text, "vision_config": tower, "image_token_index": tokenizer.image_token_id}


_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}
_SEES_AHEAD = {"use_bidirectional_attention": "vision"}
FAMILIES = {  # How to make each, and what sets its text model and its tower apart.
    "qwen3_vl": (
        _qwen,
        {"head_dim": 12, "num_hidden_layers": 3, "rope_parameters": _MROPE | {"mrope_section": [2, 2, 2]}},
        {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    ),
    "qwen3_5": (
        _qwen,
        ARCHITECTURES["qwen3_5_text"] | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}},
        {"num_position_embeddings": 16},
    ),
    "gemma3": (_gemma3, ARCHITECTURES["gemma3_text"] | {"final_logit_softcapping": None}, {}),
    "gemma4": (_gemma4, ARCHITECTURES["gemma4_text"], _GEMMA4_TOWER),
    "gemma4, seeing ahead": (_gemma4, ARCHITECTURES["gemma4_text, with experts"] | _SEES_AHEAD, _GEMMA4_TOWER),
    "gemma4_unified": (
        _gemma4,
        ARCHITECTURES["gemma4_unified_text"] | _SEES_AHEAD | {"sliding_window": 80},
        {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16},
    ),
    "mistral3": (_mistral3, {"model_type": "mistral", "head_dim": 12}, {}),
    "llava": (_llava, {}, {}),
    "qwen2_5_vl": (
        _qwen,
        {"rope_parameters": _MROPE | {"mrope_section": [2, 2, 2]}},
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
}


def save_vision_model(folder, family):
    (make, text, vision), kind = copy.deepcopy(FAMILIES[family]), family.split(",")[0]
    text = {**SHAPE, **LLAMA_SHAPE, **text, "vocab_size": 270, "max_position_embeddings": 4096}
    text |= {"vocab_size_per_layer_input": 270} if text.get("hidden_size_per_layer_input") else {}
    processor, config = make(kind, text, vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(kind, **config))
    shaken(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def greedy_reference(folder, content, num_tokens):
    """The ids and the logprobs. The content is texts and Pillow images."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    parts = [{"type": "text", "text": own} if isinstance(own, str) else {"type": "image"} for own in content]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = [[own for own in content if not isinstance(own, str)]]
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=num_tokens, **options)
    logprobs = [float(logits[0].log_softmax(0).max()) for logits in output.logits]
    return output.sequences[0, -num_tokens:].tolist(), logprobs


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data if isinstance(data, bytes) else file_of(data)).decode()


def parts_of(*content):
    """For OpenAI's chats. A string that starts like a URL or a path is an image's."""
    urls = [own if isinstance(own, str) else data_url(own) for own in content]
    return [
        {"type": "image_url", "image_url": {"url": own}}
        if own.startswith(("data:", "http:", "file:", "/"))
        else {"type": "text", "text": own}
        for own in urls
    ]


def towers_in_this_process(monkeypatch):
    """Each vision process would spend seconds on its imports."""
    from headrace.vision.__main__ import Answers
    from headrace.vision.process import VisionProcess

    def launch(process):
        process._connection = process._exchange = Answers().answer
        process._started = process._exchange(process._start)

    monkeypatch.setattr(VisionProcess, "_launch", launch)
