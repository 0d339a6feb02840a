"""Kills a worker's child processes when the worker or the frontend ends, even by a crash."""

import os
import subprocess

# The watcher is a shell, so it works even if Python is frozen, and needs almost no memory.
_WATCH = """trap "" TERM; exec 3<&0
(read _ <&3; case $0 in */*) rm -f "$0"; rmdir "${0%/*}"; esac; kill -KILL 0) >/dev/null 2>&1 &"""


def tether(address: str) -> None:
    """Starts a new process group, which is killed when stdin closes. Only the worker's parent holds stdin open."""
    os.setpgid(0, 0)
    subprocess.run(["/bin/sh", "-c", _WATCH, address], check=True)
    with open(os.devnull, "rb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 0)
