"""Builds small random models on disk, and asks `transformers` what they compute."""

import json
import pydoc_data.topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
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


def save_model(directory, model_type="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    shape = {**SHAPE, **({} if model_type in ("bloom", "mamba") else LLAMA_SHAPE), **overrides}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
    # The default weights are so small, and the biases and gains so plain, that a wrong kernel would pass.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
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
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **shape, **ids, **own))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.generation_config.forced_bos_token_id = 7 if model_type == "bart" else None
    model.save_pretrained(directory)
    byte_tokenizer().save_pretrained(directory)
    return directory


def save_adapter(base, directory, seed=0, **options):
    import peft

    torch.manual_seed(seed)
    model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **options}))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(directory)
    return directory


def save_reciter(directory, template, answers):
    """A model trained until it gives each prompt's answer. Its marks are special tokens, as in Mistral's models."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>", "<tool_call>"]})
    tokenizer.chat_template = template
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE, **LLAMA_SHAPE))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Beside another test, two would wait for each other at every small operation.
    for _ in range(150):
        for prompt, answer in answers.items():
            ids = torch.tensor([tokenizer.encode(f"{prompt}{answer}</s>", add_special_tokens=False)])
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.set_num_threads(num_threads)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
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
