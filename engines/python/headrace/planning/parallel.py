"""Decides a worker's tensor parallelism: how many ranks, each a process, make it up."""

from headrace.backends.catalog import BACKENDS
from headrace.checkpoints.files import read_config
from headrace.contracts.plan import Device
from headrace.contracts.settings import Settings
from headrace.kernels.gpu import uses_triton
from headrace.planning.machine import allowed_cpus
from headrace.planning.planner import ResolvedModel

_DEGREE = "option.tensor_parallel_degree"
_MAX_CPU_RANKS = 64


def handlers_ranks(settings: Settings, device: Device) -> int | None:
    """None if the handler was not written for tensor parallelism."""
    if (
        settings["engine"] not in ("mpi", "rubikon", "deepspeed", "fastertransformer")
        and not settings["option.mpi_mode"]
    ):
        return None
    return _requested_ranks(settings, device)


def backends_ranks(model: ResolvedModel, device: Device) -> int | None:
    """A degree in a file that names no backend was meant for another machine, so it applies only where it works."""
    backend, settings = model.backend, model.settings
    if backend == "native" and (device.ids or uses_triton("cpu")):
        count = len(device.ids) or _requested_ranks(settings, device)
    elif not BACKENDS[backend].shards:
        count = 1
    elif settings["option.engine"] != "auto":
        count = _requested_ranks(settings, device)
    else:
        config, asked = read_config(model.weights), _requested_ranks(settings, device)
        shards = backend == "deepspeed" and config.get("model_type") != "gpt2" and not config.get("is_encoder_decoder")
        count = asked if shards and (device.ids or asked <= allowed_cpus()) else 1
    if count == 1 and not device.ids and settings[_DEGREE] not in (None, "1") and backend != "transformers-neuronx":
        model.notes.info(f"{_DEGREE}={settings[_DEGREE]}: on the CPU, each copy of this model is one process")
    return count if count > 1 else None


def _requested_ranks(settings: Settings, device: Device) -> int:
    if settings[_DEGREE] is None:
        return 1
    count = len(device.ids) or (1 if settings[_DEGREE] == "max" else int(settings[_DEGREE]))
    if not device.ids and count > _MAX_CPU_RANKS:
        raise settings.error(_DEGREE, f"a CPU takes at most {_MAX_CPU_RANKS} ranks")
    return count
