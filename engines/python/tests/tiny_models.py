"""Builds small random models on disk, and asks `transformers` what they compute."""

import copy
import json
import os
import pydoc_data.topics
import re
import shutil

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
BERT_SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VOCAB_SIZE = 261  # Two special tokens, the bytes, and three rows that no token has. No kernel's multiple.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LLAMA_SHAPE = {"intermediate_size": 100, "num_key_value_heads": 2}
_GEMMA = {"head_dim": 16, "sliding_window": 9, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
_HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 9,
    "final_logit_softcapping": 2.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 1.5}
_GRANITE4 = {
    **_GRANITE,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 6,
    "mamba_d_head": 24,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 40,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_SIGMOID_ROUTER = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
_LATENT = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64, "num_key_value_heads": 6, **_SIGMOID_ROUTER}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 32}
ARCHITECTURES = {  # By type, and after a comma its variant, with what sets each apart from Llama.
    "qwen3": {"head_dim": 24},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5},
    "gemma3_text": {
        **_GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"sliding_window": 20},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": _GRANITE,
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_SHARED_EXPERT},
    "qwen3_next": {
        **_HYBRID,
        **_SHARED_EXPERT,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "linear_conv_kernel_dim": 3,
    },
    "gemma4_text": {  # As the E sizes are.
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_text, with experts": {
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gemma4_unified_text": {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 9,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": {**_YARN, "truncate": False},
    },
    "ministral": {"head_dim": 16, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"head_dim": 16, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.3}},
    "lfm2": {**_LFM2, "block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": {**_LFM2, "num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 40},
    "granitemoehybrid": {**_GRANITE4, "num_local_experts": 4},
    "granitemoehybrid, dense, with RoPE": {**_GRANITE4, "num_local_experts": 0, "position_embedding_type": "rope"},
    "nemotron_h": {
        **_SIGMOID_ROUTER,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M*E-M",
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 40,
        "ssm_state_size": 12,
        "n_groups": 2,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 24,
        "moe_latent_size": 40,
        "time_step_limit": [0.002, 0.3],
    },
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": 40},
    "deepseek_v3": {
        **_LATENT,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
    },
}
_MODERN = {"num_hidden_layers": 3, "local_attention": 16, "cls_token_id": 0, "sep_token_id": 1}
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": {},
    "modernbert": _MODERN,
    "modernbert, with biases": {**_MODERN, "classifier_pooling": "mean"}
    | dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True),
    "qwen3": LLAMA_SHAPE,
}
QUANTIZED = {
    "awq": {"method": "awq", "model_type": "qwen2", "head_dim": 32, "group_size": 96},
    "reordered gptq, with padded heads": {"method": "gptq", "desc_act": True},
    "gptq_v2, fused, in one group": {"method": "gptq_v2", "model_type": "phi3", "group_size": -1},
    "gptq, hybrid": {"method": "gptq", "model_type": "qwen3_5_text", **_HYBRID, "desc_act": True},
    "awq, with experts": {"method": "awq", "model_type": "mixtral", "num_local_experts": 2, "group_size": 48},
}


def save_model(directory, model_type="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    shape = {**SHAPE, **({} if model_type in ("bloom", "mamba") else LLAMA_SHAPE), **overrides}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type.split(",")[0], **copy.deepcopy(shape))
    model = shaken(AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(directory)
    return directory


def save_encoder_decoder(directory, model_type):
    shape = {"vocab_size": VOCAB_SIZE, "d_model": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "forced_eos_token_id": None}
    own = {"d_ff": 64, "num_decoder_layers": 2, "task_specific_params": {"summarization": {"prefix": "sum: "}}}
    if model_type == "bart":
        own = {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.5, "max_position_embeddings": 64}
    torch.manual_seed(0)
    model = shaken(AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **shape, **ids, **own)))
    model.generation_config.forced_bos_token_id = 7 if model_type == "bart" else None
    model.save_pretrained(directory)
    byte_tokenizer().save_pretrained(directory)
    return directory


def save_bert(folder, head, **config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    torch.manual_seed(0)
    model = getattr(transformers, head)(
        transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.5, **BERT_SHAPE | config)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_encoder(folder, family, kind):
    """`kind` names one of the Auto classes."""
    shape = {**SHAPE, "intermediate_size": 100, "pad_token_id": 1, "num_labels": 3, **ENCODERS[family]}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.split(",")[0], **shape)
    shaken(getattr(transformers, kind).from_config(config)).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "</s>", None
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(base, directory, seed=0, **options):
    import peft

    torch.manual_seed(seed)
    model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **options}))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(directory)
    return directory


def byte_tokenizer():
    """Adds a start token, which its chat template also writes."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_sentencepiece_model(directory):
    """A Llama under a tokenizer of Llama 2's kind: spaces inside pieces, and a token for each stray byte."""
    import sentencepiece  # A host that runs the GPU tests may lack it.

    save_model(directory, vocab_size=600, bos_token_id=1, eos_token_id=2)
    (directory / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(pydoc_data.topics.topics["execmodel"].splitlines()),
        model_prefix=str(directory / "tokenizer"),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return directory


def reference_model(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logits(source, token_ids):
    return reference_model(source)(torch.tensor([token_ids])).logits[0].numpy()


def mean_kl(expected, actual):
    p, q = (torch.as_tensor(each).double().log_softmax(-1) for each in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def save_quantized(directory, method, model_type="llama", group_size=32, desc_act=False, **overrides):
    """A checkpoint of `method` (awq, gptq or gptq_v2), and beside it the float32 model that it stands for."""
    plain = save_model(directory / "plain", model_type, **{"hidden_size": 96, "intermediate_size": 192, **overrides})
    packed = shutil.copytree(plain, directory / "packed")
    floats, stored = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in [each for each in floats if re.search(r"(_proj(_qkv|_z)?|\.w\d)\.weight$", each)]:
        (outputs, inputs), noise, stem = (
            floats[name].shape,
            np.random.default_rng(len(name)),
            name.removesuffix("weight"),
        )
        groups = np.arange(inputs) // (group_size if group_size > 0 else inputs)
        groups = np.random.default_rng(0).permutation(groups) if desc_act else groups
        values, zeros = noise.integers(0, 16, (inputs, outputs)), noise.integers(6, 10, (groups.max() + 1, outputs))
        scales = noise.uniform(0.02, 0.04, zeros.shape).astype(np.float16)
        floats[name] = np.ascontiguousarray(((values - zeros[groups]) * scales[groups]).T, np.float32)
        del stored[name]
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": _words(values, order), "qzeros": _words(zeros, order)}
        else:
            own = {
                "qweight": _words(values.T).T,
                "qzeros": _words(zeros - (method == "gptq")),
                "g_idx": groups.astype("i4"),
            }
        stored |= {stem + key: np.ascontiguousarray(each) for key, each in {**own, "scales": scales}.items()}
    save_file(floats, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    layout = {"version": "GEMM"} if method == "awq" else {"checkpoint_format": method, "desc_act": desc_act}
    settings = {"quant_method": method.removesuffix("_v2"), "bits": 4, "group_size": group_size, **layout}
    change_config(packed, quantization_config=settings)
    return packed, plain


def save_pruned(directory, **overrides):
    tensors = load_file(file := save_model(directory, **overrides) / "model.safetensors")
    for each in (each for name, each in tensors.items() if "_proj.weight" in name or "lm_head" in name):
        each[abs(each) <= np.median(abs(each))] = 0
    save_file(tensors, file)
    return directory


def change_config(directory, **values):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def replace_keeping_size_and_mtime(file, ending=bytes(8)):
    """As `cp -p` of another version would."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-len(ending), os.SEEK_END)
        stream.write(ending)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def _words(numbers, order=range(8)):
    eights = numbers.reshape(len(numbers), -1, 8)
    return sum(eights[:, :, each] << 4 * place for place, each in enumerate(order)).astype(np.uint32).view(np.int32)


@torch.no_grad()
def shaken(model):
    """The default weights are so small, and the biases and gains so plain, that a wrong kernel would pass."""
    for name, parameter in model.named_parameters():
        parameter += torch.randn_like(parameter) * 0.15
        if name.endswith("A_log"):  # By default most heads forget within a token or two.
            parameter -= 5
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "layer_scalar")):
            buffer += torch.randn_like(buffer) * 0.15
    return model
