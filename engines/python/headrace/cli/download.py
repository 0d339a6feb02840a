"""`headrace download-weights`: fetches and prepares a model, so that it can be served offline."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from headrace.checkpoints.files import MERGED, is_adapter
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting, Settings
from headrace.launch import tgi
from headrace.launch.options import JsonOutput, LoggerLevel, read_flags
from headrace.launch.output import exiting_on_error
from headrace.launch.precedence import rank_settings
from headrace.sources.hub import download
from headrace.sources.model_dir import open_model
from headrace.sources.weights import find_weights
from headrace.worker.logs import configure_log

log = logging.getLogger(__name__)


class Extension(StrEnum):
    SAFETENSORS = ".safetensors"
    BIN = ".bin"
    ONNX = ".onnx"


def download_weights(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, ORG/REPO/FILE.gguf, or a folder.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    extension: Annotated[Extension, typer.Option(help="The form of weights to prefer.")] = Extension.SAFETENSORS,
    auto_convert: Annotated[
        bool | None, typer.Option(help="Rewrite .bin weights as safetensors.", show_default="unless --extension .bin")
    ] = None,
    merge_lora: Annotated[
        bool, typer.Option("--merge-lora", help="Add an adapter to its base model, so that it serves as a model.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Fetch the model's code too, and run it for a merge.")
    ] = False,
    logger_level: LoggerLevel = None,
    json_output: JsonOutput = False,
) -> None:
    """Download a model, so that it can be served offline."""
    with exiting_on_error():
        rank_settings([], read_flags(None, logger_level, json_output), tgi.read_variables(), {})
        configure_log(model, shows_progress=True)
        converts = extension is not Extension.BIN if auto_convert is None else auto_convert
        place, settings = _fetch(model, revision, extension, trust_remote_code, converts)
        if is_adapter(place):
            base = _fetch(*_base_of(place), extension, trust_remote_code, converts)[0]
            if merge_lora:
                from headrace.backends.transformers.merging import merge_adapter

                log.info("Merging the adapter with a copy of %s", base)
                merge_adapter(place, base, place / MERGED, settings)
                place /= MERGED
        elif merge_lora:
            log.warning("This is not an adapter, so there is nothing to merge")
        log.info("The weights are in %s", place)


def _fetch(
    model: str, revision: str | None, extension: Extension, trusts: bool, converts: bool
) -> tuple[Path, Settings]:
    engine = "onnxruntime" if extension is Extension.ONNX else None
    values = {"revision": revision, "trust_remote_code": "true" if trusts else None, "engine": engine}
    flags = [Setting(f"option.{key}", value, "command line") for key, value in values.items() if value]
    settings = Settings([Setting("option.model_id", model, "command line"), *flags])
    if ((place := Path(model).expanduser()) / "serving.properties").is_file():
        _, settings = open_model(model, [], flags)
        model = settings["option.model_id"] or "."
        place /= Path(model).expanduser()
    if not place.exists():
        log.info("Downloading %s", model)
        place = download(model.removeprefix("hf:"), settings, prefers_pickles=extension is Extension.BIN)
    if not is_adapter(place):
        place = find_weights(place, settings.with_value("option.model_id", ""))
    if extension is not Extension.SAFETENSORS and not any(place.rglob(f"*{extension}")):
        log.warning("There are no %s weights, so another form was taken", extension.value)
    pickles = [*place.glob("pytorch_model*.bin"), *place.glob("adapter_model.bin")]
    if converts and pickles and not any(place.glob("*.safetensors")):
        from headrace.checkpoints.conversion import convert_pickles

        log.info("Converting %s to safetensors", ", ".join(file.name for file in pickles))
        convert_pickles(pickles, place)
    return place, settings


def _base_of(adapter: Path) -> tuple[str, str | None]:
    from headrace.checkpoints.lora import read_adapter_config

    config = read_adapter_config(adapter)
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise ConfigError(f"{adapter}: adapter_config.json has no base_model_name_or_path")
    return base, config.get("revision")
