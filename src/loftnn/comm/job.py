"""Joining the job that a launcher started, and leaving it."""

import contextlib
import functools
import json
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PlanError
from loftnn.host import usable_cores
from loftnn.net.nccl_channel import nccl_pair
from loftnn.net.rendezvous import Rendezvous, StoreRendezvous, interface_of, open_store, store_at
from loftnn.net.wire import Address
from loftnn.recovery.membership import Invited, Membership


class Part(NamedTuple):
    """Some ranks of a job. With an `address` of their first, they meet there and need no others."""

    ranks: Sequence[int]
    address: Address | None = None


class Job:
    """This rank's transport, and torch's default process group if nobody had started it.

    With a `part`, the transport joins only those ranks, and numbers them from 0. With
    `recovering`, a rank that finds the job under way is `rejoining`, and alone until it connects.
    """

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        part: Part | None = None,
        recovering: bool = False,
    ) -> None:
        self._on_nccl = process.backend == "nccl" and device.type == "cuda"
        if self._on_nccl and not dist.is_nccl_available():
            raise InputError("This build of torch has no NCCL. Use backend='gloo'.")
        self.process, self._device, self.host = process, device, "127.0.0.1"
        self._own_group: dist.ProcessGroup | None = None
        self.rejoining = False
        self.membership = Membership(process) if recovering and process.world_size > 1 else None
        try:
            self._start(*part or (None, None))
        except Invited:
            assert self.membership is not None
            self.rejoining, self.host = True, self.membership.hosts[process.rank]
            seconds = process.timeout.total_seconds()
            self.connect(StoreRendezvous(dist.HashStore(), 0, 1, seconds, [process.rank]))
        except BaseException:
            if self.membership:
                self.membership.close()
            raise
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def _start(self, members: Sequence[int] | None, site: Address | None) -> None:
        process, ranks = self.process, members or range(self.process.world_size)
        check = self.membership.check_invitation if self.membership else lambda: None
        if site is None:
            store = open_store(process, check)
        elif len(ranks) == 1:
            store = dist.HashStore()
        else:
            store = store_at(*site, process.rank == ranks[0], process.timeout, check, ranks[0])
        if members is not None:
            store = dist.PrefixStore(f"ranks {list(members)}", store)
        seconds = process.timeout.total_seconds()
        meeting = StoreRendezvous(
            store, ranks.index(process.rank), len(ranks), seconds, ranks, check
        )
        if meeting.size > 1:
            self.host = meeting.own_address(site[0] if site else os.environ.get("MASTER_ADDR"))
        _share_cores(meeting)
        nccl_ranks = meeting.exchange("nccl", "yes" if self._on_nccl else "no").count("yes")
        if process.backend == "nccl" and not nccl_ranks:
            raise InputError(
                "backend='nccl' joins GPUs, but no rank has one. "
                "Pass device='cuda', or use backend='gloo'."
            )
        lives = meeting.exchange("life", self.membership.incarnation if self.membership else "")
        if any(lives) and not all(lives):
            raise InputError("Only some ranks were given recovery=. Pass it on every rank.")
        self._interface = interface_of(self.host)
        if self._interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface}")
        if not dist.is_initialized() and site is None:
            with self.on_own_interface():
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if nccl_ranks == process.world_size else "gloo",
                    store=meeting.store,
                    rank=process.rank,
                    world_size=process.world_size,
                    timeout=process.timeout,
                )
            self._own_group = dist.group.WORLD
        self.connect(meeting)
        if self.membership:
            self.membership.found(lives, self.transport.hosts)

    def connect(self, gathering: Rendezvous) -> None:
        """Every rank of the gathering calls this, and gets a new transport."""
        lanes = functools.partial(nccl_pair, self.process.timeout) if self._on_nccl else None
        self.transport = Transport(gathering, self.host, self._device, lanes)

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
        if not dist.is_initialized():
            raise PlanError("all_reduce='backend' needs the whole job. With sites, use another.")
        part = len(self.transport.ranks) < self.process.world_size
        with self.on_own_interface():
            made: list[Any] = [
                dist.new_group(list(ranks), self.process.timeout, use_local_synchronization=part)
                for ranks in groups
            ]
        own = (
            group for group, ranks in zip(made, groups, strict=True) if self.process.rank in ranks
        )
        return next(own, None)

    def leave(self) -> None:
        self._at_exit.cancel()
        self.transport.close()
        if self.membership:
            self.membership.close()
        if self._own_group is not None and dist.group.WORLD is self._own_group:
            dist.destroy_process_group()
        self._own_group = None

    def _exit(self) -> None:
        if error := uncaught_error():
            self.transport.report(error)
        self.leave()


def uncaught_error() -> BaseException | None:
    """At exit: what has ended the script."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _share_cores(meeting: StoreRendezvous) -> None:
    """Each rank would take a thread for every core, and all would then wait for each other."""
    cores = usable_cores()
    found = map(json.loads, meeting.exchange("cores", json.dumps([socket.gethostname(), cores])))
    sharing = sum(
        host == socket.gethostname() and not set(cores).isdisjoint(theirs) for host, theirs in found
    )
    fair = max(1, len(cores) // sharing)
    if sharing > 1 and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > fair:
        torch.set_num_threads(fair)
