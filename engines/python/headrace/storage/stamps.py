"""Finds a model's files, and tells whether a file has been written, without reading it."""

import re
from pathlib import Path
from typing import NamedTuple

# The files that can change an answer. A log in the same folder cannot.
_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|onnx|onnx_data|data|model|spm|tiktoken|jinja)"
    r"|(.*config|.*index|tokenizer|vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt"
)


class Stamp(NamedTuple):
    """Changes whenever the file is written, even by `cp -p`: no program can set the ctime. StoreScan.java agrees."""

    path: str
    size: int
    inode: int
    ctime_nanoseconds: int


def stamp(file: Path) -> Stamp:
    status = file.stat()
    return Stamp(str(file), status.st_size, status.st_ino, status.st_ctime_ns)


def model_files(weights: Path) -> list[Path]:
    if weights.is_file():
        shards = re.compile(re.sub(r"00001(?=\\-of\\-)", r"\\d{5}", re.escape(weights.name)))
        return sorted(file for file in weights.parent.iterdir() if shards.fullmatch(file.name))
    files = [*weights.iterdir(), *weights.glob("onnx/*")]
    return sorted(file for file in files if _MODEL_FILE.fullmatch(file.name) and file.is_file())
