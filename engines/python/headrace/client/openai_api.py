"""Calls any server that speaks OpenAI's API."""

import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from headrace.contracts.errors import ConfigError, GenerationError
from headrace.sources.locations import without_secrets

_TIMEOUT_SECONDS = 1800  # Of silence. Enough for a long prefill on a CPU, behind a full queue.
_QUOTED_CHARACTERS = 500


class Client:
    """`url` is a server's address, or the base of its API, which usually ends in /v1."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        url = url.strip() if re.match(r"(?i)\s*https?://", url) else f"http://{url.strip()}"
        url = re.sub(r"(/(chat/)?completions)?/*$", "", url, count=1)
        try:
            self._base = url if urlsplit(url).path else f"{url}/v1"
        except ValueError as error:
            raise ConfigError(f"{without_secrets(url)}: expected a URL such as http://localhost:8080") from error
        self._api_key = api_key and api_key.strip()
        if not (self._api_key or "").isprintable():
            raise ConfigError("The key must be one line.")
        self.label = without_secrets(self._base)

    def first_model(self) -> str:
        """Prefers a model that states a context length, because the others may not generate text."""
        with self._call("models") as response:
            models = json.load(response)["data"]
            if not models:
                raise ConfigError(f"{self.label} has no model loaded.")
            return str(min(models, key=lambda model: not model.get("max_model_len"))["id"])

    def stream(self, route: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The answer's events. Closing the iterator cancels the request."""
        is_finished = False
        with self._call(route, json.dumps({**body, "stream": True}).encode()) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if event.get("error"):
                        raise GenerationError(_message_in(data))
                    is_finished |= any(choice.get("finish_reason") for choice in event.get("choices") or ())
                    yield event
        if not is_finished:
            raise GenerationError(f"{self.label}/{route} did not stream an answer to its end.")

    @contextmanager
    def _call(self, route: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        place = f"{self.label}/{route}"
        try:
            request = urllib.request.Request(f"{self._base}/{route}", body, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            advice = " Here that is --api-key." if error.code == 401 else ""
            raise GenerationError(
                f"{place} answered {error.code}: {_message_in(error.read(1 << 16))}{advice}"
            ) from error
        except http.client.InvalidURL:  # Its message would quote a password.
            raise GenerationError(f"{place}: expected a plain URL; a key goes in --api-key") from None
        except (OSError, http.client.HTTPException) as error:
            raise GenerationError(f"{place} did not answer: {getattr(error, 'reason', error)}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise GenerationError(f"{place} does not speak OpenAI's API: {error!r}") from error


def text_of(event: Mapping[str, Any], field: str = "content") -> str:
    """The text that a streamed event adds to `field` of the chat message."""
    return "".join((choice.get("delta") or {}).get(field) or "" for choice in event.get("choices") or ())


def _message_in(body: bytes) -> str:
    message: Any = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        message = json.loads(message)["error"]
        message = message["message"]
    return str(message).strip()[:_QUOTED_CHARACTERS]
