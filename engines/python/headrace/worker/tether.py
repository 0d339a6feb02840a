"""Sees to it that nothing a worker has started outlives it or the frontend, however either ends."""

import os
import subprocess

# It waits outside Python, so it works for a worker that is frozen too, and costs next to no memory.
_WATCH = """trap "" TERM; exec 3<&0
(read _ <&3; case $0 in */*) rm -f "$0"; rmdir "${0%/*}"; esac; kill -KILL 0) >/dev/null 2>&1 &"""


def tether(address: str) -> None:
    """Leads a new process group, which is killed when the standard input closes. Only its parent holds that open."""
    os.setpgid(0, 0)
    subprocess.run(["/bin/sh", "-c", _WATCH, address], check=True)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
