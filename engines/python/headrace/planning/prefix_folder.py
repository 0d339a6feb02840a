"""The folder in which the prefix cache is kept on disk."""

import logging
import os
from importlib import metadata
from pathlib import Path

from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import CopiesBlocks, Runner
from headrace.contracts.settings import Settings
from headrace.storage.block_files import SUBFOLDER, BlockFolder
from headrace.storage.cache_files import source_digest

log = logging.getLogger(__name__)

_FOLDER_KEY = "option.prefix_cache_dir"


def prefix_folder(settings: Settings, share: Share) -> Path | None:
    """A relative path starts from the current directory, which for a worker is its model's."""
    if not (given := settings[_FOLDER_KEY]):
        return None
    folder = Path(given).expanduser().absolute()
    nearest = next(path for path in (folder / SUBFOLDER, folder, *folder.parents) if os.path.lexists(path))
    problems = {
        "expected the path of a local folder": "://" in given or given.lower() in ("true", "false"),
        "that needs option.enable_prefix_caching": not settings["option.enable_prefix_caching"],
        "that does not work with tensor parallelism": share.num_ranks > 1,
        f"{nearest} is not a folder that this user can write": not (nearest.is_dir() and os.access(nearest, os.W_OK)),
    }
    if problem := next(filter(problems.get, problems), None):
        raise settings.error(_FOLDER_KEY, problem)
    return folder


def open_prefix_files(folder: Path, runner: Runner, identity: bytes, plan: LoadPlan, settings: Settings) -> BlockFolder:
    """Its files are keyed by all that affects their bits. `identity` is that of the model's files."""
    assert isinstance(runner, CopiesBlocks)
    code = source_digest(Path(__file__).parents[1]), metadata.version("transformers")
    precision = plan.quantize, settings["option.dtype"], settings["option.kv_cache_dtype"]
    version = identity, precision, runner.cache_version, code
    size_mb = settings["option.prefix_cache_size_mb"]
    log.info("Up to %d MiB of the prefix cache are kept in %s, so it holds what users send", size_mb, folder)
    try:
        return BlockFolder(folder, version, size_mb << 20)
    except OSError as error:
        raise settings.error(_FOLDER_KEY, f"that folder cannot be used: {error}") from error
