"""`python -m benchmarks.savings`: what the prefix cache, speculation, pruning and cached weights save."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks import load, report, servers
from benchmarks.servers import Server
from headrace.client.workload import TEMPERATURE

_HISTORY_TOKENS, _TURN_TOKENS = 2000, 32
_TEXT = " ".join(topics["objects"].split()[:220])
_TASKS = {
    "rewriting a text": f"Copy this text exactly, but write 'item' in place of 'object'.\n\n{_TEXT}",
    "writing a story": "Write a long story about a miller whose river runs dry.",
}
Row = list[str]


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=5).parse_args()
    model_dir, rounds = load.model_dir(), arguments.rounds
    with (
        servers.headrace(model_dir, "quantize=int8", "speculate=0") as plain,
        servers.headrace(model_dir, "quantize=int8") as speculating,
        servers.headrace(_pruned(model_dir), "quantize=int8", "speculate=0") as pruned,
    ):
        turns = [_two_turns(plain) for _ in range(rounds)]
        rows = [_row("Seconds to a conversation's first token: first turn, second turn", turns, 2, is_time=True)]
        rows += _speculation(model_dir, plain, speculating, rounds)
        prompts = [load.make_prompts(1)[0] for _ in range(3 * rounds)]
        rates = _in_turns([partial(_decoding_rate, prompt=token_ids) for token_ids in prompts], plain, pruned)
        rows.append(_row("Tokens a second: dense, half pruned", rates, 1))
    restarts = [_replacement_seconds(model_dir) for _ in range(rounds)]
    rows.append(["Seconds from killing the worker to the next first token", "", report.spread(restarts, 2), ""])
    report.publish("savings", report.table(["One stream, int8", "Without", "With", "Gain"], rows), arguments)


def _row(name: str, pairs: list[tuple[float, float]], digits: int, is_time: bool = False) -> Row:
    gains = [before / after if is_time else after / before for before, after in pairs]
    return [name, *(report.spread(series, digits) for series in zip(*pairs, strict=True)), report.spread(gains, 2)]


def _in_turns(measures: list[Callable[[Server], float]], first: Server, second: Server) -> list[tuple[float, float]]:
    pairs = []
    for number, measure in enumerate(measures):
        results = {server: measure(server) for server in ((second, first) if number % 2 else (first, second))}
        pairs.append((results[first], results[second]))
    return pairs


def _decoding_rate(server: Server, prompt: list[int], num_tokens: int = load.NUM_NEW_TOKENS, **options: float) -> float:
    times = load.complete(server.port, prompt, num_tokens, **options).times
    return (num_tokens - 1) / (times[-1] - times[0])


def _two_turns(server: Server) -> tuple[float, float]:
    (history,), (turn,) = (load.make_prompts(1, length) for length in (_HISTORY_TOKENS, _TURN_TOKENS))
    first = load.complete(server.port, history, _TURN_TOKENS, return_token_ids=True)
    return first.times[0], load.complete(server.port, history + first.token_ids + turn, 1).times[0]


def _speculation(model_dir: Path, plain: Server, speculating: Server, rounds: int) -> Iterator[Row]:
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    for (name, task), temperature in zip(_TASKS.items(), (0, TEMPERATURE), strict=True):
        messages = [{"role": "user", "content": task}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        measure = partial(_decoding_rate, prompt=prompt, num_tokens=200, temperature=temperature)
        measures: list[Callable[[Server], float]] = [partial(measure, seed=number) for number in range(3 * rounds)]
        yield _row(f"Tokens a second with speculation, {name}", _in_turns(measures, plain, speculating), 1)


def _pruned(model_dir: Path) -> Path:
    """Magnitude pruning: zeroes the smaller half of each output's weights in every layer, with no retraining."""
    folder = servers.WORK_DIR / "pruned"
    if not (file := folder / "model.safetensors").exists():
        shutil.copytree(model_dir, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        tensors = load_file(model_dir / file.name)
        for weight in (tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")):
            weight.scatter_(1, weight.abs().argsort(1)[:, : weight.shape[1] // 2], 0)
        save_file(tensors, file)
    return folder


def _replacement_seconds(model_dir: Path) -> float:
    """Uses a fresh server, because a server whose workers keep dying backs off before it starts another."""
    with servers.headrace(model_dir, "quantize=int8") as server:
        start = time.perf_counter()
        server.worker().kill()
        load.complete(server.port, [100, 101, 102], 1)
        return time.perf_counter() - start


if __name__ == "__main__":
    main()
