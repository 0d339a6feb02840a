"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from headrace.contracts.settings import Setting
from headrace.worker.logs import JSON_VARIABLE

LoggerLevel = Annotated[
    str | None, typer.Option(metavar="LEVEL", help="Log from debug, info, warn or error up.", show_default="info")
]
JsonOutput = Annotated[bool, typer.Option("--json-output", help="Log a JSON object on each line.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config-file", "-f", metavar="FILE", help="The server's config.properties.")
]
ApiKey = Annotated[str | None, typer.Option(metavar="KEY", envvar="HEADRACE_API_KEY", help="The server's key.")]
ServedModel = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME", help="Which of the server's models.", show_default="its first language model"
    ),
]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="Set any key of docs/settings.md. Repeat it for more."),
]


def read_flags(options: list[str] | None, logger_level: str | None, json_output: bool) -> list[Setting]:
    flags = [Setting("logger_level", logger_level, "--logger-level")] if logger_level else []
    if json_output:
        os.environ[JSON_VARIABLE] = "true"  # Set now, so that an error in another flag is JSON too.
        flags.append(Setting("json_output", "true", "--json-output"))
    for option in options or []:
        key, equals, value = option.partition("=")
        if not equals:
            raise typer.BadParameter(f"expected KEY=VALUE, got {option!r}", param_hint="-o")
        flags.append(Setting(key.strip(), value, "command line"))
    return flags
