"""`headrace check`: says what serving a model would do."""

import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.contracts.settings import DECLARATIONS, Settings
from headrace.launch import tgi
from headrace.launch.keys import read_api_keys
from headrace.launch.options import ConfigFile, Options, read_flags
from headrace.launch.output import as_text, exiting_on_error
from headrace.launch.plan import read_config
from headrace.launch.precedence import rank_settings
from headrace.sources.locations import without_secrets
from headrace.worker.logs import configure_log

if TYPE_CHECKING:
    from headrace.planning.check import Findings

_MAX_COLUMN = 44
_SECRET = re.compile(r"(?i)(keys?|token|secret|pass(word)?|\.env)$")


def check(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A directory, or whatever else `headrace serve` takes.")
    ],
    config_file: ConfigFile = None,
    options: Options = None,
    shows_all: Annotated[bool, typer.Option("--all", help="List the settings that keep their defaults too.")] = False,
) -> None:
    """Show a model's backend, settings, memory and faults, without loading its weights."""
    from headrace.planning.check import examine

    with exiting_on_error():
        ranked = rank_settings(
            read_config(config_file), read_flags(options, None, False), tgi.read_variables(), context.obj
        )
        read_api_keys(ranked.server)
    configure_log(as_text(without_secrets(model)), shows_progress=True)  # For downloads, and a cache that fails.
    logging.getLogger("headrace.backends").setLevel(logging.ERROR)  # The report has the KV cache's size already.
    findings = examine(model, ranked.defaults, ranked.overrides)
    _print(findings, [*_rows(findings.settings, shows_all), *_rows(ranked.server, False)])
    sys.exit(1 if findings.errors else 0)


def _rows(settings: Settings, shows_all: bool) -> list[tuple[str, str, str]]:
    rows = [
        (key, "(hidden)" if _SECRET.search(key) else without_secrets(setting.value), setting.source)
        for key, setting in settings.entries.items()
    ]
    unset = (declaration for declaration in DECLARATIONS if shows_all and declaration["key"] not in settings.entries)
    return sorted(rows) + [(declaration["key"], declaration.get("default", ""), "default") for declaration in unset]


def _print(findings: "Findings", settings: list[tuple[str, str, str]]) -> None:
    _print_columns([*findings.facts.items()])
    _print_columns([("SETTING", "VALUE", "FROM"), *settings] if settings else [])
    kinds = ("Note", None, findings.notes), ("Warning", "yellow", findings.warnings), ("Error", "red", findings.errors)
    for kind, colour, messages in kinds:
        for message in dict.fromkeys(messages):
            typer.secho(f"{kind}: {as_text(message)}", fg=colour)
    typer.secho("It would not load." if findings.errors else "Nothing was found that stops it loading.", bold=True)


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    cells = [[as_text(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [min(_MAX_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if cells:
        print()
