"""Gets an image's bytes from what a client sent: a data URL, or the URL of an allowed host. Never from a path."""

import base64
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from headrace.contracts.errors import InvalidRequestError

MAX_IMAGE_BYTES = 20 << 20
_FETCH_SECONDS = 20
_MAX_REDIRECTS = 5


class ImageError(InvalidRequestError):
    """Its message is about "the image", and the caller says which."""


def read_image_url(url: str, allowed_hosts: Sequence[str]) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme in ("http", "https"):
        return _fetch(url, allowed_hosts)
    header, _, data = url.partition(",")
    if scheme != "data" or not header.lower().endswith(";base64"):
        raise ImageError("its URL must be a data URL, such as data:image/png;base64,... (a file is never read)")
    data = "".join(data.split())  # Some encoders break their lines, leave out the padding, or use the URL alphabet.
    _check_size(len(data.rstrip("=")) * 3 // 4)
    try:
        return base64.b64decode(data.rstrip("=") + "=" * (-len(data.rstrip("=")) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ImageError("its data is not base64") from None


def _fetch(url: str, allowed_hosts: Sequence[str]) -> bytes:
    import httpx2

    deadline = time.monotonic() + _FETCH_SECONDS

    client = httpx2.Client(headers={"accept-encoding": "identity"}, timeout=_FETCH_SECONDS / 2, auth=lambda own: own)
    try:
        with client:
            request: Any = client.build_request("GET", url)
            for _ in range(1 + _MAX_REDIRECTS):  # By hand, since the library would read a redirect's whole body.
                _check_host(request.url, allowed_hosts)
                _check_time(deadline)
                with closing(client.send(request, stream=True)) as response:
                    if not (request := response.next_request):
                        return _read_body(response, deadline)
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise ImageError(f"it could not be fetched ({type(error).__name__})") from error
    raise ImageError(f"its URL redirects more than {_MAX_REDIRECTS} times")


def _check_host(url: Any, allowed_hosts: Sequence[str]) -> None:
    """A host that is listed without a port is allowed only on its scheme's own."""
    host = f"[{url.host}]" if ":" in url.host else url.host
    names = [f"{host}:{url.port}"] if url.port else [host, f"{host}:{443 if url.scheme == 'https' else 80}"]
    for allowed in allowed_hosts if url.scheme in ("http", "https") else ():
        if any(name == allowed or (allowed.startswith("*.") and name.endswith(allowed[1:])) for name in names):
            return
    advice = "Send it as a data URL, or have the host added to option.allowed_media_domains"
    raise ImageError(f"this server does not fetch from {names[0][:200]!r}. {advice}")


def _read_body(response: Any, deadline: float) -> bytes:
    if response.status_code != 200:
        raise ImageError(f"its URL answered with the status {response.status_code}")
    _check_size(int(length) if (length := response.headers.get("content-length", "")).isdecimal() else 0)
    data = bytearray()
    for part in response.iter_raw():
        data += part
        _check_size(len(data))
        _check_time(deadline)
    return bytes(data)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise ImageError(f"it has more than the limit of {MAX_IMAGE_BYTES} bytes")


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise ImageError(f"fetching it took more than the limit of {_FETCH_SECONDS} seconds")
