"""How the ranks of a job find each other. The store serves the start only, never training."""

import functools
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch.distributed as dist

from loftnn.configuration import ProcessConfiguration, integer_variable
from loftnn.errors import InputError, PeerLostError
from loftnn.host import route_to
from loftnn.units import format_ranks

_POLL_SECONDS = 0.02


class Meeting:
    """One gathering of all ranks at a store. A store can host one after another.

    If the ranks are a part of a job, `labels` has the numbers by which its user knows them.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout_seconds: float,
        labels: Sequence[int] = (),
    ) -> None:
        self.labels = labels or range(size)
        self.rank, self.size, self.timeout_seconds = rank, size, timeout_seconds
        number = store.add(f"loftnn/meetings/{rank}", 1)
        self.store = dist.PrefixStore(f"loftnn/{number}", store)

    def exchange(self, topic: str, text: str) -> list[str]:
        """Every rank calls this, and gets the text of each."""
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
                time.sleep(_POLL_SECONDS)
        except dist.DistError:
            when = "before rank 0 left"
        missing = format_ranks(self.labels[rank] for rank in range(self.size) if rank not in texts)
        raise PeerLostError(
            f"{missing.capitalize()} of {self.size} did not arrive {when}. Start every rank with "
            "the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT and a RANK of its own, "
            "or raise TIMEOUT_SECONDS."
        )

    def own_address(self, master: str | None) -> str:
        """The address at which the other ranks can reach this one. Every rank calls this."""
        chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        address = _address_of(chosen) if chosen else route_to(master or socket.gethostname())
        # A host often resolves its own name to loopback, which is of no use to other hosts.
        remote = [other for other in self.exchange("route", address) if not _is_loopback(other)]
        if remote and _is_loopback(address) and not chosen:
            return route_to(remote[0])
        return address


def open_store(process: ProcessConfiguration) -> dist.Store:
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
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise InputError(
            f"A world of {process.world_size} needs MASTER_ADDR and MASTER_PORT: the address of "
            "rank 0's machine and a free port on it. Set both on every rank, or use torchrun."
        )
    port = integer_variable("MASTER_PORT")
    if not 0 < port < 65536:
        raise InputError(f"MASTER_PORT is {port}. Set it to a free port from 1 to 65535.")
    hosting = process.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = _tcp_store(os.environ["MASTER_ADDR"], port, hosting, process.timeout)
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


# Cached, so that the store outlives a wrapper: a rank that starts the next wrapper early would
# otherwise reach the store that rank 0 is about to close.
@functools.cache
def _tcp_store(host: str, port: int, hosting: bool, timeout: timedelta) -> dist.Store:
    if hosting:
        return _host_store(host, port, timeout)
    deadline = time.monotonic() + timeout.total_seconds()
    while True:  # torch's own retries back off for seconds, and fill the screen
        try:
            socket.create_connection((host, port), min(5, timeout.total_seconds())).close()
            return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
        except (OSError, dist.DistError) as error:
            if time.monotonic() > deadline:
                raise PeerLostError(
                    f"Rank 0 did not arrive at {host}:{port} within {timeout.total_seconds():g} s "
                    f"({error}). Start it, check MASTER_ADDR, MASTER_PORT and the firewall, "
                    "or raise TIMEOUT_SECONDS."
                ) from None
            time.sleep(5 * _POLL_SECONDS)


def _host_store(host: str, port: int, timeout: timedelta) -> dist.Store:
    try:
        # Left to itself the store listens on every address, which a local job has no need of.
        local = socket.create_server((host, port)).detach() if host.startswith("127.") else None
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
            f"Rank 0 cannot listen at {host}:{port} ({error}). MASTER_ADDR must name rank 0's "
            "machine, and MASTER_PORT a free port."
        ) from None


def interface_of(address: str) -> str | None:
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
