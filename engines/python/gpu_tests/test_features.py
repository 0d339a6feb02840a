"""The GPU path's int8 cache, speculation, copies of blocks, images' rows and encoders."""

import numpy as np
import pytest
import torch
import transformers

from gpu_driving import load, logits_of, random_ids, settings_of
from headrace.backends import load_encoder
from headrace.contracts.plan import EncoderPlan, LoadPlan, Share
from headrace.contracts.runner import Chunk, GivenRows
from headrace.engine.encoding import EncodingEngine, Tokens
from tiny_models import ARCHITECTURES, mean_kl, reference_logits, reference_model, save_encoder, save_model

IDS = random_ids(20)


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_the_int8_cache_is_close(device, tmp_path, name, caplog):
    runner = load(save_model(tmp_path, name, **ARCHITECTURES.get(name, {})), device, kv_cache_dtype="int8")
    assert {keys.dtype for keys, _ in runner.caches.values()} == {torch.int8}
    assert mean_kl(reference_logits(tmp_path, IDS), logits_of(runner, IDS, [18, 1, 1])) < 2e-3
    assert "failed its check" not in caplog.text


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_a_block_that_is_copied_out_and_in_gives_the_same_logits(device, tmp_path, name):
    runner = load(save_model(tmp_path, name, **ARCHITECTURES[name]), device)
    states = runner.capabilities.states.num_blocks > 0
    list(runner.run([Chunk(IDS[:16], 0, [0], 0, saved_states=[(16, 0)] * states)]))
    for kind in range(3):
        runner.write_block(kind, 3, runner.read_block(kind, 0))
    chunks = [Chunk([5], 16, [n, 1], 1, state_id=n, saved_states=[(17, 1)] * states) for n in (0, 3)]
    assert torch.equal(*(next(runner.run([chunk])).clone() for chunk in chunks))


def test_given_rows_that_see_each_other_equal_transformers(device, tiny_llama):
    model, rows, span = reference_model(tiny_llama), torch.randn(6, 72), range(4, 10)
    with torch.no_grad():
        embeddings, sees = model.get_input_embeddings()(torch.tensor(IDS)), torch.ones(20, 20).tril()
        embeddings[4:10], sees[4:10, 4:10] = rows, 1
        expected = model(inputs_embeds=embeddings[None], attention_mask=sees.log()[None, None]).logits[0]
    last_seen, given = [9 if n in span else n for n in range(20)], GivenRows(span, rows.numpy().tobytes(), b"")
    (logits,) = load(tiny_llama, device).run([Chunk(IDS, 0, [0, 1], 20, given=given, last_seen=last_seen)])
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoder_equals_transformers(device, tmp_path, family):
    plan = LoadPlan(
        str(save_encoder(tmp_path, family, "AutoModel")), "native", None, Share(1, 1 << 30, 0.5, str(device))
    )
    engine, rows = EncodingEngine(load_encoder(EncoderPlan(plan, 64), settings_of(dtype="fp32"))), [IDS, IDS[:3]]
    model = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    for row, states in zip(rows, engine.encode([*map(Tokens, rows)], lambda _, states: states, True), strict=True):
        np.testing.assert_allclose(states, model(torch.tensor([row]))[0][0], atol=2e-3)
