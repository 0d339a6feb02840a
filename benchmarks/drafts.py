"""`python -m benchmarks.drafts`: what a draft model gains on free prose, and what it costs a full batch."""

from collections.abc import Callable
from functools import partial

from transformers import AutoTokenizer

from benchmarks import load, report, servers
from benchmarks.racing import Row, ratio_row

_LARGE, _SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTIONS = (
    "Explain how a water mill works.",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before I adopt a dog?",
    "Why did the Roman Empire fall?",
)
_FULL_BATCH, _SHORT = 16, 32


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=3).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(model_dir := load.model_dir(_LARGE))
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    prose = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with (
        servers.headrace(model_dir, "quantize=int8", "speculate=0") as plain,
        servers.headrace(model_dir, "quantize=int8", f"speculative_draft_model={_SMALL}") as drafting,
    ):
        compare = partial(_compare, drafting, plain, arguments.rounds)
        rows = [
            compare("1 stream of greedy prose", lambda port: load.measure_throughput(port, prose, 1, temperature=0)),
            compare(f"{_FULL_BATCH} streams", _full_batch),
        ]
    report.publish(
        "drafts", report.table(["Output tokens a second", "With the draft model", "Without", "Ratio"], rows), arguments
    )


def _full_batch(port: int) -> float:
    return load.measure_throughput(port, load.make_prompts(_FULL_BATCH, _SHORT), _FULL_BATCH, 2 * _SHORT)


def _compare(
    drafting: servers.Server, plain: servers.Server, rounds: int, name: str, measure: Callable[[int], float]
) -> Row:
    """The order of the servers reverses each round."""
    rates = [{own: measure(own.port) for own in (drafting, plain)[:: (-1) ** number]} for number in range(rounds)]
    return ratio_row(name, [(own[drafting], own[plain]) for own in rates])


if __name__ == "__main__":
    main()
