"""Loads a decoder into the onnxruntime backend, exporting it first if there is no ONNX file."""

import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from headrace.backends import sizing
from headrace.backends.onnx.decoder import Decoder
from headrace.backends.onnx.runner import OnnxRunner
from headrace.backends.onnx.session import open_session
from headrace.checkpoints.files import find_onnx
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder
from headrace.storage.stamps import stamp

log = logging.getLogger(__name__)

_EXPORTER = Path(__file__).with_name("export.py")


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = AutoConfig.from_pretrained(plan.weights, trust_remote_code=settings["option.trust_remote_code"])
    max_model_len = sizing.context_length(config, settings)
    tokenizer = load_tokenizer(plan.weights, config, settings)
    file = find_onnx(Path(plan.weights), settings)
    if file and plan.quantize:
        log.info("%s keeps the precision that it was exported in", file)
    flags = ["--int8"] * bool(plan.quantize) + ["--trust-remote-code"] * settings["option.trust_remote_code"]
    decoder = Decoder(open_session(file or exported(Path(plan.weights), flags), plan.share), config)
    if decoder.fixed_length:
        max_model_len = min(max_model_len, decoder.fixed_length + 1)
    # Every row may be padded to the longest, and a step holds both the old past and the new.
    capabilities = sizing.affordable_slots(plan.share, settings, max_model_len, 2 * decoder.token_bytes())
    return OnnxRunner(decoder, tokenizer, replace(capabilities, chunks_prefill=decoder.chunks_prefill))


def exported(weights: Path, flags: list[str]) -> Path:
    """Exports in a subprocess, so that the worker is not left holding PyTorch and a copy of the weights."""

    def export(folder: Path) -> None:
        log.info("Exporting the model to ONNX, which takes minutes. The result is cached")
        command = [
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.export",
            str(weights),
            str(folder / "model.onnx"),
            *flags,
        ]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if result.returncode:
            ending = result.stdout.decode(errors="replace").strip().splitlines()[-12:]
            raise ConfigError("\n  ".join([f"{weights}: the export to ONNX failed:", *ending]))

    files = [file for file in weights.iterdir() if file.suffix in (".safetensors", ".bin", ".json", ".py")]
    return (
        cached_folder(cache_dir("onnx"), (sorted(map(stamp, files)), flags, _EXPORTER.read_bytes()), export)
        / "model.onnx"
    )
