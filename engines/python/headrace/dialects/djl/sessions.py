"""The requests with which SageMaker opens and closes a sticky session."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.call import HttpCall
from headrace.dialects.parsing import quote
from headrace.storage.sessions import Sessions

SESSION_HEADER = "X-Amzn-SageMaker-Session-Id"

_NEW, _CLOSE = "NEW_SESSION", "CLOSE"


class SessionAnswer(NamedTuple):
    headers: dict[str, str]
    body: dict[str, Any]


def answer_session_request(call: HttpCall, sessions: Sessions | None) -> SessionAnswer | None:
    """None for any other request. Raises InvalidRequestError if that names a session which is not open."""
    session_id, kind = call.header(SESSION_HEADER.lower()).partition(";")[0].strip(), None
    with suppress(InvalidRequestError):  # An input formatter may read the body in its own way.
        kind = call.fields.get("requestType") if b"requestType" in call.body[:256] else None
    if kind not in (_NEW, _CLOSE) and not session_id:
        return None
    if sessions is None:
        raise InvalidRequestError("This model takes no sessions: option.enable_stateful_sessions is false.")
    if kind == _NEW:
        session_id = sessions.open()
        value = (
            f"{session_id}; Expires={time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(sessions.ends_at(session_id)))}"
        )
        headers = {SESSION_HEADER: value, "X-Amzn-SageMaker-New-Session-Id": value}
        return SessionAnswer(headers, {"result": f"Session {session_id} created"})
    if not session_id:
        raise InvalidRequestError(f"Name the session to close in the header {SESSION_HEADER}.")
    if not sessions.is_open(session_id):
        raise InvalidRequestError(f"The session {quote(session_id)} is not open. It may have expired.")
    if kind != _CLOSE:
        return None
    sessions.close(session_id)
    return SessionAnswer({"X-Amzn-SageMaker-Closed-Session-Id": session_id}, {"result": f"Session {session_id} closed"})
