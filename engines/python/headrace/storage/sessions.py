"""SageMaker's sticky sessions. Each is a folder, so all workers see it, and it outlives a crash."""

import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.storage.cache_files import cache_dir

MAX_SESSIONS = 10_000

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_END = ".ends"  # A file with the Unix time at which the session expires.
_SWEEP_SECONDS = 60


class Sessions:
    def __init__(self, settings: Settings) -> None:
        self.folder = Path(settings["option.sessions_path"] or cache_dir("sessions")).expanduser().absolute()
        self._seconds: int = settings["option.sessions_expiration"]
        self._num_open, self._next_sweep = 0, 0.0

    def open(self) -> str:
        """Returns the new session's id."""
        if time.time() >= self._next_sweep:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._num_open = sum(map(self.is_open, [path.name for path in self.folder.iterdir()]))
            self._next_sweep = time.time() + _SWEEP_SECONDS
        if self._num_open >= MAX_SESSIONS:
            raise InvalidRequestError(f"{MAX_SESSIONS} sessions are open, which is the limit. Close some.")
        self._num_open += 1
        (folder := self.folder / str(uuid.uuid4())).mkdir(mode=0o700, parents=True)
        (folder / _END).write_text(str(time.time() + self._seconds))
        return folder.name

    def ends_at(self, session_id: str) -> float | None:
        with suppress(OSError, ValueError):
            return float((self.folder / session_id / _END).read_text()) if _ID.fullmatch(session_id) else None
        return None

    def is_open(self, session_id: str) -> bool:
        """Deletes it if it has expired."""
        if (end := self.ends_at(session_id)) and end < time.time():
            self.close(session_id)
        return bool(self.ends_at(session_id))

    def close(self, session_id: str) -> bool:
        """False if there was no such session."""
        if exists := self.ends_at(session_id) is not None:
            shutil.rmtree(self.folder / session_id, ignore_errors=True)
            self._num_open -= 1
        return exists
