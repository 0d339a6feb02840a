"""Where Headrace keeps what it can make again."""

import os
from pathlib import Path


def cache_dir(kind: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  It never raises.
    return root / "headrace" / kind
