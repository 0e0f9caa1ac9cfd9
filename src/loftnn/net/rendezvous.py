"""How the ranks of a job find each other. The store serves the start only, never training."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

import psutil
import torch.distributed as dist

from loftnn.configuration import ProcessConfiguration, integer_variable
from loftnn.errors import InputError, PeerLostError
from loftnn.host import route_to
from loftnn.net.wire import listen
from loftnn.units import format_ranks

_POLL_SECONDS = 0.02
_FIRST_FIXED_PORT, _FIXED_PORTS = 20000, 9000  # below the ports that the system hands out by itself

Check = Callable[[], None]  # raises to end a wait


class Rendezvous(Protocol):
    """A way for a group of ranks to meet. `global_ranks` are their numbers in the whole job."""

    rank: int
    global_ranks: Sequence[int]
    timeout_seconds: float

    def exchange(self, topic: str, text: str) -> list[str]:
        """Every rank calls this with its own text, and gets the texts of all, by rank."""


class StoreRendezvous:
    """A rendezvous through a torch store. One store can serve several, one after another."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        check: Check = lambda: None,
    ) -> None:
        self.rank, self.global_ranks, self.size = rank, global_ranks, len(global_ranks)
        self.timeout_seconds, self._check = timeout.total_seconds(), check
        number = store.add(f"loftnn/meetings/{rank}", 1)
        self.store = dist.PrefixStore(f"loftnn/{number}", store)

    def exchange(self, topic: str, text: str) -> list[str]:
        deadline = time.monotonic() + self.timeout_seconds
        texts: dict[int, str] = {self.rank: text}
        try:
            self.store.set(f"{topic}/{self.rank}", text)
            while True:
                for rank in range(self.size):
                    if rank not in texts and self.store.check([f"{topic}/{rank}"]):
                        texts[rank] = self.store.get(f"{topic}/{rank}").decode()
                if len(texts) == self.size:
                    return [texts[rank] for rank in range(self.size)]
                if time.monotonic() > deadline:
                    when = f"within {self.timeout_seconds:g} s"
                    break
                self._check()
                time.sleep(_POLL_SECONDS)
        except dist.DistError:
            when = "before rank 0 left"
        missing = format_ranks(
            self.global_ranks[rank] for rank in range(self.size) if rank not in texts
        )
        raise PeerLostError(
            f"{missing.capitalize()} of {self.size} did not arrive {when}. Start every rank with "
            "the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT and a RANK of its own, "
            "or raise TIMEOUT_SECONDS."
        )

    def own_address(self, master: str | None) -> str:
        """The address at which the other ranks can reach this one. Every rank calls this."""
        address = address_towards(master or socket.gethostname())
        # A host often resolves its own name to loopback, which is of no use to other hosts.
        remote = [other for other in self.exchange("route", address) if not _is_loopback(other)]
        return address_towards(remote[0]) if remote and _is_loopback(address) else address


def address_towards(host: str) -> str:
    """This rank's own address: that of GLOO_SOCKET_IFNAME, or else the one that reaches `host`."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return _address_of(chosen) if chosen else route_to(host)


def master_address(world_size: int) -> tuple[str, int]:
    """Reads MASTER_ADDR and MASTER_PORT, and raises if one is missing or wrong."""
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise InputError(
            f"A world of {world_size} needs MASTER_ADDR and MASTER_PORT: the address of "
            "rank 0's machine and a free port on it. Set both on every rank, or use torchrun."
        )
    port = integer_variable("MASTER_PORT")
    if not 0 < port < 65536:
        raise InputError(f"MASTER_PORT is {port}. Set it to a free port from 1 to 65535.")
    return os.environ["MASTER_ADDR"], port


def fixed_port(master_port: int, number: int) -> int:
    """A port that every rank can work out, so that it finds a process which has just started."""
    return _FIRST_FIXED_PORT + (131 * master_port + number) % _FIXED_PORTS


def listen_on_fixed_port(process: ProcessConfiguration) -> socket.socket:
    """Opens a listening socket on this rank's `fixed_port`."""
    master, master_port = master_address(process.world_size)
    host, port = address_towards(master), fixed_port(master_port, process.rank)
    if _is_loopback(host) and not is_local(master):
        host = "0.0.0.0"  # a host name that only this machine resolves to loopback
    try:
        return listen(host, port)
    except OSError as error:
        raise InputError(
            f"Rank {process.rank} cannot listen at {host}:{port} ({error.strerror}). End this "
            "rank's earlier process, or give the job another MASTER_PORT, from which that follows."
        ) from None


def is_local(host: str) -> bool:
    """Whether `host` is loopback, so that a job which meets there is on one machine."""
    return host in ("localhost", "::1") or host.startswith("127.")


def open_store(process: ProcessConfiguration, check: Check = lambda: None) -> dist.Store:
    """The job's store: the default process group's, or the one at MASTER_ADDR."""
    if process.world_size == 1:
        return dist.HashStore()
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (process.rank, process.world_size):
            raise InputError(
                f"This process is rank {dist.get_rank()} of {dist.get_world_size()} in torch's "
                f"default process group, but rank {process.rank} of {process.world_size} in the "
                "process configuration. Make them agree."
            )
        return dist.distributed_c10d._get_default_store()  # torch 2.8 has no public way
    host, port = master_address(process.world_size)
    hosting = process.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = store_at(host, port, hosting, process.timeout, check)
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


# A store outlives a wrapper: a rank that starts the next wrapper early would otherwise reach the
# store that its host is about to close.
_stores: dict[tuple[str, int, bool], dist.Store] = {}


def store_at(
    host: str, port: int, hosting: bool, timeout: timedelta, check: Check, host_rank: int = 0
) -> dist.Store:
    """Hosts the store at that address, or connects to it. Each is opened once in a process."""
    if (key := (host, port, hosting)) not in _stores:
        _stores[key] = (
            _host_store(host, port, timeout, host_rank)
            if hosting
            else _reach_store(host, port, timeout, check, host_rank)
        )
    return _stores[key]


def _reach_store(host: str, port: int, timeout: timedelta, check: Check, rank: int) -> dist.Store:
    deadline = time.monotonic() + timeout.total_seconds()
    while True:  # torch's own retries back off for seconds, and fill the screen
        try:
            socket.create_connection((host, port), min(5, timeout.total_seconds())).close()
            return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
        except (OSError, dist.DistError) as error:
            if time.monotonic() > deadline:
                raise PeerLostError(
                    f"Rank {rank} did not arrive at {host}:{port} within "
                    f"{timeout.total_seconds():g} s ({error}). Start it, check MASTER_ADDR, "
                    "MASTER_PORT and the firewall, or raise TIMEOUT_SECONDS."
                ) from None
            check()
            time.sleep(5 * _POLL_SECONDS)


def _host_store(host: str, port: int, timeout: timedelta, rank: int) -> dist.Store:
    try:
        # Left to itself the store listens on every address, which a local job has no need of.
        local = listen(host, port).detach() if is_local(host) else None
        return dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=local,
        )
    except (OSError, dist.DistError) as error:
        raise InputError(
            f"Rank {rank} cannot listen at {host}:{port} ({error}). MASTER_ADDR must name rank 0's "
            "machine, and MASTER_PORT a free port."
        ) from None


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this address, if one has."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def _address_of(interface: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(interface, []):
            if entry.family == family:
                return entry.address
    raise InputError(
        f"GLOO_SOCKET_IFNAME names {interface!r}, which has no address here. "
        f"Unset it, or choose among {', '.join(interfaces)}."
    )


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
