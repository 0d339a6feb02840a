"""Writes the results into the documentation."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from headrace.client.report import streams_name

STREAMS = (1, 16)
PAGE = Path("docs/performance.md")


@dataclass
class Contest:
    """One precision of Headrace, against the peer's nearest."""

    name: str
    quantize: str
    peer_precisions: tuple[str, ...]
    rates: dict[tuple[str, int], list[float]] = field(default_factory=dict)  # Rounds, by contestant and streams.
    first_token_seconds: float = 0.0
    private_bytes: int = 0

    @property
    def ours(self) -> str:
        return f"Headrace {self.name}"

    @property
    def engine_alone(self) -> str:
        return f"{self.ours}, engine alone"

    @property
    def peers(self) -> list[str]:
        return [f"llama.cpp {precision}" for precision in self.peer_precisions]

    def rate(self, contestant: str, streams: int) -> float:
        return median(self.rates[contestant, streams])

    def ratio(self, others: list[str], streams: int) -> float:
        """The median over rounds of our rate divided by the fastest other's. Pairing cancels the machine's drift."""
        other = max(others, key=lambda name: self.rate(name, streams))
        return median(a / b for a, b in zip(self.rates[self.ours, streams], self.rates[other, streams], strict=True))


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_row(*head), "|---" * len(head) + "|", *(_row(*row) for row in rows)]) + "\n"


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range if there is one."""
    low, middle, high = (f"{statistic(values):,.{digits}f}" for statistic in (min, median, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def race_table(contests: list[Contest], kl: dict[str, float], setting: str) -> str:
    counts, rows = sorted({streams for _, streams in contests[0].rates}), []
    for contest in contests:
        for name in (contest.ours, *contest.peers):
            rows.append([name, *(spread(contest.rates[name, count]) for count in counts), f"{kl[name]:.1e}"])
        rows.append(["**Ratio**", *(f"**{contest.ratio(contest.peers, count):.2f}**" for count in counts), ""])
    return f"{setting}\n\n" + table(
        ["Output tokens a second", *map(streams_name, counts), "Mean KL from float32"], rows
    )


def footprint_table(contests: list[Contest]) -> str:
    rows = []
    for streams in STREAMS:
        losses = (f"{1 - contest.ratio([contest.engine_alone], streams):.1%}" for contest in contests)
        rows.append([f"Throughput lost between engine and client, {streams_name(streams)}", *losses])
    rows.append(
        ["Command to first token, warm caches", *(f"{contest.first_token_seconds:.1f} s" for contest in contests)]
    )
    rows.append(["Private memory after 16 streams", *(f"{contest.private_bytes / 1e6:.0f} MB" for contest in contests)])
    return "\n" + table(["", *(contest.ours for contest in contests)], rows)


def parser(module: str, description: str | None, num_rounds: int) -> ArgumentParser:
    made = ArgumentParser(prog=f"python -m {module}", description=description)
    made.add_argument("--rounds", type=int, default=num_rounds)
    made.add_argument("--dry-run", action="store_true", help="print the results and leave the docs alone")
    return made


def race_parser(module: str, description: str | None, num_rounds: int) -> ArgumentParser:
    made = parser(module, description, num_rounds)
    made.add_argument("peer", type=Path, help="the llama-server binary, inside its source folder")
    return made


def publish(mark: str, text: str, arguments: Namespace) -> None:
    print(text)
    if not arguments.dry_run:
        PAGE.write_text(re.sub(f"(?s)(?<=<!-- {mark} -->\n).*(?=<!-- /{mark} -->)", lambda _: text, PAGE.read_text()))


def rewrite_row(page: Path, first_cell: str, last_cells: list[str]) -> None:
    def changed(row: re.Match[str]) -> str:
        return _row(*[cell.strip() for cell in row[0].split("|")[1:-1]][: -len(last_cells)], *last_cells)

    page.write_text(re.sub(rf"(?m)^\| {re.escape(first_cell)}.*", changed, page.read_text(), count=1))


def draw(title: str, rows: dict[str, list[str]]) -> None:
    """The headline chart. Each row of a table, with our rate, the peer's and their ratio, becomes a pair of bars."""
    figure = Figure(figsize=(9, 2), layout="constrained")
    figure.suptitle(title)
    for axes, (name, (_, *rates, ratio)) in zip(figure.subplots(1, len(rows), sharey=True), rows.items(), strict=True):
        medians = [float(rate.split()[0].replace(",", "")) for rate in rates]
        axes.bar_label(
            axes.barh(["Headrace", "llama.cpp"], medians, color=["#1f6f8b", "#b0b7bd"]), fmt="%.1f", padding=3
        )
        axes.set(title=f"{name}: {ratio.strip('*')} times", xlabel="Tokens a second", ylim=(1.6, -0.6))
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"
