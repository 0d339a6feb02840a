"""Small random checkpoints in the layouts that their makers publish, which are not those that `transformers` saves."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tiny_models import ARCHITECTURES, LLAMA_SHAPE, SHAPE, byte_tokenizer, change_config, save_model, shaken

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN3_VL = {"head_dim": 16, "rope_parameters": _MROPE}
WRAPPED = {
    "gemma4": (ARCHITECTURES["gemma4_text"], _TOWER | {"num_key_value_heads": 1, "head_dim": 8}),
    "gemma4_unified": (ARCHITECTURES["gemma4_unified_text"], None),
    "mistral3": (ARCHITECTURES["ministral3"] | {"model_type": "ministral3"}, _TOWER | {"model_type": "pixtral"}),
    "qwen3_vl": (_QWEN3_VL, _QWEN_TOWER),
    "qwen3_vl_moe": (_QWEN3_VL | ARCHITECTURES["qwen3_moe"], _QWEN_TOWER),
    "qwen3_5": (ARCHITECTURES["qwen3_5_text"], _QWEN_TOWER),
    "qwen3_5_moe": (ARCHITECTURES["qwen3_5_moe_text"], _QWEN_TOWER),
}


def save_wrapped(directory, model_type):
    """With a vision tower, multi-token prediction's tensors, and Qwen3.5's odd names for shards. Returns the model."""
    text, vision = copy.deepcopy(WRAPPED.get(model_type, ({"model_type": "llama"}, _TOWER)))
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=SHAPE | LLAMA_SHAPE | text | {"pad_token_id": 260},
        vision_config=vision,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = shaken(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    save_file(tensors, directory / (shard := "model.safetensors-00001-of-00001.safetensors"))
    (directory / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    byte_tokenizer().save_pretrained(directory)
    return model


def save_mxfp4(directory):
    """gpt-oss with four-bit experts, and beside it the floats that `transformers` makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight}, weight
        num_experts, num_inputs, num_outputs = weight.shape
        blocks = torch.randint(256, (num_experts, num_outputs, num_inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, floats

    shape = ARCHITECTURES["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 160}
    return _save_both(directory, "gpt_oss", shape, pack, {"quant_method": "mxfp4"})


def save_fp8(directory, block_size, model_type="llama", ending="_scale_inv"):
    """One scale for each block, as Qwen has, or with None for each tensor, as Ministral has. And the same as floats."""

    def pack(name, weight):
        if not name.endswith(("_proj.weight", "_proj")):
            return {name: weight}, weight
        *stack, num_rows, num_columns = weight.shape
        height, width = block_size or (num_rows, num_columns)
        scales = (1 + torch.rand(*stack, -(-num_rows // height), -(-num_columns // width))) / 256
        spread = torch.kron(scales, torch.ones(height, width))[..., :num_rows, :num_columns]
        values = (weight / spread).to(torch.float8_e4m3fn)
        return {name: values, name + ending: scales if block_size else scales[..., 0, 0]}, values.float() * spread

    shape = ARCHITECTURES.get(model_type, {})
    return _save_both(directory, model_type, shape, pack, {"quant_method": "fp8", "weight_block_size": block_size})


def _save_both(directory, model_type, shape, pack, quantization):
    packed, floats = (save_model(directory / name, model_type, **shape) for name in ("packed", "floats"))
    results = {name: pack(name, weight.clone()) for name, weight in load_file(floats / "model.safetensors").items()}
    tensors = {name: tensor for stored, _ in results.values() for name, tensor in stored.items()}
    save_file(tensors, packed / "model.safetensors")
    save_file({name: weight.contiguous() for name, (_, weight) in results.items()}, floats / "model.safetensors")
    change_config(packed, quantization_config=quantization)
    return packed, floats


def save_compressed(directory, preset):
    """Written by the compressed-tensors package, in one of its preset schemes. And the same as floats."""
    import compressed_tensors.quantization as ct
    from compressed_tensors import ModelCompressor

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    packed, floats = (save_model(directory / name, dtype=torch.bfloat16, **shape) for name in ("packed", "floats"))
    model, weights = AutoModelForCausalLM.from_pretrained(packed), load_file(floats / "model.safetensors")
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weights[f"{name}.weight"] = _calibrated(layer.requires_grad_(False), scheme.weights, ct)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(packed)
    compressor.update_config(packed)
    save_file({name: weight.float() for name, weight in weights.items()}, floats / "model.safetensors")
    return packed, floats


def _calibrated(layer, arguments, ct):
    """Sets the scales from each group's range, as llm-compressor does. Returns the floats that then result."""
    weight, (*_, num_rows, num_columns) = layer.weight, (1, 1, *layer.weight_scale.shape)
    groups = weight.view(num_rows, len(weight) // num_rows, num_columns, -1)
    overall = getattr(layer, "weight_global_scale", None)
    if overall is not None:
        overall.copy_(ct.utils.generate_gparam(weight.min(), weight.max()))
    scale, zero = ct.utils.calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, overall)
    layer.weight_scale.copy_(scale.view(layer.weight_scale.shape))
    layer.weight_zero_point.copy_(zero.view(layer.weight_scale.shape))
    levels = ct.quantize(weight, layer.weight_scale, layer.weight_zero_point, arguments, global_scale=overall)
    return ct.dequantize(
        levels.float(), layer.weight_scale.float(), layer.weight_zero_point, arguments, global_scale=overall
    )
