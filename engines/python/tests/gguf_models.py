"""Small models as GGUF files, written by llama.cpp's own converter, which `make test` unpacks."""

import subprocess
import sys
from pathlib import Path

from tiny_models import ARCHITECTURES, change_config, save_model

LLAMA_CPP = Path(__file__).parents[3] / ".tools/llama.cpp"

_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}
_LONG = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 2 / 3, "short_factor": [1.0] * 4}
_CHANGES = {  # The converter or the format lacks some of what the test models have, and no published model does.
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0},
    "ministral3": {
        "rope_parameters": {**ARCHITECTURES["ministral3"]["rope_parameters"], "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "lfm2": {"conv_bias": False},
    "granitemoehybrid, dense, with RoPE": {
        "layer_types": ["attention"] * 3,
        "num_experts_per_tok": 0,
        "intermediate_size": 40,
    },
    "nemotron_h": {"mamba_head_dim": 64, "time_step_limit": [0.0, float("inf")]},
}
FAMILIES = {
    **{name: own | _CHANGES.get(name, {}) for name, own in ARCHITECTURES.items()},
    "llama": {"rope_parameters": {**_LLAMA_3, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": {"tie_word_embeddings": True},
    "phi3, with long RoPE": {
        "original_max_position_embeddings": 64,
        "rope_parameters": {**_LONG, "long_factor": [1.0, 2.0, 3.0, 4.0], "original_max_position_embeddings": 64},
    },
}
del FAMILIES["ministral"], FAMILIES["gemma4_unified_text"]  # The converter does not know these classes.


def save_for_gguf(folder, name, **overrides):
    options = FAMILIES[name] | overrides
    save_model(folder, name, **options)
    if name.startswith("granitemoehybrid"):  # The converter knows the layers' kinds by their published names.
        change_config(folder, layer_types=options["layer_types"])
    return folder


def convert(precision, *folders):
    script = Path(__file__).with_name("convert_to_gguf.py")
    done = subprocess.run([sys.executable, script, LLAMA_CPP, precision, *folders], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    return [folder.with_name(f"{folder.name}.gguf") for folder in folders]
