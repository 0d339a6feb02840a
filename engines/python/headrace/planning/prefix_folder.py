"""Checks where the prefix cache is to be kept on disk."""

import os
from pathlib import Path

from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings

FOLDER_KEY = "option.prefix_cache_dir"


def prefix_folder(settings: Settings, share: Share) -> Path | None:
    """A relative path starts from the current directory, which for a worker is its model's."""
    if not (given := settings[FOLDER_KEY]):
        return None
    folder = Path(given).expanduser().absolute()
    nearest = next(path for path in (folder / "prefixes", folder, *folder.parents) if os.path.lexists(path))
    problems = {
        "expected the path of a local folder": "://" in given or given.lower() in ("true", "false"),
        "that needs option.enable_prefix_caching": not settings["option.enable_prefix_caching"],
        "that does not work with tensor parallelism": share.num_ranks > 1,
        f"{nearest} is not a folder that this user can write": not (nearest.is_dir() and os.access(nearest, os.W_OK)),
    }
    if problem := next(filter(problems.get, problems), None):
        raise settings.error(FOLDER_KEY, problem)
    return folder
