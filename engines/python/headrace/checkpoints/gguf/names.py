"""GGUF's name for each weight of a `transformers` model. Layers' prefixes and `.weight` or `.bias` are left out."""

import re

_GLOBAL = {
    "model.embed_tokens": "token_embd",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.embedding_norm": "token_embd_norm",
    **dict.fromkeys(("model.norm", "model.norm_f"), "output_norm"),
    "lm_head": "output",
}
_ATTENTION = {
    **{f"{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{f"{part}_{norm}": f"attn_{part}_norm" for part in ("q", "k", "q_a", "kv_a") for norm in ("norm", "layernorm")},
    **dict.fromkeys(("o_proj", "out_proj"), "attn_output"),
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "sinks": "attn_sinks.weight",
}
_RECURRENT = {
    **{"in_proj": "ssm_in", "out_proj": "ssm_out", "conv1d": "ssm_conv1d", "norm": "ssm_norm"},
    **{"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias"},
    **{"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
}
_PROJECTIONS = {
    **dict.fromkeys(("gate_proj", "w1"), "ffn_gate"),
    **dict.fromkeys(("up_proj", "w3"), "ffn_up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "ffn_down"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), "ffn_gate_up"),
}
_FEED_FORWARD = {
    **_PROJECTIONS,
    **{f"{stack}{{}}.{own}": f"{name}_exps" for own, name in _PROJECTIONS.items() for stack in ("experts.", "")},
    **{f"shared_expert{s}.{own}": f"{name}_shexp" for own, name in _PROJECTIONS.items() for s in ("", "s")},
    **dict.fromkeys(("gate", "router", "router.layer"), "ffn_gate_inp"),
    **dict.fromkeys(("gate.e_score_correction_bias", "expert_bias"), "exp_probs_b.bias"),
    "shared_expert_gate": "ffn_gate_inp_shexp",
    **{"fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up"},
}
_BY_MODULE = {
    **dict.fromkeys(("self_attn",), _ATTENTION),
    **dict.fromkeys(("linear_attn", "mamba"), _RECURRENT),
    **dict.fromkeys(("mlp", "feed_forward"), _FEED_FORWARD),
    "mixer": _FEED_FORWARD | _ATTENTION | _RECURRENT,
    "shared_mlp": {own: f"{name}_shexp" for own, name in _PROJECTIONS.items()},
    "experts": {f"{{}}.{own}": f"{name}_exps" for own, name in _PROJECTIONS.items()},
    "conv": {own: f"shortconv.{own}" for own in ("conv", "in_proj", "out_proj")},
    "router": {"proj": "ffn_gate_inp", "scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"},
}
_IN_A_LAYER = {
    **{f"{module}.{own}": name for module, names in _BY_MODULE.items() for own, name in names.items()},
    **dict.fromkeys(("input_layernorm", "operator_norm", "norm"), "attn_norm"),
    **dict.fromkeys(("pre_feedforward_layernorm", "ffn_norm"), "ffn_norm"),
    "post_attention_layernorm": "post_attention_norm",
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm"},
    "layer_scalar": "layer_output_scale.weight",
}
_REARRANGED = ("attn_qkv_gate", "ssm_beta_alpha", "ssm_ba", "attn_k_b", "attn_v_b")
_IN_THE_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_STEMS = {*_GLOBAL.values(), *_IN_A_LAYER.values(), *_REARRANGED, *_IN_THE_CONFIG}
_KNOWN = {*_STEMS, *(f"{stem}.{ending}" for stem in _STEMS for ending in ("weight", "bias"))}
_KNOWN -= {f"{stem}.bias" for stem in _STEMS if "norm" in stem}


def stored_name(name: str) -> str:
    """An expert's number is "{}" in `name`. A name that GGUF does not have comes back unchanged, but for its prefix."""
    match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)", name)
    assert match
    layer, stem, ending = match.groups()
    return _GLOBAL.get(stem, stem) + ending if layer is None else f"blk.{layer}.{_IN_A_LAYER.get(stem, stem)}{ending}"


def is_read(stored: str, num_layers: int) -> bool:
    """Whether the tensor's meaning is known, or it is in a layer for multi-token prediction, which is not needed."""
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*)", stored, re.DOTALL)
    return bool(match and (match[2] in _KNOWN or int(match[1] or -1) >= num_layers))
