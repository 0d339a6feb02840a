"""`python -m benchmarks.restart`: what the prefix cache on disk saves after a restart, and what writing it costs."""

import tempfile
from contextlib import AbstractContextManager

from benchmarks import load, report, servers
from benchmarks.racing import Row, ratio_row
from benchmarks.turns import mean_loss, take_turns

_LONG, _NUM_STREAMS = 4000, 16


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=5).parse_args()
    servers.WORK_DIR.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=servers.WORK_DIR.absolute()) as folder:
        rows = [_restart(folder), _writing(folder, arguments.rounds)]
    report.publish("restart", report.table(["", "With the disk", "Without", "Ratio"], rows), arguments)


def _serve(*options: str) -> AbstractContextManager[servers.Server]:
    return servers.headrace(load.model_dir(), "quantize=int8", "speculate=0", *options)


def _restart(folder: str) -> Row:
    (prompt,), answers = load.make_prompts(1, _LONG), []
    for _ in range(2):
        with _serve(f"prefix_cache_dir={folder}") as server:
            answers.append(load.complete(server.port, prompt, 64, seed=1))
    cold, restored = answers
    name = f"Prompt tokens a second, to the first token after {_LONG:,}"
    return ratio_row(name, [(_LONG / restored.times[0], _LONG / cold.times[0])], 0)


def _writing(folder: str, rounds: int) -> Row:
    with _serve(f"prefix_cache_dir={folder}") as writing, _serve() as plain:
        _, *seconds = (take_turns([plain, writing], _NUM_STREAMS) for _ in range(rounds + 1))  # One warms the JVMs up.
    rates = [[_NUM_STREAMS * load.NUM_NEW_TOKENS / own for own in pair] for pair in seconds]
    without, with_disk = (report.spread(series) for series in zip(*rates, strict=True))
    name = f"Output tokens a second of {_NUM_STREAMS} streams with new prompts"
    return [name, with_disk, without, f"A loss of {mean_loss(rates)}"]


if __name__ == "__main__":
    main()
