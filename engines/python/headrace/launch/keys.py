"""Reads the API keys, each under the name that identifies its client in the log, the queue and the prefix cache."""

import re

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings

_PAIR = re.compile(r"""([\w.@-]{1,64})\s*[=:]\s*([^\s"']+)""", re.ASCII)
_DEFAULT_NAME, _MANAGEMENT_NAME = "default", "management"  # AccessControl.java has "management" too.


def read_api_keys(server: Settings) -> dict[str, str]:
    """No message quotes a value, which may be a key."""
    keys = {_DEFAULT_NAME: server["api_key"]} if server["api_key"] else {}
    items = [item.strip() for item in re.split(r"[,\n]", server["api_keys"] or "") if item.strip()]
    for number, item in enumerate(items, start=1):
        where = f"{server.entries['api_keys'].source}: api_keys"
        if not (pair := _PAIR.fullmatch(item)):
            raise ConfigError(
                f"{where}: entry {number} is not NAME=KEY. Separate them by commas, with no quotes or comment"
            )
        if pair[1] in (*keys, _MANAGEMENT_NAME) or pair[2] in (*keys.values(), server["management_key"]):
            raise ConfigError(f"{where}: the name or the key of entry {number} is taken")
        keys[pair[1]] = pair[2]
    return keys
