"""`headrace bench`: measures any server that speaks OpenAI's API."""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.client import workload
from headrace.client.openai_api import Client
from headrace.contracts.errors import ConfigError
from headrace.contracts.extras import needs
from headrace.launch.options import ApiKey, ServedModel
from headrace.launch.output import as_text, exiting_on_error, warn

_MAX_STREAMS = 4096
_REQUESTS_PER_STREAM = 4
_INTERRUPTED = 130
_CHART_FORMATS = (".png", ".svg", ".pdf")


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://localhost:8080.")],
    model: ServedModel = None,
    streams: Annotated[
        str, typer.Option(metavar="N,N...", help="Requests at a time. Each number is a round.")
    ] = "1,4,16",
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000,
            help="Requests in each round, and at least one for each stream.",
            show_default="4 for each stream",
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1_000_000, help="Random words in a prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens in an answer.")] = 128,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions, not /v1/completions.")] = False,
    ignore_eos: Annotated[bool, typer.Option(help="Send ignore_eos, so that every answer has its full length.")] = True,
    api_key: ApiKey = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results there. - is the standard output.")
    ] = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results, as .png, .svg or .pdf.")] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-style server."""
    from headrace.client import report as bench_report

    counts, route = _read_streams(streams), "chat/completions" if chat else "completions"
    with exiting_on_error():
        _check_outputs(json_file, chart)
        client = Client(url, api_key)
        fields = {"model": model or client.first_model(), **workload.parameters(output_tokens, ignore_eos)}

        def body() -> dict[str, Any]:
            text = workload.random_text(prompt_tokens)
            return fields | ({"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text})

        workload.send(client, route, body())  # A warm-up. If the server refuses it, the run ends here.
        rounds = []
        with suppress(KeyboardInterrupt), bench_report.progress_bar() as progress:
            for count in counts:
                bodies = [body() for _ in range(max(count, requests or _REQUESTS_PER_STREAM * count))]
                task = progress.add_task(bench_report.streams_name(count), total=len(bodies))
                rounds.append(workload.run(client, route, bodies, count, partial(progress.advance, task)))
        if not rounds:
            sys.exit(_INTERRUPTED)
        results = {"url": client.label, "model": fields["model"], "rounds": [result.summary() for result in rounds]}
        _write(results, json_file, chart)
    errors = Counter(error for result in rounds for error in result.errors)
    for message, count in errors.most_common(3):
        warn(f"{count} failed: {as_text(message)}")
    sys.exit(_INTERRUPTED if len(rounds) < len(counts) else 1 if errors else 0)


def _read_streams(text: str) -> list[int]:
    words = re.findall(r"[^,\s]+", text)
    if not words or not all(re.fullmatch(r"[0-9]{1,4}", word) and 0 < int(word) <= _MAX_STREAMS for word in words):
        raise typer.BadParameter(f"expected numbers from 1 to {_MAX_STREAMS}, such as 1,4,16", param_hint="--streams")
    return [*dict.fromkeys(map(int, words))]


def _check_outputs(json_file: Path | None, chart: Path | None) -> None:
    """Refuses bad output files before the run, which may be long."""
    for file in filter(None, (json_file, chart)):
        if file.is_dir() or not file.parent.is_dir():
            raise ConfigError(f"{file}: expected a file in a folder that exists")
    if chart and chart.suffix.lower() not in _CHART_FORMATS:
        raise ConfigError(f"{chart}: expected a name that ends in {', '.join(_CHART_FORMATS)}")
    if chart and not find_spec("matplotlib"):
        raise ConfigError(f"--chart {needs('chart')}")


def _write(results: dict[str, Any], json_file: Path | None, chart: Path | None) -> None:
    from headrace.client import report as bench_report

    text, is_piped = json.dumps(results, indent=2) + "\n", json_file == Path("-")
    bench_report.print_table(results, to_stderr=is_piped)
    try:
        if is_piped:
            sys.stdout.write(text)
        elif json_file:
            json_file.write_text(text)
        if chart:
            bench_report.draw_chart(results, chart)
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot be written: {error.strerror}") from error
