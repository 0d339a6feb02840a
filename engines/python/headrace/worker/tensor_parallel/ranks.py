"""The processes of a tensor-parallel worker. Rank 0 starts the others, sends them orders, and exits if any dies."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from headrace.worker.protocol.channel import Channel, start_vital_thread
from headrace.worker.protocol.frames import Follow, FromRank, Load, LoadFailed, Order, OrderDone, Ready

log = logging.getLogger(__name__)


class Ranks:
    """This process's rank, and on rank 0 the connections to the other ranks, its followers."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank = rank
        self.count = count
        self._followers: list[Channel] = []
        self._num_orders = 0
        self._num_done: dict[int, int] = {}  # How many orders each loaded follower has acknowledged.
        self._progress = threading.Condition()
        self._listener: socket.socket | None = None

    def start_followers(self, load: Load, frontend: Channel) -> None:
        """Rank 0 must call this before it changes the environment, which the followers inherit."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        shared = {"MASTER_PORT": str(self._listener.getsockname()[1]), "HEADRACE_SEED": str(secrets.randbits(62))}
        os.environ |= shared
        for rank in range(1, self.count):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-uP", "-m", "headrace.worker", str(theirs.fileno())]
                subprocess.Popen(command, pass_fds=[theirs.fileno()])
            self._followers.append(Channel(ours))
            self._followers[-1].send([Follow(load, rank)])
            start_vital_thread(f"rank {rank}", partial(self._watch, rank, frontend))

    def announce(self) -> None:
        """Sets the variables that torch.distributed, DeepSpeed and users' handlers read."""
        os.environ |= dict.fromkeys(
            ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(self.rank)
        )
        sizes = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
        os.environ |= {**dict.fromkeys(sizes, str(self.count)), "MASTER_ADDR": "127.0.0.1"}
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        # PyTorch's own TCPStore would listen on every interface. These make PyTorch use our store, as under torchrun.
        os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}

    def prepare_torch(self, device: str) -> None:
        """After this, `init_process_group` needs no arguments. The ranks draw the same random numbers."""
        import torch

        if self._listener:
            port = self._listener.getsockname()[1]
            self._store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=self._listener.detach()
            )
        if device != "cpu":
            torch.cuda.set_device(self.rank)
        torch.manual_seed(int(os.environ["HEADRACE_SEED"]))

    def wait_for_followers(self, timeout_seconds: float | None = None) -> bool:
        """Returns True once every follower has loaded and has acknowledged every order, or False on a timeout."""
        with self._progress:
            caught_up = [self._num_orders] * len(self._followers)
            return self._progress.wait_for(lambda: [*self._num_done.values()] == caught_up, timeout_seconds)

    def tell(self, order: Order) -> None:
        self._num_orders += 1
        for follower in self._followers:
            follower.send([order])

    def _watch(self, rank: int, frontend: Channel) -> NoReturn:
        while isinstance(frame := self._followers[rank - 1].read(FromRank), Ready | OrderDone):
            with self._progress:
                self._num_done[rank] = self._num_done[rank] + 1 if isinstance(frame, OrderDone) else 0
                self._progress.notify_all()
        if isinstance(frame, LoadFailed):
            frontend.send([frame])
        else:
            log.error("Rank %d has died, so all ranks stop", rank)
        os._exit(1)


class FollowerService:
    """Executes rank 0's orders in sequence, and acknowledges each. Only rank 0 answers requests."""

    def __init__(self, execute: Callable[[Any], None]) -> None:
        self._execute = execute
        self._inbox: SimpleQueue[Any] = SimpleQueue()

    def accept(self, frame: Any) -> None:
        self._inbox.put(frame)

    def run(self, channel: Channel) -> NoReturn:
        channel.send([Ready(1, None)])
        while True:
            self._execute(self._inbox.get())
            channel.send([OrderDone()])
