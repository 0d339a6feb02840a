"""A proxy that the frontend starts in place of a worker, to run the real worker on a Ray cluster."""

import logging
import math
import os
import re
import socket
import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from headrace.contracts.errors import ConfigError
from headrace.contracts.extras import needs
from headrace.contracts.settings import Setting, Settings
from headrace.planning.devices import choose_devices
from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import PROTOCOL_VERSION, ChangeAdapter, Load, LoadFailed, Prepare, Prepared, Work

if TYPE_CHECKING:
    from headrace.worker.remote.ray_node import RemoteNode

log = logging.getLogger(__name__)

_KEY = "option.ray_address"
_ADDRESS = re.compile(r"auto|\[?([\w.:-]+?)\]?:([0-9]{1,5})")
_CONNECT_SECONDS = 10


def place(frontend: Channel, load: Load) -> None:
    """Returns when either side disconnects. The frontend supervises this process like any other worker."""
    settings = Settings(load.plan.settings, are_tidy=True)
    _join(settings)
    import ray

    from headrace.worker.remote.ray_node import RemoteNode

    nodes = {entry["NodeID"]: entry["Resources"] for entry in ray.nodes() if entry["Alive"]}
    num_cpus, num_gpus = reservation([*nodes.values()], settings)
    able = [key for key, has in nodes.items() if has.get("CPU", 0) >= num_cpus and has.get("GPU", 0) >= num_gpus]
    # A model's workers go round-robin over the nodes, starting at a node that the model's name picks.
    turn, num_nodes = zlib.crc32(load.model_name.encode()) + load.place, len(able) or 1
    try:
        node = RemoteNode(num_cpus, num_gpus, sorted(able)[turn % num_nodes] if able else None)
        prepared = _prepare(node, load, settings, num_gpus)
        if isinstance(prepared, LoadFailed):
            frontend.send([LoadFailed(f"On {node.address}: {prepared.message}", prepared.cause)])
            return
        worker = node.start(prepared.pool.python, prepared.pool.environment)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise settings.error(_KEY, f"the node failed; it needs this release of Headrace installed: {cause}") from error
    worker.send([_on_node(load, prepared, node, num_nodes)])
    threading.Thread(target=worker.copy_to, args=[frontend], daemon=True).start()
    while frame := frontend.read(Work):
        worker.send([_with_adapter_shipped(frame, node, Path(load.plan.model_dir or ""))])


def reservation(nodes: Sequence[Mapping[str, float]], settings: Settings) -> tuple[int, int]:
    """The CPUs and GPUs to reserve for all of a worker's ranks. The default of one CPU leaves room for a reload."""
    gpus_of_node = int(min((node["GPU"] for node in nodes if node.get("GPU")), default=0))
    num_gpus = len(choose_devices(settings, gpus_of_node, prefers_all=False)[0].ids)
    degree = settings["option.tensor_parallel_degree"] or ""
    num_ranks = num_gpus or (int(degree) if degree.isdecimal() else 1)
    return (settings["option.num_cores"] or 0) * num_ranks or 1, num_gpus


def _on_node(load: Load, prepared: Prepared, node: "RemoteNode", num_nodes: int) -> Load:
    """Rewrites the Load so that the node's cores and memory are divided among the workers placed on that node."""
    count, plan = math.ceil(load.num_workers / num_nodes), prepared.plan
    threads = Setting("option.num_cores", str(max(1, node.num_cpus // count // (plan.num_ranks or 1))), "--ray-address")
    plan = replace(plan, settings=[threads, *plan.settings], memory_bytes=max(plan.memory_bytes, node.memory_bytes))
    device, place = prepared.pool.devices[0], load.place // num_nodes
    return msgspec.structs.replace(load, plan=plan, device=device, num_workers=count, place=place)


def _join(settings: Settings) -> None:
    """Joins a cluster, and never starts one. Tests the address first, because Ray retries a wrong one for minutes."""
    address = settings[_KEY]
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts[2] or 0) > 65535:
        raise settings.error(_KEY, "expected HOST:PORT or auto")
    if not find_spec("ray"):
        raise settings.error(_KEY, f"that {needs('ray')}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        if parts[1]:
            socket.create_connection((parts[1], int(parts[2])), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise settings.error(_KEY, f"cannot join a Ray cluster there: {error}") from error


def _prepare(node: "RemoteNode", load: Load, settings: Settings, num_gpus: int) -> Prepared | LoadFailed:
    """The node reads serving.properties again, and does its own downloads from the Hub."""
    model_dir, model_id = load.plan.model_dir, settings["option.model_id"] or ""
    weights = Path(model_dir or "", Path(model_id).expanduser()).absolute()
    # Ray shows the node only the GPUs that it has reserved, and the frontend registers the adapters.
    changes = {_KEY: "", "load_on_devices": "*" if num_gpus else "cpu", "option.lora_adapters": ""}
    if model_id and weights.exists():
        is_inside = model_dir and Path(os.path.normpath(weights)).is_relative_to(model_dir)
        model_id = changes["option.model_id"] = os.path.relpath(weights, model_dir) if is_inside else node.ship(weights)
    own_file = str(Path(model_dir or "", "serving.properties"))
    overrides = [entry for entry in settings.entries.values() if entry.source != own_file]
    overrides += [Setting(key, value, "--ray-address") for key, value in changes.items()]
    source = node.ship(Path(model_dir)) if model_dir else model_id
    step = node.start(node.python, {})
    step.send([Prepare(PROTOCOL_VERSION, load.model_name, source, [], overrides, load.plan.num_models)])
    if not (answer := step.read(Prepared | LoadFailed)):
        raise ConfigError(f"The step that prepares the model on {node.address} ended without an answer.")
    assert isinstance(answer, Prepared | LoadFailed)
    return answer


def _with_adapter_shipped(frame: Work, node: "RemoteNode", model_dir: Path) -> Work:
    if not isinstance(frame, ChangeAdapter) or frame.action == "UNREGISTER" or not frame.src:
        return frame
    if not os.path.exists(folder := model_dir / os.path.expanduser(frame.src)):  # noqa: PTH110, PTH111  These never raise.
        return frame
    from ray.exceptions import RayError

    try:
        return msgspec.structs.replace(frame, src=node.ship(folder))
    except (OSError, RayError) as error:
        log.warning("Sending to %s failed: %s", node.address, error)
        return frame  # The worker refuses the adapter that it cannot find.
