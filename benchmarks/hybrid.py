"""`python -m benchmarks.hybrid PEER`: models with recurrent state or sliding windows, with random weights."""

import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoConfig

from benchmarks import load, report, servers
from benchmarks.peer import Peer
from benchmarks.racing import Row, race, ratio_row
from benchmarks.random_models import save_random_model
from headrace.client import workload
from headrace.client.openai_api import Client

QWEN3_5 = {  # 0.8B
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_GEMMA_3 = {  # 270M
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
_PEERS = {"int8": "Q8_0", "int4": "Q4_K_M"}
_TEMPLATE = "models/templates/Qwen3.5-4B.jinja"  # In the peer's source.
_HISTORY_WORDS, _LONG_CONTEXT = 1450, 16_000


def main() -> None:
    parser = report.race_parser(__spec__.name, __doc__, num_rounds=3)
    arguments = parser.parse_args()
    peer, rounds = Peer(arguments.peer), arguments.rounds
    qwen = save_random_model(servers.WORK_DIR / "qwen3_5", AutoConfig.for_model("qwen3_5_text", **QWEN3_5))
    races = [row for quantize in _PEERS for row in _race(quantize, qwen, peer, rounds)]
    savings = [*_resume(qwen, peer.source / _TEMPLATE, rounds), _window_memory()]
    text = report.table(["Output tokens a second", "Headrace", "llama.cpp", "Ratio"], races)
    report.publish("hybrid", f"{text}\n{report.table(['', 'Without', 'With', 'Ratio'], savings)}", arguments)


def _race(quantize: str, model_dir: Path, peer: Peer, rounds: int) -> Iterator[Row]:
    gguf = peer.convert(model_dir, _PEERS[quantize], "--no-mtp")
    with servers.headrace(model_dir, f"quantize={quantize}", "speculate=0") as ours:
        yield from race(f"{quantize} against {_PEERS[quantize]}", ours, peer, gguf, rounds)


def _resume(model_dir: Path, template: Path, rounds: int) -> Iterator[Row]:
    turns, chats = [], []
    with servers.headrace(model_dir, "quantize=int8", f"chat_template={template}") as server:
        for _ in range(rounds):
            opening = [_message("user", _HISTORY_WORDS)]
            answer = _message("assistant", 24) | {"reasoning_content": "The template drops this."}
            first = _first_token_seconds(server.port, opening)
            turns.append((first, _first_token_seconds(server.port, [*opening, answer, _message("user", 24)])))
            system = _message("system", _HISTORY_WORDS)
            first, _, third = (_first_token_seconds(server.port, [system, _message("user", 48)]) for _ in range(3))
            chats.append((first, third))
    yield ratio_row("Seconds to the first token: a chat's first turn, and its second", turns, 2)
    yield ratio_row("The same: the first chat under a system prompt, and the third", chats, 2)


def _window_memory() -> Row:
    config = AutoConfig.for_model("gemma3_text", **_GEMMA_3)
    with servers.headrace(save_random_model(servers.WORK_DIR / "gemma3", config), "quantize=int8") as server:
        load.complete(server.port, load.make_prompts(1, 256)[0], 1)  # Touches the buffers of a whole step.
        before = server.private_bytes()
        load.complete(server.port, load.make_prompts(1, _LONG_CONTEXT)[0], 1)
        held = server.private_bytes() - before
    every_token = _LONG_CONTEXT * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    name = f"Gemma 3: MB of KV cache for {_LONG_CONTEXT:,} tokens, in every layer and as held"
    return ratio_row(name, [(every_token / 1e6, held / 1e6)], 0)


def _message(role: str, num_words: int) -> dict[str, str]:
    words = " ".join(topics.values()).split()
    return {"role": role, "content": " ".join(random.choices(words, k=num_words))}


def _first_token_seconds(port: int, messages: list[dict[str, str]]) -> float:
    """Random weights may never give a token that has text, so the answer has only one, and is timed whole."""
    body = {"messages": messages, **workload.parameters(1)}
    answer = workload.send(Client(f"http://127.0.0.1:{port}"), "chat/completions", body)
    print(f"{answer.num_cached_tokens} of {answer.num_prompt_tokens} tokens cached", flush=True)
    return answer.seconds


if __name__ == "__main__":
    main()
