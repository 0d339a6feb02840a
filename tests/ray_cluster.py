"""A Ray cluster whose nodes are network namespaces, each with its own processes and its own files."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from harness import program, wait_until

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
RAY = Path(sys.executable).with_name("ray")
STORE_BYTES = 80_000_000
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NODE = 'echo; read _; for each in $HIDDEN; do mount -t tmpfs none "$each"; done; exec "$@"'
# Held to loopback by default, as it is here, `ray start` joins no cluster. This is what it would run.
JOIN = f"""
import signal, sys, ray._private.node, ray._private.parameter
own = dict(node_ip_address=sys.argv[1], num_cpus=2, object_store_memory={STORE_BYTES})
node = ray._private.node.Node(ray._private.parameter.RayParams(gcs_address="{ADDRESS}", **own), head=False)
print("Joined", flush=True)
signal.pause()
"""


def ip(command, inside=None):
    enter = ["nsenter", "--net", "--target", str(inside)] if inside else []
    return subprocess.run([*enter, program("ip"), *command.split()], check=True, capture_output=True).stdout


class Cluster:
    """The head runs here, and takes no work. The nodes cannot see what is in `hidden`."""

    def __init__(self, folder, hidden):
        # Ray asks cloud metadata addresses about its machine, so there must be no way out.
        assert ([name for _, name in socket.if_nameindex()], ip("route")) == (["lo"], b"")
        (home := folder / "home").mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(), HF_HUB_OFFLINE="1")
        self._folder, self._hidden, self._nodes, self._num_added = folder, hidden, {}, 0
        for command in ("link set lo up", "link add hub type bridge", f"addr add {HEAD}/24 dev hub", "link set hub up"):
            ip(command)
        flags = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={HEAD}"]
        flags += ["--disable-usage-stats", f"--object-store-memory={STORE_BYTES}", f"--temp-dir={folder}/ray"]
        subprocess.run([RAY, "start", *flags], check=True)
        import ray  # It reads those variables now.

        ray.init(ADDRESS)
        self._known = ray.nodes

    def fill(self, count):
        while len(self._nodes) < count:
            self._add()
        wait_until(
            lambda: {each["NodeManagerAddress"] for each in self._known() if each["Alive"]} == {HEAD, *self._nodes}
        )

    def kill(self, address):
        self._nodes.pop(address).kill()

    def unplug(self, address):
        """No connection is closed, as when a machine loses its power."""
        ip(f"link set to{address.rpartition('.')[2]} down")
        self.kill(address)

    def _add(self):
        self._num_added += 1
        address, wire = f"10.77.0.{(number := self._num_added + 1)}", f"to{number}"
        own = {"HIDDEN": f"{self._hidden} {self._folder}/ray", "SERVING_DOWNLOAD_DIR": f"{self._folder}/{address}"}
        self._nodes[address] = node = subprocess.Popen(
            [*ISOLATED, "sh", "-c", NODE, "node", sys.executable, "-c", JOIN, address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | own,
        )
        node.stdout.readline()
        ip(f"link add {wire} type veth peer name wire netns {node.pid}")
        ip(f"link set {wire} master hub up")
        for command in ("link set lo up", f"addr add {address}/24 dev wire", "link set wire up"):
            ip(command, node.pid)
        print(file=node.stdin, flush=True)
        assert any("Joined" in line for line in node.stdout)
