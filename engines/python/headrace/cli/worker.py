"""`headrace worker`: runs one worker with no frontend."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting, Settings
from headrace.launch import tgi
from headrace.launch.options import JsonOutput, LoggerLevel, Options, read_flags
from headrace.launch.output import exiting_on_error
from headrace.launch.precedence import rank_settings
from headrace.planning.devices import count_gpus
from headrace.worker.logs import configure_log


def worker(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="What `headrace serve` takes.")],
    uds_path: Annotated[Path, typer.Option(metavar="PATH", help="The Unix socket to listen on.")],
    sharded: Annotated[
        bool, typer.Option("--sharded", help="Shard the model over WORLD_SIZE or NUM_SHARD ranks, or else every GPU.")
    ] = False,
    max_input_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in one prompt.")] = None,
    options: Options = None,
    logger_level: LoggerLevel = None,
    json_output: JsonOutput = False,
) -> None:
    """Run one worker alone, for a frontend that sets option.worker_address."""
    from headrace.planning.prepare import prepare
    from headrace.worker.protocol.frames import PROTOCOL_VERSION, Load
    from headrace.worker.remote.standalone import serve_alone

    flags = [*read_flags(options, logger_level, json_output), Setting("option.worker_address", "", "headrace worker")]
    if max_input_tokens:
        flags.append(Setting("option.max_input_tokens", str(max_input_tokens), "--max-input-tokens"))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    with exiting_on_error():
        ranked, name = rank_settings([], flags, tgi.read_variables(), context.obj), Path(model).resolve().name
        configure_log(name)
        sharding = _sharding(Settings([*ranked.defaults, *ranked.overrides])) if sharded else []
        plan, pool = prepare(model, [*sharding, *ranked.defaults], ranked.overrides, 1)
        serve_alone(Load(PROTOCOL_VERSION, name, None, plan, pool.devices[0], 1, 0), pool, uds_path)


def _sharding(settings: Settings) -> list[Setting]:
    if os.environ.get("RANK", "0") != "0":
        raise ConfigError("One `headrace worker --sharded` starts all the ranks. Run it once, with RANK unset or 0.")
    degree = Setting("option.tensor_parallel_degree", os.environ.pop("WORLD_SIZE", "max"), "--sharded")
    return [degree] if count_gpus(settings) else [degree, Setting("option.engine", "transformers", "--sharded")]
