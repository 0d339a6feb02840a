"""Works out where the server listens, and with which certificate."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path

from headrace.contracts.settings import Settings

_ADDRESS = re.compile(r"(?i)(?:(https?)://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?/?")


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str  # http, https or unix.
    host: str  # Or the socket's path.
    port: int


@dataclass(frozen=True, slots=True)
class Tls:
    """A PEM key with its certificate, or a keystore with its password. The files are in Base64."""

    kind: str
    key: str
    certificate: str | None = None
    password: str | None = None


def read_address(settings: Settings, key: str) -> Address:
    text: str = settings[key]
    if text.lower().startswith("unix:"):
        return Address("unix", re.sub(r"^/+", "/", text[len("unix:") :]), 0)
    match = _ADDRESS.fullmatch(text)
    if not match or int(match[4] or 0) > 65535:
        raise settings.error(key, "expected http://HOST:PORT, https://HOST:PORT or unix:PATH")
    scheme = (match[1] or "http").lower()
    return Address(scheme, match[2] or match[3], int(match[4] or (443 if scheme == "https" else 80)))


def read_tls(settings: Settings, home: Path, hosts: list[str]) -> Tls:
    def contents(key: str) -> str:
        if not settings[key]:
            raise settings.error(key, "https needs both private_key_file and certificate_file")
        try:
            return _encoded((home / settings[key]).read_bytes())
        except OSError as error:
            raise settings.error(key, f"cannot be read: {error.strerror}") from error

    if settings["keystore"]:
        return Tls(settings["keystore_type"], contents("keystore"), password=settings["keystore_pass"])
    if settings["private_key_file"] or settings["certificate_file"]:
        return Tls("pem", contents("private_key_file"), contents("certificate_file"))
    import trustme

    made = trustme.CA().issue_cert("localhost", *hosts)
    return Tls("pem", _encoded(made.private_key_pem.bytes()), _encoded(made.cert_chain_pems[0].bytes()))


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
