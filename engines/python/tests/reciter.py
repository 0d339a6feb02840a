"""A one-layer Llama whose weights are constructed so that it recites fixed answers.

Each answer follows a cue, which is one token. Attention heads see the cue or not, by a square wave of the distance to
it, and so spell that distance in bits. The MLP has a unit for each cue and distance, which writes the next token.
"""

import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiny_models import byte_tokenizer

MAX_TOKENS = 2048
_HEAD_SIZE, _NUM_HEADS, _HIDDEN_SIZE, _CONSTANT = 32, 16, 160, 1000.0
_BITS, _SEEN_CUE, _OWN_CUE, _CODE = 1, 16, 48, slice(96, 160)  # Places in the hidden state. The constant is at 0.
_WAVES = [*((0, shift) for shift in range(4)), *((pair, 0) for pair in range(1, 9))]  # A RoPE pair, and a shift.


def save_reciter(directory, template, answers, special=("<think>", "</think>", "<tool_call>"), tokenizer=None):
    """`answers` has all the text that follows each cue. A prompt must hold one cue only."""
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [*special]})
    tokenizer.add_tokens([*answers])
    tokenizer.chat_template = template
    scripts = [tokenizer.encode(text, add_special_tokens=False) for text in answers.values()]
    assert max(map(len, scripts)) < MAX_TOKENS
    config = AutoConfig.for_model(
        "llama",
        **{"hidden_size": _HIDDEN_SIZE, "head_dim": _HEAD_SIZE, "num_attention_heads": _NUM_HEADS},
        **{"num_key_value_heads": 1, "num_hidden_layers": 1, "intermediate_size": sum(map(len, scripts))},
        **{"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 16, "eos_token_id": tokenizer.eos_token_id},
        rope_parameters={"rope_type": "linear", "rope_theta": 2.0**16, "factor": 4 / math.pi},
    )
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(_CONSTANT / _HIDDEN_SIZE**0.5 if "norm" in name else 0)
    codes = torch.randint(2, (len(tokenizer), 64), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    model.lm_head.weight[:, _CODE] = 3 * codes
    model.lm_head.weight[tokenizer.eos_token_id] = torch.eye(_HIDDEN_SIZE)[0] * 150 / _CONSTANT  # If no unit fires.
    embedding, layer = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0] = _CONSTANT
    for number, cue in enumerate(answers):
        embedding[tokenizer.convert_tokens_to_ids(cue), _OWN_CUE + number] = 1
    _count_from_the_cue(layer.self_attn, len(answers))
    _look_up(layer.mlp, scripts, codes)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def _speed(pair):
    return math.pi / 4 / 2**pair


def _count_from_the_cue(attention, num_cues):
    cues, half = slice(_OWN_CUE, _OWN_CUE + num_cues), _HEAD_SIZE // 2
    attention.k_proj.weight[:half, cues] = attention.v_proj.weight[0, cues] = 1
    attention.v_proj.weight[1 : 1 + num_cues, cues] = torch.eye(num_cues)
    queries = attention.q_proj.weight.view(_NUM_HEADS, _HEAD_SIZE, -1)[:, :, 0]
    outputs, unit = attention.o_proj.weight.view(-1, _NUM_HEADS, _HEAD_SIZE), 60 * _HEAD_SIZE**0.5 / _CONSTANT
    for head, (pair, shift) in enumerate(_WAVES):  # The cue's score is a sine of speed * (distance + shift + 1/2).
        size, phase = unit / math.sin(_speed(pair) / 2), _speed(pair) * (shift + 0.5)
        queries[head, pair], queries[head, half + pair] = size * math.sin(phase), -size * math.cos(phase)
        outputs[_BITS + head, head, 0] = 1
    queries[-1, half - 1] = unit  # The slowest pair hardly turns, so this head always sees the cue.
    outputs[_SEEN_CUE : _SEEN_CUE + num_cues, -1, 1 : 1 + num_cues] = torch.eye(num_cues)


def _look_up(mlp, scripts, codes):
    cues, distances = torch.tensor([(cue, n) for cue, script in enumerate(scripts) for n in range(len(script))]).T
    bits = torch.stack([(_speed(pair) * (distances + shift + 0.5)).sin() > 0 for pair, shift in _WAVES], 1).float()
    gate = mlp.gate_proj.weight
    gate[:, _BITS : _BITS + len(_WAVES)] = 2 * bits - 1
    gate[torch.arange(len(gate)), _SEEN_CUE + cues] = 1
    gate[:, 0] = -(bits.sum(1) + 0.5) / _CONSTANT
    gate *= 40
    mlp.up_proj.weight[:, 0] = 1 / 20 / _CONSTANT
    mlp.down_proj.weight[_CODE] = codes[[token_id for script in scripts for token_id in script]].T
