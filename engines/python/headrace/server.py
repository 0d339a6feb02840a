"""The whole server, driven from a script, a notebook or a test."""

import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from py4j.java_gateway import GatewayParameters, JavaGateway
from py4j.protocol import Py4JError

from headrace.contracts.errors import ConfigError, HeadraceError, InvalidRequestError
from headrace.contracts.settings import Settings, read_keywords
from headrace.launch.plan import GATEWAY_VARIABLE
from headrace.launch.precedence import SERVER_DECLARATIONS

log = logging.getLogger(__name__)

_COMMAND = [sys.executable, "-P", "-c", "from headrace.cli import app; app()", "serve", "--json-output"]
_STATES = {"PENDING": "LOADING", "Healthy": "READY", "Unhealthy": "RECOVERING"}


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: int
    state: str  # LOADING, READY or UNLOADING.
    num_requests: int
    pid: int | None  # None until the worker has loaded.
    node: str | None  # The node's address, on a Ray cluster.


@dataclass(frozen=True, slots=True)
class ModelStatus:
    name: str
    version: str | None
    state: str  # LOADING, READY, RECOVERING or FAILED.
    min_workers: int  # This and `max_workers` are per device.
    max_workers: int
    num_queued: int
    workers: tuple[WorkerStatus, ...]


class Server:
    """Runs from now until `close`, or until this process ends. Each keyword is a setting of config.properties.

    Threads may share an instance. The server's log goes to the logger `headrace.server`.
    """

    def __init__(self, *, port: int | None = None, **settings: Any) -> None:
        if (port or 0) not in range(65536):
            raise ConfigError(f"Server(): port={port!r}: expected a port")
        keywords = read_keywords(settings, "Server()", SERVER_DECLARATIONS)
        Settings(keywords, SERVER_DECLARATIONS).check()
        secret = secrets.token_hex(32)
        # Not as arguments, because any user can list a process's arguments.
        variables = {f"SERVING_{setting.key.upper()}": setting.value for setting in keywords} | {
            GATEWAY_VARIABLE: secret
        }
        self._process = subprocess.Popen(
            _COMMAND if port is None and "inference_address" in settings else [*_COMMAND, "--port", str(port or 0)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,  # Interrupting a notebook's cell must not stop the server.
        )
        started: Future[dict[str, Any]] = Future()
        threading.Thread(target=self._read_log, args=[started], name="headrace log", daemon=True).start()
        try:
            address = started.result()
        except BaseException:
            self._stop()
            raise
        self.url: str = address["url"]
        parameters = GatewayParameters(
            address["gateway_host"], address["gateway_port"], auto_convert=True, auth_token=secret
        )
        self._gateway = JavaGateway(gateway_parameters=parameters)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(
        self, model: str | os.PathLike[str], *, name: str | None = None, version: str | None = None, **options: Any
    ) -> ModelStatus:
        """Returns when the model can answer. A keyword is a model's setting, without its `option.`."""
        source, knows = os.fspath(model), Settings().knows
        given = {key if knows(key) and key != "engine" else f"option.{key}": value for key, value in options.items()}
        settings = {setting.key: setting.value for setting in read_keywords(given, "Server.load()")}
        source = str(Path(source).absolute()) if source and os.path.exists(source) else source  # noqa: PTH110
        path = self._call("load", source, name and str(name), version if version is None else str(version), settings)
        return self._describe(path)[-1]

    def scale(self, name: str, *, min_workers: int | None = None, max_workers: int | None = None) -> ModelStatus:
        """Returns when the new minimum is running. `name` may be NAME/VERSION."""
        if any(
            count is not None and not (isinstance(count, int) and count >= 0) for count in (min_workers, max_workers)
        ):
            raise InvalidRequestError("min_workers and max_workers must be whole numbers, from 0 up.")
        self._call("scale", str(name), {"min_worker": min_workers, "max_worker": max_workers})
        return self._describe(name)[0]

    def unload(self, name: str) -> None:
        """Waits up to 10 s for open requests, which are answered in any case. `name` may be NAME/VERSION."""
        self._call("unload", str(name))

    def models(self) -> list[ModelStatus]:
        return self._describe(None)

    def close(self) -> None:
        """Returns when the frontend and its workers are gone."""
        self._gateway.close()
        self._stop()

    def _stop(self) -> None:
        self._process.terminate()
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()

    def _describe(self, path: str | None) -> list[ModelStatus]:
        return [_model_status(model) for model in self._call("describe", path)]

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._process.poll() is not None:
            raise HeadraceError("The server has stopped.")
        try:
            answer = json.loads(getattr(self._gateway.entry_point, method)(*arguments))
        except Py4JError as error:
            raise HeadraceError(f"The server did not take the call: {str(error).splitlines()[0]}") from error
        if refusal := answer.get("refusal"):
            is_invalid_request = refusal in ("BAD_REQUEST", "CONFLICT", "UNAVAILABLE") or (
                refusal == "NO_MODEL" and method != "load"
            )
            raise (InvalidRequestError if is_invalid_request else ConfigError)(answer["message"])
        return answer["result"]

    def _read_log(self, started: Future[dict[str, Any]]) -> None:
        assert self._process.stdout
        last = "The server ended before it had started."
        with self._process.stdout as lines:
            for line in (raw.decode(errors="replace").rstrip() for raw in lines):
                fields = _fields_of(line)
                if "gateway_port" in fields and not started.done():
                    started.set_result(fields)
                    continue
                level = logging.getLevelNamesMapping().get(str(fields.pop("level", "")), logging.INFO)
                last = str(fields.pop("message", line))
                others = "".join(f" {key}={json.dumps(value)}" for key, value in fields.items() if key != "timestamp")
                log.log(level, "%s%s", last, others)
        if not started.done():
            started.set_exception(ConfigError(last.removeprefix("Error: ")))


def _fields_of(line: str) -> dict[str, Any]:
    """The fields of one of the server's log lines. A handler's printed output has none, even if it is JSON."""
    try:
        return dict(json.loads(line)) if line.startswith(('{"timestamp"', '{"gateway_')) else {}
    except ValueError:
        return {}


def _model_status(model: dict[str, Any]) -> ModelStatus:
    groups = model["workerGroups"]
    workers = tuple(
        WorkerStatus(int(worker["id"]), worker["status"], worker["requests"], worker["pid"], worker["node"])
        for group in groups
        for worker in group["workers"]
    )
    least, most = (groups[0]["minWorkers"], groups[0]["maxWorkers"]) if groups else (0, 0)
    state = _STATES.get(model["status"], model["status"])
    return ModelStatus(model["modelName"], model.get("version"), state, least, most, model["requestInQueue"], workers)
