"""Turns a GGUF file's metadata into the config.json of the `transformers` model that computes the same."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.checkpoints.gguf.header import Header

Config = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIGMOID = 2  # As `expert_gating_func`.


class UnsupportedError(Exception):
    """The message names what the native backend does not run."""


class Stored:
    """The metadata of the file's architecture, by key without its prefix."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, str(header.metadata.get("general.architecture"))

    def __getitem__(self, key: str) -> Any:
        return self.header.metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def num_layers(self) -> int:
        """Without the layers for multi-token prediction."""
        count = int(self["block_count"] - self.get("nextn_predict_layers", 0))
        if not 0 < count <= len(self.header.tensors):
            raise ValueError(f"it claims {count} layers")
        return count

    def by_layer(self, key: str) -> list[Any]:
        return self[key][: self.num_layers] if isinstance(self[key], list) else [self[key]] * self.num_layers

    def has(self, part: str) -> list[bool]:
        """Whether each layer has that weight."""
        return [f"blk.{number}.{part}.weight" in self.header.tensors for number in range(self.num_layers)]

    def vector(self, name: str) -> list[float]:
        return list(map(float, self.header.tensors[f"{name}.weight"].map().view(np.float32)))


def config_of(header: Header) -> Config:
    stored = Stored(header)
    if stored.architecture not in _FAMILIES:
        raise UnsupportedError(f"the GGUF architecture {stored.architecture[:40]}")
    if stored.get("pooling_type") or not stored.get("attention.causal", True):
        raise UnsupportedError("GGUF files of embedding models")
    if stored.architecture != "phi3" and any(map(min, stored.has("attn_qkv"), stored.has("attn_output"))):
        raise UnsupportedError("a GGUF file that was converted with --fuse-qkv")
    num_heads, hidden_size = max(stored.by_layer("attention.head_count")), stored["embedding_length"]
    common = {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": stored.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(stored.by_layer("attention.head_count_kv"))
        if stored.get("attention.head_count_kv")
        else num_heads,
        "head_dim": stored.get("attention.key_length") or _head_size(stored, num_heads) or hidden_size // num_heads,
        "intermediate_size": stored.by_layer("feed_forward_length")[0] if stored.get("feed_forward_length") else 1,
        "max_position_embeddings": stored["context_length"],
        "rms_norm_eps": stored.get("attention.layer_norm_rms_epsilon") or stored["attention.layer_norm_epsilon"],
        "rope_parameters": _rope(stored),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return common | _FAMILIES[stored.architecture](stored, common)


def _head_size(stored: Stored, num_heads: int) -> int | None:
    queries = stored.header.tensors.get("blk.0.attn_q.weight")
    return queries.shape[0] // num_heads if queries else None


def _rope(stored: Stored) -> Config:
    rope, tensors = {"rope_type": "default", "rope_theta": stored.get("rope.freq_base", 1e4)}, stored.header.tensors
    trained = {"original_max_position_embeddings": stored.get("rope.scaling.original_context_length")}
    kind, factor = stored.get("rope.scaling.type", "linear"), stored.get("rope.scaling.factor")
    factor = factor or stored.get("rope.scale_linear")  # The key of 2023.
    if "rope_factors_long.weight" in tensors:
        factors = {f"{length}_factor": stored.vector(f"rope_factors_{length}") for length in ("short", "long")}
        return (
            _by_factors(stored, rope)
            | trained
            | factors
            | {"attention_factor": stored.get("rope.scaling.attn_factor", 1.0)}
        )
    if stored.get("rope.scaling.attn_factor", 1) != 1:
        raise UnsupportedError("a GGUF file that scales attention by rope.scaling.attn_factor")
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, which the converter has worked out.
        return _by_factors(stored, rope) | dict.fromkeys(("short_factor", "long_factor"), stored.vector("rope_freqs"))
    if kind == "yarn" and factor:  # As llama.cpp does, this ignores `yarn_attn_factor`, which has two meanings.
        keys = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
        given = {name: value for name, key in keys.items() if (value := stored.get(f"rope.scaling.{key}")) is not None}
        return rope | trained | given | {"rope_type": "yarn", "factor": factor}
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor else rope


def _by_factors(stored: Stored, rope: Config) -> Config:
    trained = stored["context_length"]
    return rope | {
        "rope_type": "longrope",
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": trained,
    }


def _experts(stored: Stored, count_key: str = "num_experts") -> Config:
    if any(isinstance(stored.get(key), list) for key in ("expert_feed_forward_length", "expert_used_count")):
        raise UnsupportedError("experts whose size or number differs by layer")
    sizes = {"moe_intermediate_size": size} if (size := stored.get("expert_feed_forward_length")) else {}
    return {count_key: stored["expert_count"], "num_experts_per_tok": stored["expert_used_count"], **sizes}


def _sigmoid_experts(stored: Stored) -> Config:
    return _experts(stored, "n_routed_experts") | {
        "n_group": stored.get("expert_group_count") or 1,
        "topk_group": stored.get("expert_group_used_count") or 1,
        "n_shared_experts": stored.get("expert_shared_count", 0),
        "norm_topk_prob": stored.get("expert_weights_norm", False),
        "routed_scaling_factor": stored.get("expert_weights_scale", 1.0),
    }


def _windows(stored: Stored, period: int) -> Config:
    """Unless the file lists them, all layers have the window but the last of each period."""
    pattern = stored.get("attention.sliding_window_pattern", period)
    slides = pattern if isinstance(pattern, list) else [(number + 1) % pattern for number in range(stored.num_layers)]
    window = stored.get("attention.sliding_window")
    kinds = [_SLIDING if window and is_sliding else _FULL for is_sliding in slides[: stored.num_layers]]
    return {"sliding_window": window, "layer_types": kinds}


def _llama(stored: Stored, common: Config) -> Config:
    if stored.get("rope.dimension_count", common["head_dim"]) != common["head_dim"]:
        raise UnsupportedError("this family with partial RoPE")
    if stored.get("expert_count"):
        return {"model_type": "mixtral", "sliding_window": None, **_experts(stored, "num_local_experts")}
    return {"model_type": "llama"}


def _mistral3(stored: Stored, common: Config) -> Config:
    rope, beta = common["rope_parameters"], stored.get("attention.temperature_scale")
    if multiplier := stored.get("rope.scaling.yarn_log_multiplier"):
        rope = rope | {"mscale": 1.0, "mscale_all_dim": multiplier}
    if not beta:
        return _llama(stored, common) | {"rope_parameters": rope}
    return {
        "model_type": "ministral3",
        "sliding_window": None,
        "rope_parameters": rope | {"llama_4_scaling_beta": beta},
    }


def _smollm3(stored: Stored, common: Config) -> Config:
    usual = [(number + 1) % 4 for number in range(stored.num_layers)]
    return {
        "model_type": "smollm3",
        "no_rope_layers": [int(bool(n)) for n in stored.get("attention.rope_pattern", usual)],
    }


def _phi3(stored: Stored, common: Config) -> Config:
    share = (stored["rope.dimension_count"] + 0.5) / common["head_dim"]  # It is rounded down again.
    return {
        "model_type": "phi3",
        "sliding_window": stored.get("attention.sliding_window") or None,
        "original_max_position_embeddings": stored.get(
            "rope.scaling.original_context_length", stored["context_length"]
        ),
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": min(1.0, share)},
    }


def _qwen3(stored: Stored, common: Config) -> Config:
    if stored.get("expert_count"):
        return {"model_type": "qwen3_moe", "norm_topk_prob": True, **_experts(stored)}
    return {"model_type": "qwen3"}


def _qwen3_5(stored: Stored, common: Config) -> Config:
    """Qwen3-Next too, whose projections the converter has split as Qwen3.5's are."""
    num_heads, share = stored["ssm.time_step_rank"], (stored["rope.dimension_count"] + 0.5) / common["head_dim"]
    own = {
        "model_type": "qwen3_5_text",
        "layer_types": [_LINEAR if is_linear else _FULL for is_linear in stored.has("ssm_out")],
        "linear_num_key_heads": stored["ssm.group_count"],
        "linear_num_value_heads": num_heads,
        "linear_key_head_dim": stored["ssm.state_size"],
        "linear_value_head_dim": stored["ssm.inner_size"] // num_heads,
        "linear_conv_kernel_dim": stored["ssm.conv_kernel"],
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": min(1.0, share)},
    }
    if not stored.get("expert_count"):
        return own
    shared = {"shared_expert_intermediate_size": stored["expert_shared_feed_forward_length"]}
    return own | _experts(stored) | shared | {"model_type": "qwen3_5_moe_text"}


def _gemma(stored: Stored, common: Config) -> Config:
    """The file lacks the scale of the queries. As in llama.cpp, the 27B sizes are known by their depth."""
    is_second = stored.architecture == "gemma2"
    is_largest = stored.num_layers == (46 if is_second else 62)
    own = _windows(stored, 2 if is_second else 6) | {
        "query_pre_attn_scalar": common["hidden_size"] // common["num_attention_heads"]
        if is_largest
        else common["head_dim"],
        "final_logit_softcapping": stored.get("final_logit_softcapping") or None,
    }
    if is_second:
        return own | {"model_type": "gemma2", "attn_logit_softcapping": stored.get("attn_logit_softcapping", 50.0)}
    return own | {"model_type": "gemma3_text", "rope_parameters": _two_ropes(stored, common["rope_parameters"])}


def _two_ropes(stored: Stored, full: Config) -> Config:
    return {_FULL: full, _SLIDING: {"rope_type": "default", "rope_theta": stored.get("rope.freq_base_swa", 1e4)}}


def _gemma4(stored: Stored, common: Config) -> Config:
    """A frequency factor of 1 marks a dimension that rotates."""
    own, factors, sizes = _windows(stored, 6), stored.vector("rope_freqs"), stored.by_layer("feed_forward_length")
    rope = {"rope_type": "proportional", "rope_theta": stored["rope.freq_base"]}
    kv_heads = dict(zip(own["layer_types"], stored.by_layer("attention.head_count_kv"), strict=True))
    own |= {
        "model_type": "gemma4_text",
        "rope_parameters": _two_ropes(stored, rope | {"partial_rotary_factor": factors.count(1) / len(factors)}),
        "head_dim": stored["attention.key_length_swa"],
        "global_head_dim": stored["attention.key_length"],
        "num_key_value_heads": kv_heads[_SLIDING],
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": not stored.has("attn_v")[own["layer_types"].index(_FULL)],
        "num_kv_shared_layers": stored.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": stored.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": stored.get("final_logit_softcapping") or None,
    }
    if not stored.get("expert_count"):
        return own
    return own | _experts(stored) | {"enable_moe_block": True, "top_k_experts": stored["expert_used_count"]}


def _gpt_oss(stored: Stored, common: Config) -> Config:
    rope = {"truncate": False} if common["rope_parameters"]["rope_type"] == "yarn" else {}
    own = {"model_type": "gpt_oss", "intermediate_size": stored["expert_feed_forward_length"]}
    return (
        own
        | _windows(stored, 2)
        | _experts(stored, "num_local_experts")
        | {"rope_parameters": rope | common["rope_parameters"]}
    )


def _granite(stored: Stored, common: Config) -> Config:
    keys = {"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale"}
    keys |= {"residual_multiplier": "residual_scale", "logits_scaling": "logit_scale"}
    own = {name: stored[key] for name, key in keys.items()}
    if stored.architecture == "granite":
        return own | {"model_type": "granite"}
    num_heads, has_experts = stored["ssm.time_step_rank"], stored.get("expert_count")
    return (
        own
        | (_experts(stored, "num_local_experts") if has_experts else {"num_local_experts": 0})
        | {
            "model_type": "granitemoehybrid",
            "layer_types": [_LINEAR if is_mamba else _FULL for is_mamba in stored.has("ssm_out")],
            "position_embedding_type": "rope" if stored.get("rope.scaling.finetuned", True) else "nope",
            "shared_intermediate_size": stored["expert_shared_feed_forward_length"],
            "mamba_n_heads": num_heads,
            "mamba_d_head": stored["ssm.inner_size"] // num_heads,
            "mamba_expand": stored["ssm.inner_size"] // common["hidden_size"],
            "mamba_n_groups": stored["ssm.group_count"],
            "mamba_d_state": stored["ssm.state_size"],
            "mamba_d_conv": stored["ssm.conv_kernel"],
        }
    )


def _nemotron(stored: Stored, common: Config) -> Config:
    signs = {"M": "ssm_out", "*": "attn_q", "E": "ffn_gate_inp", "-": "ffn_up"}
    layers = zip(*map(stored.has, signs.values()), strict=True)
    pattern, num_heads = "".join([*signs][own.index(True)] for own in layers), stored["ssm.time_step_rank"]
    mlp = stored.header.tensors.get(f"blk.{pattern.find('-')}.ffn_up.weight")
    own = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "intermediate_size": mlp.shape[0] if mlp else 1,
        "layer_norm_epsilon": common["rms_norm_eps"],
        "mamba_num_heads": num_heads,
        "mamba_head_dim": stored["ssm.inner_size"] // num_heads,
        "n_groups": stored["ssm.group_count"],
        "ssm_state_size": stored["ssm.state_size"],
        "conv_kernel": stored["ssm.conv_kernel"],
        "time_step_limit": [0.0, float("inf")],
    }
    if "E" not in pattern:
        return own
    shared = {"moe_shared_expert_intermediate_size": stored["expert_shared_feed_forward_length"]}
    return own | _sigmoid_experts(stored) | shared | {"moe_latent_size": stored.get("moe_latent_size") or None}


def _lfm2(stored: Stored, common: Config) -> Config:
    if stored.get("attention.sliding_window"):
        raise UnsupportedError("LFM2 with a sliding window")
    own = {
        "layer_types": ["conv" if is_conv else _FULL for is_conv in stored.has("shortconv.conv")],
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": stored["shortconv.l_cache"],
    }
    if not stored.get("expert_count"):
        return own | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}
    return own | _experts(stored) | {"model_type": "lfm2_moe", "num_dense_layers": stored["leading_dense_block_count"]}


def _deepseek(stored: Stored, common: Config) -> Config:
    has_bias = any(name.endswith("exp_probs_b.bias") for name in stored.header.tensors)  # Only sigmoid routers do.
    if stored.get("expert_gating_func", _SIGMOID * has_bias) != _SIGMOID or stored.get("attention.temperature_scale"):
        raise UnsupportedError("latent attention other than DeepSeek V3's and GLM's")
    rope, rotary_size = common["rope_parameters"], stored["rope.dimension_count"]
    if multiplier := stored.get("rope.scaling.yarn_log_multiplier"):
        rope = rope | {"mscale": 1.0, "mscale_all_dim": multiplier / 0.1}
    return _sigmoid_experts(stored) | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": rotary_size,
        "rope_parameters": rope,
        "first_k_dense_replace": sum(stored.has("ffn_up")),
        "q_lora_rank": stored.get("attention.q_lora_rank") or None,
        "kv_lora_rank": stored["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotary_size,
        "qk_nope_head_dim": stored["attention.key_length_mla"] - rotary_size,
        "v_head_dim": stored["attention.value_length_mla"],
    }


_FAMILIES: dict[str, Callable[[Stored, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "phi3": _phi3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), _qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen3_5),
    **dict.fromkeys(("gemma2", "gemma3"), _gemma),
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(("granite", "granitehybrid"), _granite),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    "deepseek2": _deepseek,
}
