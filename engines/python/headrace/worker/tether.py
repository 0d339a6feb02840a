"""Sees to it that nothing a worker has started outlives it or the frontend, however either ends."""

import os
import subprocess

# It waits outside Python, so it works for a worker that is frozen too, and costs next to no memory.
_WATCH = 'trap "" TERM; exec 3<&0; (read _ <&3; rm -f "$0"; rmdir "${0%/*}"; kill -KILL 0) >/dev/null 2>&1 &'


def tether(socket_path: str) -> None:
    """Leads a new process group, which is killed when the standard input closes. Only the frontend holds that open."""
    os.setpgid(0, 0)
    subprocess.run(["/bin/sh", "-c", _WATCH, socket_path], check=True)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
