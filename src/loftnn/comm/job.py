"""Joining the job that a launcher started, and leaving it."""

import contextlib
import functools
import json
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from loftnn.comm.lane import nccl_pair
from loftnn.comm.rendezvous import Meeting, interface_of, open_store
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.host import usable_cores


class Job:
    """This rank's transport, and torch's default process group if nobody had started it.

    With `members`, the transport joins only those ranks, and numbers them from 0.
    """

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        members: Sequence[int] | None = None,
    ) -> None:
        on_nccl = process.backend == "nccl" and device.type == "cuda"
        if on_nccl and not dist.is_nccl_available():
            raise InputError("This build of torch has no NCCL. Use backend='gloo'.")
        self._process, store = process, open_store(process)
        if members is not None:
            store = dist.PrefixStore(f"ranks {list(members)}", store)
        ranks = members or range(process.world_size)
        meeting = Meeting(
            store, ranks.index(process.rank), len(ranks), process.timeout.total_seconds(), ranks
        )
        host = "127.0.0.1"
        if meeting.size > 1:
            host = meeting.own_address(os.environ.get("MASTER_ADDR"))
        _share_cores(meeting)
        nccl_ranks = meeting.exchange("nccl", "yes" if on_nccl else "no").count("yes")
        if process.backend == "nccl" and not nccl_ranks:
            raise InputError(
                "backend='nccl' joins GPUs, but no rank has one. "
                "Pass device='cuda', or use backend='gloo'."
            )
        self._interface, self._own_group = interface_of(host), None
        if self._interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface}")
        if not dist.is_initialized():
            with self.on_own_interface():
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if nccl_ranks == process.world_size else "gloo",
                    store=meeting.store,
                    rank=process.rank,
                    world_size=process.world_size,
                    timeout=process.timeout,
                )
            self._own_group = dist.group.WORLD
        self.transport = Transport(
            meeting,
            host,
            device,
            functools.partial(nccl_pair, process.timeout) if on_nccl else None,
        )
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @contextlib.contextmanager
    def on_own_interface(self) -> Iterator[None]:
        """For making process groups, which would else advertise any address."""
        name, excepthook = "GLOO_SOCKET_IFNAME", sys.excepthook
        borrowed = self._interface is not None and name not in os.environ
        if borrowed:
            os.environ[name] = str(self._interface)
        try:
            yield
        finally:
            sys.excepthook = excepthook  # torch would add a prefix to it for each group
            if borrowed:
                del os.environ[name]

    def backend_group(self, groups: Sequence[Sequence[int]]) -> dist.ProcessGroup | None:
        """Every rank of the transport calls this, and gets the process group of its own."""
        part = len(self.transport.ranks) < self._process.world_size
        with self.on_own_interface():
            made: list[Any] = [
                dist.new_group(list(ranks), self._process.timeout, use_local_synchronization=part)
                for ranks in groups
            ]
        own = (
            group for group, ranks in zip(made, groups, strict=True) if self._process.rank in ranks
        )
        return next(own, None)

    def leave(self) -> None:
        self._at_exit.cancel()
        self.transport.close()
        if self._own_group is not None and dist.group.WORLD is self._own_group:
            dist.destroy_process_group()
        self._own_group = None

    def _exit(self) -> None:
        if (uncaught := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            self.transport.report(uncaught)
        self.leave()


def _share_cores(meeting: Meeting) -> None:
    """Each rank would take a thread for every core, and all would then wait for each other."""
    cores = usable_cores()
    found = map(json.loads, meeting.exchange("cores", json.dumps([socket.gethostname(), cores])))
    sharing = sum(
        host == socket.gethostname() and not set(cores).isdisjoint(theirs) for host, theirs in found
    )
    fair = max(1, len(cores) // sharing)
    if sharing > 1 and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > fair:
        torch.set_num_threads(fair)
