"""The int8 cache, a draft model and the cache on disk, together through the server."""

import subprocess

from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import HEADRACE, TEXT, Server, model_dir, wait_until
from tiny_models import GPT2, SMOLLM2, save_model

PROMPT = "A headrace carries water from the river to the wheel of a mill. " * 5 + "Long ago, in a small village,"


def ask(server):
    answer = server.json(TEXT, prompt=PROMPT, max_tokens=24, temperature=0.7, seed=1, logprobs=2)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]


def test_an_answer_is_the_same_with_drafts_after_a_restart_and_in_a_new_worker(tmp_path):
    lines = f"option.model_id={SMOLLM2}", "option.kv_cache_dtype=fp8", f"option.prefix_cache_dir={tmp_path}"
    folder = model_dir(tmp_path / "model", *lines)
    with Server([folder, "-o", "option.speculate=0"]) as server:
        cached, choices = ask(server.ready())
        wait_until(lambda: len([*tmp_path.glob("prefixes/" + "?" * 64)]) >= 2)
    small = AutoModelForCausalLM.from_pretrained(SMOLLM2, num_hidden_layers=1)  # Cheap enough to be asked.
    for part in (small, AutoTokenizer.from_pretrained(SMOLLM2)):
        part.save_pretrained(folder / "small")
    with Server([folder, "-o", "option.speculative_draft_model=small"]) as server:
        assert (cached, ask(server.ready())) == (0, (64, choices))
        wait_until(lambda: server.metric("guessed_tokens_total") > 0)
        server.workers()[0].kill()
        assert ask(server) == (64, choices)


def test_check_counts_a_draft_model_and_refuses_a_folder_without_prefix_caching(tmp_path, tiny_dir):
    def check(*options):
        flags = [word for option in options for word in ("-o", f"option.{option}")]
        done = subprocess.run([HEADRACE, "check", tiny_dir, *flags], capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    code, text = check(f"speculative_draft_model={save_model(tmp_path)}")
    assert (code, "Draft model" in text, "too much to save time" in text) == (0, True, True)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:20_000])
    code, text = check(f"speculative_draft_model={tmp_path}")
    assert (code, f"speculative_draft_model={tmp_path}" in text, "damaged" in text) == (1, True, True)
    assert (
        f"speculative_draft_model={GPT2}: the native backend does not run"
        in check(f"speculative_draft_model={GPT2}")[1]
    )
    code, text = check(f"prefix_cache_dir={tmp_path}", "enable_prefix_caching=false")
    assert (code > 0, "needs option.enable_prefix_caching" in text) == (True, True)
