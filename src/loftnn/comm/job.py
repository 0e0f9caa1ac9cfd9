"""Joining the job that a launcher started, and leaving it."""

import contextlib
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from loftnn import accelerator
from loftnn.comm.addresses import address_towards, interface_of, master_host
from loftnn.comm.call import Call
from loftnn.comm.consistency import SAME_EVERYWHERE, Invariants
from loftnn.comm.rendezvous import Group, Rendezvous, new_card, open_rendezvous
from loftnn.comm.torch_store import job_store
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PeerLostError, PlanError
from loftnn.host import is_loopback, usable_cores
from loftnn.net.identity import PeerId
from loftnn.net.keys import job_token
from loftnn.net.peer import Note


class Job:
    """This process in its job: its transport, and torch's default group if nobody had started it.

    With a token there is no such group. With `ranks`, the transport joins only those.
    """

    recovers: ClassVar[bool] = False  # whether the ranks go on when one of them is lost
    purpose: str = ""  # of its rendezvous
    sums_on_nccl = False  # whether torch's groups do. It is the same on all ranks.
    term = 0  # rises with each recovery
    rejoining = False  # whether this rank has found the job under way

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        ranks: Sequence[int] | None = None,
    ) -> None:
        accelerator.make_current(device)
        self.process, self.device, self.host = process, device, "127.0.0.1"
        self.identity, self.is_secured = PeerId.new(process.rank), job_token() is not None
        if process.backend == "nccl":
            refuse_with_token("backend='nccl'", "Use backend='gloo'")
        self._on_nccl = accelerator.uses_nccl(process.backend, device)
        self._own_group: dist.ProcessGroup | None = None
        self._interface: str | None = None
        self.rendezvous: Rendezvous | None = None
        with contextlib.ExitStack() as self._undo:
            if process.world_size > 1:
                self.rendezvous = self._undo.enter_context(open_rendezvous(process, self.purpose))
                self.identity, self.host = (
                    self.rendezvous.node.identity,
                    address_towards(master_host()),
                )
            # Of the ranks that it has started with, whether or not they are there now.
            self.first_rank, self.size = (
                (ranks[0], len(ranks)) if ranks else (0, process.world_size)
            )
            self._join(ranks or range(process.world_size))
            self._undo = self._undo.pop_all()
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

    def _join(self, ranks: Sequence[int]) -> None:
        process, card = self.process, self.card()
        group = Group([self.identity], [card])
        if self.rendezvous and ranks[1:]:
            group = self.rendezvous.meet(ranks, card, self._check_wait)
            if lobby := self.rendezvous.lobby:
                lobby.has_met = True
        cards = group.cards
        if len({card["recovers"] for card in cards}) > 1:
            raise InputError("Only some ranks were given recovery=. Pass it on every rank.")
        # A host often resolves its own name to loopback, which is of no use to other hosts.
        if is_loopback(self.host) and (remote := [c for c in cards if not is_loopback(c["host"])]):
            self.host = address_towards(remote[0]["host"])
        _share_cores(cards)
        nccl_ranks = sum(card["nccl"] for card in cards)
        backend = accelerator.group_backend(process.backend, nccl_ranks, process.world_size)
        backend = "gloo" if self.recovers else backend  # NCCL's watchdog would end the survivors
        self.sums_on_nccl = backend != "gloo"
        self._interface = interface_of(self.host)
        if self._interface:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._interface}")
        self.connect(group)
        if not (self.is_secured or self.purpose == "sites" or dist.is_initialized()):
            if (store := job_store(process)) is None:
                raise PeerLostError("Rank 0 has ended while the job started. See its output.")
            with self.errors_end_job(), self.on_own_interface():
                dist.init_process_group(
                    backend,
                    store=dist.PrefixStore(f"loftnn/{group.name}", store),
                    rank=process.rank,
                    world_size=process.world_size,
                    timeout=process.timeout,
                )
            self._own_group = dist.group.WORLD

    def _check_wait(self) -> None:
        """Runs now and then while this rank waits for the others to start. Raising ends that."""

    def card(self) -> Note:
        """What this rank tells the others when a group meets."""
        machine = [socket.gethostname(), usable_cores()]
        return new_card(host=self.host, machine=machine, nccl=self._on_nccl, recovers=self.recovers)

    def connect(self, group: Group) -> None:
        """Every rank of the group calls this, and gets a new transport to the others."""
        timeout, rank = self.process.timeout, group.peers.index(self.identity)
        transport = Transport(
            self.rendezvous.node if self.rendezvous else None,
            group,
            rank,
            timeout.total_seconds(),
            self.device,
            self.host,
        )
        transport.recovers = self.recovers
        try:
            with transport.call("connecting") as call:
                transport.hosts = call.exchange(self.host)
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
        refuse_with_token("all_reduce='backend'", "Use 'auto', 'ring' or 'star'", PlanError)
        if self.purpose == "sites" or not dist.is_initialized():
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
        self._undo.close()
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


def refuse_with_token(what: str, remedy: str = "", kind: type[Exception] = InputError) -> None:
    """Raises if the job has a token, for something that needs torch's process groups."""
    if job_token():
        remedy = f"{remedy}, or run" if remedy else "Run"
        raise kind(
            f"{what} needs a process group of torch, which is not encrypted, and this job has a "
            f"token. {remedy} it without LOFTNN_TOKEN on a network that you trust."
        )


def _share_cores(cards: Sequence[Note]) -> None:
    """Lowers torch's thread count where ranks share cores, since each would take them all."""
    cores, own_host = usable_cores(), socket.gethostname()
    found = (card["machine"] for card in cards)
    sharing = sum(host == own_host and not set(cores).isdisjoint(theirs) for host, theirs in found)
    fair = max(1, len(cores) // sharing)
    if sharing > 1 and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > fair:
        torch.set_num_threads(fair)
