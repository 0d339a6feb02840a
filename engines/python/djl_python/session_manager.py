"""State that a handler keeps for a sticky session."""

import pickle
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from djl_python.hosting.properties import settings_of
from headrace.storage.sessions import Sessions


class Session:
    def __init__(self, session_id: str, sessions: Sessions) -> None:
        self.session_id = session_id
        self.files_path = str(sessions.folder / session_id)
        self._sessions = sessions

    def put(self, key: str, value: Any) -> None:
        unfinished = Path(self.files_path, f".{secrets.token_hex(8)}")  # Another worker may be reading.
        unfinished.write_bytes(pickle.dumps(value))
        unfinished.replace(self._file(key))

    def get(self, key: str, d: Any = None) -> Any:
        if key == ".expiration_time":
            return self._sessions.ends_at(self.session_id)
        return pickle.loads(file.read_bytes()) if (file := self._file(key)).exists() else d

    def get_as_numpy(self, key: str, shape: Any, dtype: Any = np.float32, create: bool = False) -> Any:
        """An array whose changes go to the session's file."""
        return np.memmap(self._file(key), dtype, "w+" if create else "r+", shape=shape)

    def remove(self) -> bool:
        return self._sessions.close(self.session_id)

    def _file(self, key: str) -> Path:
        return Path(self.files_path, "key-" + quote(key, safe=""))


class SessionManager:
    def __init__(self, properties: Mapping[str, Any]) -> None:
        if properties.get("sessions_s3url"):
            raise ValueError("option.sessions_s3url is not supported. Put option.sessions_path on a volume that lasts.")
        self._sessions = Sessions(settings_of(properties))

    def create_session(self) -> Session:
        return Session(self._sessions.open(), self._sessions)

    def get_session(self, session_id: str | None) -> Session | None:
        """None if it is not open."""
        return Session(session_id, self._sessions) if session_id and self._sessions.is_open(session_id) else None

    def close_session(self, session_id: str | None) -> None:
        if not self._sessions.close(session_id or ""):
            raise ValueError(f"The session {session_id!r} is not open.")
