"""GGUF files on the native backend."""

import shutil
import struct
from contextlib import suppress
from pydoc_data.topics import topics

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from driving import CHUNKS, IDS, load, logits_of, settings_of
from gguf_models import FAMILIES, LLAMA_CPP, convert, save_for_gguf
from headrace.checkpoints.files import read_config
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.gguf.vocabulary import build_tokenizer, end_token_ids
from headrace.checkpoints.lora import load_adapter
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import Chunk
from headrace.planning.backend import name_backend
from headrace.planning.notes import Notes
from matmuls import random_blocks
from tiny_models import change_config, mean_kl, reference_logits, reference_model, save_adapter

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
HYBRID = {**WIDE, "linear_key_head_dim": 32, "linear_value_head_dim": 64, "moe_intermediate_size": 256}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    folders = {name: save_for_gguf(root / str(number), name) for number, name in enumerate(FAMILIES)}
    folders["wide"] = save_for_gguf(root / "wide", "llama", **WIDE)
    folders["hybrid"] = save_for_gguf(root / "hybrid", "qwen3_5_moe_text", **HYBRID)
    for weights in (root / name / "model.safetensors" for name in ("wide", "hybrid")):  # Or they would be chaotic.
        save_file(
            {name: t * (0.4 if t.ndim == 2 else 1) for name, t in load_file(weights).items()}, weights, {"format": "pt"}
        )
    return dict(zip(folders, convert("f32", *folders.values()), strict=True))


def rewrite(source, target, tensor_of=lambda tensor: None, metadata=None, **options):
    """Copies a file with the `gguf` package. `tensor_of` may give a tensor's new data and type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = (metadata or {}).get(key, field.contents())
            writer.add_key_value(key, value, field.types[0], field.types[-1] if field.types[1:] else None)
    for key in (metadata or {}).keys() - reader.fields.keys():
        writer.add_key_value(key, metadata[key], gguf.GGUFValueType.get_type(metadata[key]))
    for tensor in reader.tensors:
        data, kind = tensor_of(tensor) or (tensor.data, tensor.tensor_type)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def mixture(source, folder, kinds):
    """A file with random blocks of those types, by a part of the tensor's name, and its twin in float32."""

    def blocks(tensor):
        kind = next((gguf.GGMLQuantizationType[own] for part, own in kinds.items() if part in tensor.name), None)
        if kind is None or tensor.data.ndim < 2 or tensor.data.shape[-1] % 256:
            return None
        if kind.name in ("F16", "BF16", "Q8_0", "Q5_0"):
            return gguf.quantize(tensor.data, kind), kind
        rows = random_blocks(kind.name, tensor.data.size // 256, 256, size=0.1)
        return rows.reshape(*tensor.data.shape[:-1], -1), kind

    def floats(tensor):
        return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32

    packed = rewrite(source, folder / "packed.gguf", blocks)
    return packed, rewrite(packed, folder / "plain.gguf", floats)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_the_checkpoint_that_it_was_converted_from(files, name):
    runner, expected = load(files[name], dtype="fp32"), reference_logits(files[name].with_suffix(""), IDS)
    np.testing.assert_allclose(logits_of(runner, IDS), expected[:, : runner.vocab_size], atol=3e-4)


@pytest.mark.parametrize(
    ("name", "kinds", "formats"),
    [
        ("wide", {"attn_v": "Q6_K", "embd": "Q6_K", "": "Q4_K"}, {"q4_k", "q6_k"}),
        ("wide", {"attn_k": "F16", "gate": "Q5_K", "up": "Q4_K", "": "Q8_0"}, {"fp16", "int8", "mixed"}),
        ("hybrid", {"_exps": "IQ4_XS", "attn_qkv": "Q5_K", "ssm_out": "Q4_K", "attn_": "Q5_0"}, {"iq4_xs", "q4_k"}),
    ],
)
def test_a_mixture_of_types_keeps_each_and_has_the_same_bits_in_any_chunks(files, name, kinds, formats, tmp_path):
    packed, plain = mixture(files[name], tmp_path, kinds)
    runner = load(packed)
    logits = logits_of(runner, IDS)
    assert formats <= {matrix.form.name for matrix in runner.weights.block_matrices}
    assert mean_kl(logits_of(load(plain, dtype="fp32"), IDS), logits) < 0.03
    np.testing.assert_array_equal(logits_of(runner, IDS, CHUNKS), logits)


def test_an_adapter_for_the_original_model_equals_peft_on_a_mixture(files, tmp_path):
    base = files["wide"].with_suffix("")
    runner = load(mixture(files["wide"], tmp_path, {"attn_k": "F16", "attn": "Q8_0"})[0])
    folder = save_adapter(
        base, tmp_path / "adapter", target_modules="all-linear", use_dora=True, modules_to_save=["lm_head"]
    )
    (logits,) = runner.run([Chunk(IDS[:30], 0, [0], 30, adapter=load_adapter(folder, runner))])
    expected = (
        peft.PeftModel.from_pretrained(reference_model(base), folder)(torch.tensor([IDS[:30]])).logits[0].detach()
    )
    assert mean_kl(expected, logits) < 0.003 < mean_kl(expected, reference_logits(base, IDS[:30])) / 5


def test_a_split_file_loads_by_its_first_part(files, tmp_path):
    rewrite(files["llama"], tmp_path / "m.gguf", split_max_tensors=9)
    first, second, _ = sorted(tmp_path.glob("m-*.gguf"))
    np.testing.assert_array_equal(logits_of(load(first), IDS), logits_of(load(files["llama"]), IDS))
    with pytest.raises(ConfigError, match="name the one that ends in -00001-of-"):
        load(second)
    second.unlink()
    with pytest.raises(ConfigError, match=f"its part {second.name} is missing"):
        load(first)


@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "gpt-2", "starcoder", "command-r"]
)
def test_the_tokenizer_gives_llama_cpps_ids(name):
    file = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    tokenizer = load_tokenizer(str(file), None, settings_of())
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 20
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())], text
    ids = tokenizer.encode(text := topics["execmodel"] + " é🦒", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids, [None, *ids])).decode() == text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"tokenizer.ggml.pre": "of-tomorrow"}}, "the GGUF pre-tokenizer of-tomorrow"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial RoPE"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 0.8}}, "attn_factor"),
        (
            {
                "tensor_of": lambda tensor: (
                    (np.zeros((1, 54), np.uint8), gguf.GGMLQuantizationType.TQ1_0) if "down" in tensor.name else None
                )
            },
            "TQ1_0",
        ),
    ],
)
def test_what_native_does_not_run_goes_to_llama_cpp_and_the_log_says_why(files, changes, cause, tmp_path, caplog):
    caplog.set_level("INFO")
    assert name_backend(rewrite(files["llama"], tmp_path / "m.gguf", **changes), settings_of(), Notes()) == "llama.cpp"
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("metadata", "rope"),
    [
        ({"scale_linear": 4.0}, {"rope_type": "linear"}),
        (
            {
                "scaling.type": "yarn",
                "scaling.factor": 4.0,
                "scaling.original_context_length": 64,
                "scaling.yarn_attn_factor": 0.8,
            },
            {"rope_type": "yarn", "original_max_position_embeddings": 64},
        ),
    ],
)
def test_rope_is_scaled_by_the_keys_that_llama_cpp_reads(files, metadata, rope, tmp_path):
    file = rewrite(
        files["qwen2"], tmp_path / "m.gguf", metadata={f"qwen2.rope.{key}": value for key, value in metadata.items()}
    )
    folder = shutil.copytree(files["qwen2"].with_suffix(""), tmp_path / "scaled")
    change_config(folder, rope_parameters=read_config(folder)["rope_parameters"] | rope | {"factor": 4.0})
    np.testing.assert_allclose(logits_of(load(file, dtype="fp32"), IDS), reference_logits(folder, IDS), atol=3e-4)


def test_an_end_token_of_the_normal_type_is_whole_and_ends_the_text():
    metadata = dict(read_header(LLAMA_CPP / "models/ggml-vocab-qwen2.gguf").metadata)
    end = metadata["tokenizer.ggml.tokens"].index("<|im_end|>")
    metadata["tokenizer.ggml.token_type"] = [gguf.TokenType.NORMAL] * len(metadata["tokenizer.ggml.tokens"])
    assert (build_tokenizer(metadata).encode("<|im_end|>"), end in end_token_ids(metadata)) == ([end], True)


def test_a_damaged_file_gets_one_line_wherever_it_is_cut_or_changed(files, tmp_path):
    data, noise = files["llama"].read_bytes(), np.random.default_rng(0)
    header_bytes = min(tensor.offset for tensor in read_header(files["llama"]).tensors.values())
    cuts = [data[:end] for end in (0, 3, 20, 500, header_bytes - 40, header_bytes, len(data) - 100)]
    for number, damaged in enumerate([*cuts, data[:8] + struct.pack("<QQ", 2**60, 2**60) + data[24:]]):
        (file := tmp_path / f"{number}.gguf").write_bytes(damaged)
        with pytest.raises(ConfigError, match=r"\A[^\n]*(damaged or incomplete|not a GGUF file)[^\n]*\Z"):
            load(file)
    for place in noise.integers(4, header_bytes, 150):
        (file := tmp_path / f"changed{place}.gguf").write_bytes(data[:place] + b"\xff" + data[place + 1 :])
        with suppress(ConfigError):  # Any other exception fails the test.
            assert name_backend(file, settings_of()) in ("native", "llama.cpp")


@pytest.mark.parametrize("key", ["llama.block_count", "llama.embedding_length", "llama.feed_forward_length"])
def test_metadata_that_the_tensors_do_not_bear_out_stops_the_load(files, key, tmp_path):
    with pytest.raises(ConfigError, match="metadata"):
        load(rewrite(files["llama"], tmp_path / "m.gguf", metadata={key: 6 << 28}))


def test_a_hub_id_takes_a_type_as_llama_cpp_spells_it(files, tmp_path, monkeypatch):
    from huggingface_hub import constants

    from headrace.sources.weights import find_weights

    repository, commit = tmp_path / "models--org--repo", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for name in ("m-Q4_K_M.gguf", "m-Q4_K.gguf", "mmproj-Q8_0.gguf"):
        shutil.copy(files["llama"], snapshot / name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_weights(None, settings_of(model_id="org/repo:q4_k")).name == "m-Q4_K.gguf"
    with pytest.raises(ConfigError, match=r"It has: m-Q4_K.gguf, m-Q4_K_M.gguf$"):
        find_weights(None, settings_of(model_id="org/repo:Q8_0"))
