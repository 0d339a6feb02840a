"""Shows what `headrace bench` measures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from headrace.client.workload import PERCENTILES
from headrace.launch.output import as_text

_COUNTS = {"requests": "Requests", "errors": "Failed"}
_RATES = {"output_tokens_per_second": "Output tokens a second", "requests_per_second": "Requests a second"}
_LATENCIES = {
    "time_to_first_token_ms": "Time to first token, ms",
    "time_between_tokens_ms": "Time between tokens, ms",
    "request_duration_ms": "Whole request, ms",
}


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=2)


def streams_name(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"


def print_table(results: Mapping[str, Any], to_stderr: bool) -> None:
    rounds = results["rounds"]
    columns = [Column(streams_name(result["streams"]), justify="right") for result in rounds]
    table = Table("", "", *columns, box=box.SIMPLE)
    for key, name in _COUNTS.items():
        table.add_row(name, "", *(f"{result[key]:,}" for result in rounds))
    for key, name in _RATES.items():
        table.add_row(name, "", *(_figure(result[key]) for result in rounds))
    for key, name in _LATENCIES.items():
        for number, cut in enumerate(f"p{percentile}" for percentile in PERCENTILES):
            figures = [_figure(result[key][cut]) if result[key] else "" for result in rounds]
            table.add_row("" if number else name, cut, *figures)
    console = Console(stderr=to_stderr, markup=False, emoji=False, highlight=False)
    console.print(f"\n{_title(results)}", table)


def draw_chart(results: Mapping[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    rounds = results["rounds"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    figure.suptitle(_title(results), parse_math=False)
    rate, *latencies = panels = figure.subplots(1, 3)
    names = [str(result["streams"]) for result in rounds]
    bars = rate.bar(names, [result["output_tokens_per_second"] for result in rounds], color="#1f6f8b")
    rate.bar_label(bars, fmt=_figure)
    rate.set_title(_RATES["output_tokens_per_second"])
    for axes, (key, name) in zip(latencies, _LATENCIES.items(), strict=False):
        for cut in (f"p{percentile}" for percentile in PERCENTILES):
            values = [result[key][cut] if result[key] else float("nan") for result in rounds]
            axes.plot(names, values, marker="o", label=cut)
        axes.set(title=name, ylim=(0, None))
        axes.legend(frameon=False)
    for axes in panels:
        axes.set_xlabel("Streams")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def _title(results: Mapping[str, Any]) -> str:
    return as_text(f"{results['model']} at {results['url']}")


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
