"""Joining the job that a launcher started, and leaving it."""

import functools
import json
import multiprocessing.util
import os
import socket
import sys

import torch
import torch.distributed as dist

from loftnn.comm.lane import nccl_pair
from loftnn.comm.rendezvous import Meeting, interface_of, open_store
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.host import usable_cores


class Job:
    """This rank's transport, and torch's default process group if nobody had started it."""

    def __init__(self, process: ProcessConfiguration, device: torch.device) -> None:
        on_nccl = process.backend == "nccl" and device.type == "cuda"
        if on_nccl and not dist.is_nccl_available():
            raise InputError("This build of torch has no NCCL. Use backend='gloo'.")
        timeout_seconds = process.timeout.total_seconds()
        meeting = Meeting(open_store(process), process.rank, process.world_size, timeout_seconds)
        host = "127.0.0.1"
        if process.world_size > 1:
            host = meeting.own_address(os.environ.get("MASTER_ADDR"))
        _share_cores(meeting)
        nccl_ranks = meeting.exchange("nccl", "yes" if on_nccl else "no").count("yes")
        if process.backend == "nccl" and not nccl_ranks:
            raise InputError(
                "backend='nccl' joins GPUs, but no rank has one. "
                "Pass device='cuda', or use backend='gloo'."
            )
        if interface := interface_of(host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._own_group = None
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if nccl_ranks == process.world_size else "gloo"
            _start_default_group(backend, meeting, process, interface)
            self._own_group = dist.group.WORLD
        self.transport = Transport(
            meeting,
            host,
            device,
            functools.partial(nccl_pair, process.timeout) if on_nccl else None,
        )
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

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


def _start_default_group(
    backend: str, meeting: Meeting, process: ProcessConfiguration, interface: str | None
) -> None:
    name, excepthook = "GLOO_SOCKET_IFNAME", sys.excepthook
    borrowed = interface is not None and name not in os.environ
    if borrowed:
        os.environ[name] = str(interface)
    try:
        dist.init_process_group(
            backend,
            store=meeting.store,
            rank=process.rank,
            world_size=process.world_size,
            timeout=process.timeout,
        )
    finally:
        sys.excepthook = excepthook  # torch would add a prefix to it for each group
        if borrowed:
            del os.environ[name]
