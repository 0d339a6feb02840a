"""Decoders as other tools export them, made by editing our own export."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic

from driving import engine_of, load, logits_of, random_ids, run, tokens_of
from headrace.backends.onnx.export import export, quantize
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from tiny_models import reference_logits, reference_model


@pytest.fixture(scope="module")
def exported(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(
        tiny_llama, tmp_path_factory.mktemp("onnx") / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    export(reference_model(tiny_llama), folder / "model.onnx")
    return folder


def edited(exported, folder, edit, name="model.onnx"):
    shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("model.onnx*"))
    model = onnx.load(exported / "model.onnx")
    edit(model.graph)
    (folder / name).parent.mkdir(exist_ok=True)
    onnx.save(model, folder / name)
    return folder


def replace_input(graph, name, *nodes):
    graph.input.remove(next(each for each in graph.input if each.name == name))
    for node in reversed(nodes):
        graph.node.insert(0, node)


def constant(name, values):
    return helper.make_node("Constant", [], [name], value_ints=values)


def as_sparseml(graph):
    """`positions`, and a `causal_mask` whose last row stands in for the attention mask."""
    last_row = helper.make_node("ReduceMax", ["causal_mask", "axes"], ["attention_mask"], keepdims=0)
    replace_input(graph, "attention_mask", constant("axes", [1, 2]), last_row)
    replace_input(graph, "position_ids", helper.make_node("Identity", ["positions"], ["position_ids"]))
    graph.input.append(helper.make_tensor_value_info("positions", TensorProto.INT64, ["b", "t"]))
    graph.input.append(helper.make_tensor_value_info("causal_mask", TensorProto.INT64, ["b", 1, "t", "s"]))


def as_deepsparse_leaves_it(graph):
    as_sparseml(graph)
    for each in graph.input:
        sizes = {"causal_mask": [1, 1, 1, 64], "input_ids": [1, 1], "positions": [1, 1]}.get(each.name, [1, 2, 63, 12])
        for dimension, size in zip(each.type.tensor_type.shape.dim, sizes, strict=True):
            dimension.dim_value = size


def as_early_optimum(graph):
    """A branch flag, and positions that are counted from the length of the past."""
    nodes = [
        constant("axis", [1]),
        helper.make_node("Shape", ["input_ids"], ["shape"]),
        helper.make_node("Shape", ["past_key_values.0.key"], ["past_length"], start=2, end=3),
        helper.make_node("Expand", ["axis", "shape"], ["ones"]),
        helper.make_node("CumSum", ["ones", "axis"], ["counts"], exclusive=1),
        helper.make_node("Add", ["counts", "past_length"], ["position_ids"]),
    ]
    replace_input(graph, "position_ids", *nodes)
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))


def with_a_mask_that_is_ignored(graph):
    ones = helper.make_node("Max", ["ignored", "one"], ["whole_mask"])
    for node in graph.node:
        node.input[:] = ["whole_mask" if each == "attention_mask" else each for each in node.input]
    for node in (ones, helper.make_node("Identity", ["attention_mask"], ["ignored"]), constant("one", [1])):
        graph.node.insert(0, node)


def greedy(runner, prompts):
    requests = [Request(n, (tuple(each),), (9 + n,), Sampling(temperature=0)) for n, each in enumerate(prompts)]
    return [[token.id for token in tokens_of(events)] for events in run(engine_of(runner), *requests)]


@pytest.mark.parametrize(
    ("edit", "name", "batches"),
    [
        (as_sparseml, "deployment/model.onnx", True),
        (as_deepsparse_leaves_it, "model.onnx", False),
        (as_early_optimum, "onnx/decoder_model_merged.onnx", False),
        (with_a_mask_that_is_ignored, "any_name.onnx", False),
    ],
)
def test_each_layout_gives_the_logits_of_transformers(tiny_llama, exported, tmp_path, edit, name, batches):
    runner, token_ids = load(edited(exported, tmp_path / "m", edit, name)), random_ids(40)
    np.testing.assert_allclose(
        logits_of(runner, token_ids, [30, 1, 1, 8]), reference_logits(tiny_llama, token_ids), atol=1e-3
    )
    prompts = [random_ids(length, seed=length) for length in (20, 1, 7)]
    assert (runner.batches, greedy(runner, prompts)) == (batches, greedy(load(tiny_llama, dtype="fp32"), prompts))


def test_a_merged_graph_reads_prompts_whole_and_slots_are_bounded_by_the_cache(exported, tmp_path):
    merged = load(edited(exported, tmp_path / "m", as_early_optimum), max_batch_total_tokens=1000).capabilities
    assert (merged.chunks_prefill, merged.max_sequences, load(exported).capabilities.chunks_prefill) == (False, 3, True)


def own_generation(file, prompt, count):
    """With no cache and none of our code."""
    session, token_ids = onnxruntime.InferenceSession(file), list(prompt)
    empty = {each.name: np.zeros((1, 2, 0, 12), np.float32) for each in session.get_inputs() if "past" in each.name}
    for _ in range(count):
        ids = np.array([token_ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        token_ids.append(int(session.run(["logits"], feed | empty)[0][0, -1].argmax()))
    return token_ids[len(prompt) :]


def prune(graph):
    for each in graph.initializer:
        weights = onnx.numpy_helper.to_array(each)
        if weights.ndim == 2 and weights.size > 1000:
            each.CopyFrom(onnx.numpy_helper.from_array(weights * (abs(weights) > np.median(abs(weights))), each.name))


@pytest.mark.parametrize("method", ["blocks", "dynamic"])
def test_a_pruned_and_quantised_file_gives_the_librarys_own_tokens(exported, tmp_path, method):
    file = edited(exported, tmp_path / "m", prune) / "model.onnx"
    if method == "blocks":
        quantize(file)
    else:  # Its scales depend on all the tokens of a call, so only a first token can be compared.
        quantize_dynamic(file, file, extra_options={"DefaultTensorType": TensorProto.FLOAT})
    count = 9 if method == "blocks" else 1
    assert {"MatMulNBits", "MatMulInteger"} & {each.op_type for each in onnx.load(file).graph.node}
    assert greedy(load(file.parent), [random_ids(10)])[0][:count] == own_generation(file, random_ids(10), count)


def test_a_file_without_a_cache_or_one_among_several_is_refused_with_advice(exported, tmp_path):
    def drop_past(graph):
        for name in [each.name for each in graph.input if "past" in each.name]:
            empty = onnx.numpy_helper.from_array(np.zeros((1, 2, 0, 12), np.float32))
            replace_input(graph, name, helper.make_node("Constant", [], [name], value=empty))

    folder = edited(exported, tmp_path / "m", drop_past, "a.onnx")
    (folder / "b.onnx").touch()
    for options, message in (
        ({}, r"set it to one of a\.onnx, b\.onnx"),
        ({"model_file": "a.onnx"}, "export it with its cache"),
    ):
        with pytest.raises(ConfigError, match=message):
            load(folder, **options)
