"""Loads a Hugging Face model into the service that its task calls for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from headrace import tasks
from headrace.backends import load_runner
from headrace.backends.catalog import BACKENDS
from headrace.contracts.extras import hide_optional_libraries
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings
from headrace.kernels.gpu import uses_triton
from headrace.planning.notes import Notes
from headrace.planning.planner import plan_load, resolve_model
from headrace.worker.context import WorkerContext
from headrace.worker.protocol.channel import Channel
from headrace.worker.services.formatting import Formatter, unformatted

if TYPE_CHECKING:  # These modules import Numba, which a handler does not need.
    from headrace.contracts.runner import Runner
    from headrace.worker.services.jobs import Jobs
    from headrace.worker.services.predictions import Predictions


class Service(Protocol):
    def accept(self, frame: Any) -> None:
        """Called by the thread that reads the socket."""
        ...

    def run(self, channel: Channel) -> NoReturn:
        """Sends Ready, then answers for ever. Called by the main thread."""
        ...


def built_in_service(context: WorkerContext, formatter: Formatter | None = None) -> Service:
    from headrace.worker.services.generation import GenerationService
    from headrace.worker.services.jobs import Jobs
    from headrace.worker.services.tasks import TaskService
    from headrace.worker.tensor_parallel.runner import LeadingRunner, following_service

    settings, ranks = context.settings, context.ranks
    if ranks and ranks.rank:
        plan = plan_load(resolve_model(context.model_dir, settings, Notes()), context.share)
        return following_service(plan.load, settings)
    load = partial(LeadingRunner, ranks=ranks) if ranks else load_runner
    model = load_model(context.model_dir, context.name, settings, context.share, formatter, formatter is None, load)
    if isinstance(model, Jobs):
        return GenerationService(model, settings["batch_size"])
    return TaskService(model, settings["batch_size"], settings["option.max_rolling_batch_size"], formatter is None)


def load_model(
    model_dir: Path | None,
    name: str,
    settings: Settings,
    share: Share,
    formatter: Formatter | None,
    is_repeatable: bool = False,
    load: "Callable[[LoadPlan, Settings], Runner]" = load_runner,
) -> "Jobs | Predictions":
    """`formatter` is None if this process runs no user code."""
    from headrace.loading import load_generator
    from headrace.worker.services.jobs import Jobs
    from headrace.worker.services.predictions import Predictions

    model = resolve_model(model_dir, settings, Notes())
    settings, name = model.settings, settings["option.served_model_name"] or name
    if not model.generates:
        plan = plan_load(model, share).load
        needs_pytorch = tasks.needs_pytorch(model, plan)
    else:
        needs_pytorch = BACKENDS[model.backend].needs_pytorch
    if not (needs_pytorch or uses_triton(share.device) or formatter or settings["option.trust_remote_code"]):
        hide_optional_libraries()
    if not model.generates:
        return Predictions(tasks.load_task(model, plan), name, formatter or unformatted)
    generator, identity = load_generator(model, share, load)
    generator.warm_up()
    return Jobs(generator, name, settings, formatter or unformatted, identity if is_repeatable else b"")
