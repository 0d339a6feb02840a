"""Picks the backend for a model that generates text."""

import logging
from pathlib import Path

from headrace.backends.native.architecture import why_unsupported
from headrace.backends.weights import read_config
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)


def choose_backend(weights_dir: Path, settings: Settings, share: Share) -> LoadPlan:
    obstacle = why_unsupported(read_config(weights_dir), weights_dir)
    backend: str = settings["option.engine"]
    if backend == "native" and obstacle:
        raise settings.error("option.engine", f"{obstacle}; use transformers")
    if backend == "auto":
        backend = "transformers" if obstacle or share.device != "cpu" else "native"
    log.info("Backend %s, on %s", backend, "the CPU" if backend == "native" or share.device == "cpu" else "the GPU")
    return LoadPlan(str(weights_dir), backend, _quantizes(backend, settings), share)


def _quantizes(backend: str, settings: Settings) -> bool:
    if settings["option.quantize"] == "int8":
        if backend != "native":
            problem = f"only the native backend quantises, and this model runs on {backend}"
            raise settings.error("option.quantize", problem)
        return True
    if settings["option.quantize"] == "other" or settings["option.load_in_8bit"] or settings["option.dtype"] == "int8":
        nearest = "are quantised to int8" if backend == "native" else "stay as stored"
        log.info("The settings ask for another server's quantisation. Here the weights %s", nearest)
        return backend == "native"
    return False
