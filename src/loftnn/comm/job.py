"""Joining the job that a launcher started, and leaving it."""

import contextlib
import functools
import json
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from loftnn import accelerator
from loftnn.comm.call import Call
from loftnn.comm.connections import Endpoint
from loftnn.comm.consistency import SAME_EVERYWHERE, Invariants
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PlanError
from loftnn.host import usable_cores
from loftnn.net.identity import PeerId
from loftnn.net.rendezvous import Rendezvous, StoreRendezvous, interface_of, open_store, store_at
from loftnn.net.wire import Address


class Subgroup(NamedTuple):
    """Some ranks of a job. With an `address` of their first, they meet there and need no others."""

    ranks: Sequence[int]
    address: Address | None = None


class Job:
    """This process in its job: its transport, and torch's default group if nobody had started it.

    With a `subgroup`, the transport joins only those ranks.
    """

    recovers: ClassVar[bool] = False  # whether the ranks go on when one of them is lost
    rejoining = False  # whether this rank has found the job under way

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        subgroup: Subgroup | None = None,
        identity: PeerId | None = None,
    ) -> None:
        accelerator.make_current(device)
        self.process, self.device, self.host = process, device, "127.0.0.1"
        self.identity = identity or PeerId.new(process.rank)
        self._on_nccl = accelerator.uses_nccl(process.backend, device)
        self._own_group: dist.ProcessGroup | None = None
        self._join(subgroup)
        # Unlike atexit, this also runs when a multiprocessing child ends, and not in a fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @property
    def rank(self) -> int:
        """This process's number in the group that trains together now."""
        return self.transport.rank

    @property
    def global_ranks(self) -> list[int]:
        """The numbers in the whole job of the ranks that train together now."""
        return self.transport.global_ranks

    def _join(self, subgroup: Subgroup | None) -> None:
        process, site = self.process, subgroup and subgroup.address
        ranks = subgroup.ranks if subgroup else range(process.world_size)
        if not site:
            store = open_store(process, self._check_wait)
        elif len(ranks) == 1:
            store = dist.HashStore()
        else:
            hosting = process.rank == ranks[0]
            store = store_at(*site, hosting, process.timeout, self._check_wait, ranks[0])
        if subgroup:
            store = dist.PrefixStore(f"ranks {list(ranks)}", store)
        rendezvous = StoreRendezvous(
            store, ranks.index(process.rank), ranks, process.timeout, self._check_wait
        )
        if rendezvous.size > 1:
            self.host = rendezvous.own_address(site[0] if site else os.environ.get("MASTER_ADDR"))
        _share_cores(rendezvous)
        nccl_ranks = rendezvous.exchange("nccl", "yes" if self._on_nccl else "no").count("yes")
        backend = accelerator.group_backend(process.backend, nccl_ranks, process.world_size)
        if len(set(rendezvous.exchange("recovers", str(self.recovers)))) > 1:
            raise InputError("Only some ranks were given recovery=. Pass it on every rank.")
        self._interface = interface_of(self.host)
        if self._interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface}")
        if not (dist.is_initialized() or site):
            with self.on_own_interface():
                dist.init_process_group(
                    backend,
                    store=rendezvous.store,
                    rank=process.rank,
                    world_size=process.world_size,
                    timeout=process.timeout,
                )
            self._own_group = dist.group.WORLD
        self.connect(rendezvous)

    def _check_wait(self) -> None:
        """Runs now and then while this rank waits for the others to start. Raising ends that."""

    def connect(self, rendezvous: Rendezvous) -> None:
        """Every rank of the rendezvous calls this, and gets a new transport to the others."""
        pair = functools.partial(accelerator.nccl_pair, self.process.timeout)
        own = Endpoint(self.identity, self.host, self.device, pair if self._on_nccl else None)
        transport = Transport(rendezvous, own)
        try:
            transport.barrier("connecting")
        except BaseException:
            transport.close()
            raise
        self.transport = transport

    @contextlib.contextmanager
    def call(
        self, name: str, invariants: Invariants | None = None, remedy: str = SAME_EVERYWHERE
    ) -> Iterator[Call]:
        """A call of the transport. Tensors made in it can train, whatever mode the script is in."""
        grad_enabled = torch.is_grad_enabled()
        with (
            self.transport.call(name, invariants, remedy) as call,
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
        ):
            yield call

    @contextlib.contextmanager
    def sharing_input_errors(self, name: str) -> Iterator[None]:
        """Surrounds the checks before the call `name`. If they refuse, it fails on all ranks."""
        try:
            yield
        except InputError:
            with self.call(name):
                raise

    @contextlib.contextmanager
    def errors_end_job(self) -> Iterator[None]:
        """Surrounds work that the ranks cannot take back. An error in it ends the job."""
        try:
            yield
        except BaseException as error:
            self.transport.broadcast_error(error)
            raise

    @contextlib.contextmanager
    def on_own_interface(self) -> Iterator[None]:
        """Process groups that are made in here advertise the address that the others can reach."""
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
        """Makes a process group of torch for each, and gives this rank's. All ranks call this."""
        if not dist.is_initialized():
            raise PlanError("all_reduce='backend' needs the whole job. With sites, use another.")
        part = len(self.global_ranks) < self.process.world_size
        own: dist.ProcessGroup | None = None
        with self.on_own_interface():
            for ranks in groups:
                group: Any = dist.new_group(
                    list(ranks), self.process.timeout, use_local_synchronization=part
                )
                if self.process.rank in ranks:
                    own = group
        return own

    def abort(self, error: BaseException) -> None:
        """Tells the other ranks that the script has ended with `error`."""
        self.transport.broadcast_error(error)

    def leave(self) -> None:
        self._at_exit.cancel()
        self.transport.close()
        if self._own_group is not None and dist.group.WORLD is self._own_group:
            dist.destroy_process_group()
        self._own_group = None

    def _exit(self) -> None:
        if error := uncaught_error():
            self.transport.broadcast_error(error)
        self.leave()


def uncaught_error() -> BaseException | None:
    """While Python exits, the exception that has ended the script, if any."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _share_cores(rendezvous: Rendezvous) -> None:
    """Lowers torch's thread count where ranks share cores, since each would take them all."""
    cores, own_host = usable_cores(), socket.gethostname()
    found = map(json.loads, rendezvous.exchange("cores", json.dumps([own_host, cores])))
    sharing = sum(host == own_host and not set(cores).isdisjoint(theirs) for host, theirs in found)
    fair = max(1, len(cores) // sharing)
    if sharing > 1 and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > fair:
        torch.set_num_threads(fair)
