import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import headrace
from djl_python.streaming_utils import StreamingUtils
from headrace.contracts.errors import InvalidRequestError
from tiny_models import save_encoder_decoder, save_model, save_sentencepiece_model

PROMPTS = ["a", "The names in a class block", "é"]
stream = StreamingUtils.get_stream_generator("Accelerate")


def loaded(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def joined(steps):
    return ["".join(column) for column in zip(*steps, strict=True)]


def generated(model, tokenizer, prompt, **parameters):
    """What `generate` adds to the prompt alone."""
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    row = model.generate(ids, attention_mask=torch.ones_like(ids), **parameters)[0]
    if model.config.is_encoder_decoder:
        return tokenizer.decode(row[1 + bool(model.generation_config.forced_bos_token_id) :], skip_special_tokens=True)
    return tokenizer.decode(row, skip_special_tokens=True).removeprefix(
        tokenizer.decode(ids[0], skip_special_tokens=True)
    )


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bloom", "t5", "bart"])
def test_each_row_of_a_batch_is_what_generate_gives_it_alone(model_type, tmp_path):
    if model_type in ("t5", "bart"):
        model, tokenizer = loaded(save_encoder_decoder(tmp_path, model_type), AutoModelForSeq2SeqLM)
    else:
        model, tokenizer = loaded(save_model(tmp_path, model_type))
    options = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "max_length": 40}
    expected = [generated(model, tokenizer, each, **options) for each in PROMPTS]
    assert (joined(stream(model, tokenizer, PROMPTS, **options)), len(set(expected))) == (expected, 3)


def test_spaces_inside_pieces_are_kept(tmp_path):
    model, tokenizer = loaded(save_sentencepiece_model(tmp_path))
    bias = {str(tokenizer.convert_tokens_to_ids("▁the")): 100}
    assert list(stream(model, tokenizer, ["a"], max_new_tokens=2, logit_bias=bias)) == [[" the"], [" the"]]


@pytest.mark.parametrize("engine", ["DeepSpeed", "Accelerate", "transformers-neuronx"])
@pytest.mark.parametrize("device", [(), (None,), (-1,), (0,), ("cpu",)])
def test_both_signatures_give_the_engines_text_for_a_seed(tiny_llama, engine, device, sampled):
    generate = StreamingUtils.get_stream_generator(engine)
    assert joined(generate(*loaded(tiny_llama), ["a"], *device, temperature=0.9, manual_seed=4)) == [sampled]


@pytest.fixture(scope="module")
def sampled(tiny_llama):
    return headrace.LLM(tiny_llama, dtype="fp32").generate("a", temperature=0.9, seed=4, max_tokens=50).text


def test_it_samples_if_a_filter_is_given_unless_told_not_to(tiny_llama):
    def text(**parameters):
        return joined(stream(*loaded(tiny_llama), ["a"], ignore_eos=True, **parameters))

    assert text() == text(top_p=0.99, do_sample=False) != text(top_p=0.99) != text(top_p=0.99)


class KeepsItsCache:
    """As the adapter of transformers-neuronx does. It computes with a real model."""

    def __init__(self, model):
        self.config, self._model = model.config, model

    def reset_generation(self):
        self._cache, self._length = None, 0

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        new, self._length = input_ids[:, self._length :], input_ids.shape[1]
        return {"input_ids": new, "start_ids": kwargs["attention_mask"].argmax(1)}

    def forward(self, input_ids, start_ids):
        mask = torch.arange(self._length) >= start_ids[:, None]
        output = self._model(input_ids, attention_mask=mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return (output.logits[:, -1:],)

    __call__ = forward


def test_a_model_that_keeps_its_own_cache_is_reset_and_driven(tiny_llama):
    model, tokenizer = loaded(tiny_llama)
    generate, own = StreamingUtils.get_stream_generator("transformers-neuronx"), KeepsItsCache(model)
    for prompts in (PROMPTS, PROMPTS[::-1]):
        steps = generate(own, tokenizer, prompts, "cpu", engine="transformers-neuronx", max_length=35)
        assert joined(steps) == [generated(model, tokenizer, each, max_length=35) for each in prompts]


def test_nothing_runs_until_it_is_asked_for(tiny_llama):
    model, tokenizer = loaded(tiny_llama)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    steps = stream(model, tokenizer, PROMPTS)
    next(steps)
    steps.close()
    assert (len(calls), torch.is_inference_mode_enabled()) == (1, False)


def test_the_default_streamer_gives_the_prompts_and_then_a_text_for_each(tiny_llama):
    model, tokenizer = loaded(tiny_llama)
    model.generation_config.max_new_tokens = 7
    first, *steps = StreamingUtils.use_hf_default_streamer(model, tokenizer, PROMPTS, None, temperature=5)
    assert (first, joined(steps)) == (PROMPTS, [generated(model, tokenizer, each) for each in PROMPTS])


@pytest.mark.parametrize(("inputs", "options"), [([], {}), ([1], {}), (["a"], {"beam_size": 2}), (["a" * 300], {})])
def test_what_cannot_be_streamed_is_refused(tiny_llama, inputs, options):
    with pytest.raises(InvalidRequestError):
        next(stream(*loaded(tiny_llama), inputs, **options))


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="Accelerate"):
        StreamingUtils.get_stream_generator("Python")
