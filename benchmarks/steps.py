"""`python -m benchmarks.steps`: where a step's time goes, and how near it comes to the machine's limits."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import limits, load, report
from benchmarks.in_process import InProcess
from headrace.contracts.runner import Chunk
from headrace.kernels.cpu.formats import GROUP
from headrace.kernels.cpu.program import Counts, Program

_KINDS = {
    "Matmuls": ("linear_task", "gated_linear_task"),
    "Attention": ("attention_task",),
    "Norms, RoPE": ("norm_task", "angles_task", "rope_task"),
}
_CONTEXT = load.NUM_PROMPT_TOKENS + load.NUM_NEW_TOKENS // 2
_PROMPT = list(range(100, 356))
_CASES = {
    "1 stream": [Chunk([5], _CONTEXT - 1, range(8), 1)],
    "16 streams": [Chunk([5], _CONTEXT - 1, range(8 * n, 8 * n + 8), 1) for n in range(16)],
    "256 prompt tokens": [Chunk(_PROMPT, 0, range(8), 0)],
    "The same, after 3,840": [Chunk(_PROMPT, 3840, range(128), 0)],
}


def main() -> None:
    arguments = report.parser(__spec__.name, __doc__, num_rounds=9).parse_args()
    splits, shares, serials = [], [], []
    for name, quantize in load.PRECISIONS.items():
        engine = InProcess(load.model_dir(), quantize)
        for number in range(16):
            _run(engine.runner, [Chunk(_PROMPT, 0, range(8 * number, 8 * number + 8), 0)])
        splits += [[f"{name}, {case}", *_split(engine, batch, arguments.rounds)] for case, batch in _CASES.items()]
        shares.append([name, *_shares(engine, arguments.rounds)])
        serials.append([name, *_serial(engine, arguments.rounds)])
    text = report.table(["Milliseconds", "The model's step", *_KINDS, "Sampling"], splits) + "\n"
    head = ["", "One stream reads, GB/s", "A plain loop reads", "Share", "Prefill matmuls, GMAC/s", "Peak", "Share"]
    report.publish("steps", text + report.table(head, shares), arguments)
    head = ["One stream", "A step, ms", "Python, ms", "Operations of one task, ms", "Serial share", "Barriers"]
    report.publish("serial", report.table(head, serials), arguments)


def _run(runner: Any, batch: list[Chunk]) -> None:
    deque(runner.run(batch), maxlen=0)


def _only(runner: Any, batch: list[Chunk], tasks: tuple[str, ...]) -> Callable[[], None]:
    """Returns a function that runs only the step's operations of these kinds."""
    whole = runner.whole if batch[0].num_logits else runner.body
    chosen = [operation for operation in whole.operations if operation.task[0].__name__.partition("-")[0] in tasks]
    return partial(runner.run_program, Program(chosen, whole.threads), batch)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _split(engine: InProcess, batch: list[Chunk], num_rounds: int) -> list[str]:
    works: list[Any] = [
        partial(_run, engine.runner, batch),
        *(_only(engine.runner, batch, tasks) for tasks in _KINDS.values()),
    ]
    works += [engine.sampling(len(batch))] if batch[0].num_logits else []
    rounds = [[_seconds(work) for work in works] for _ in range(num_rounds)]
    return [*(f"{1000 * median(times):,.1f}" for times in zip(*rounds, strict=True)), ""][: len(_KINDS) + 2]


def _shares(engine: InProcess, num_rounds: int) -> list[str]:
    """Decode bandwidth, over whole steps with sampling, and prefill matmul rate, each against the machine's limit."""
    weights: Any = engine.runner.weights
    read, multiply = limits.reader(weights.num_bytes), limits.multiplier(weights.input_format)
    matmuls = _only(engine.runner, _CASES["256 prompt tokens"], _KINDS["Matmuls"])
    matrices = weights.block_matrices[:-3]  # The last layer stops at its keys and values.
    num_macs = len(_PROMPT) * GROUP * GROUP * sum(matrix.num_panels * matrix.num_groups for matrix in matrices)
    reading = [(weights.num_bytes / engine.step_seconds(), median(read() for _ in range(9))) for _ in range(num_rounds)]
    computing = [(num_macs / _seconds(matmuls), median(multiply() for _ in range(5))) for _ in range(num_rounds)]
    cells = []
    for pairs, digits in ((reading, 1), (computing, 0)):
        cells += [f"{median(series) / 1e9:.{digits}f}" for series in zip(*pairs, strict=True)]
        cells.append(f"**{median(ours / limit for ours, limit in pairs):.0%}**")
    return cells


def _serial(engine: InProcess, num_rounds: int) -> list[str]:
    """What more cores would not shorten: the time outside the kernels, and the operations that one thread does."""
    whole, batch, in_kernels = engine.runner.whole, _CASES["1 stream"], []
    work = whole.threads.work
    with patch.object(whole.threads, "work", lambda *job: in_kernels.append(_seconds(partial(work, *job)))):
        pairs = [(engine.step_seconds(32), sum(in_kernels[-32:]) / 32) for _ in range(num_rounds)]
    step, python = median(pair[0] for pair in pairs), median(a - b for a, b in pairs)
    single = Program([own for own in whole.operations if own.num_tasks == 1], whole.threads)
    engine.runner.run_program(single, batch)
    alone = median(_seconds(partial(single.run, Counts(1))) for _ in range(num_rounds))
    cells = [f"{1000 * seconds:.2f}" for seconds in (step, python, alone)]
    return [*cells, f"**{(python + alone) / step:.1%}**", str(len(whole.operations))]


if __name__ == "__main__":
    main()
