"""Where a rank listens, and where the environment says that the others do."""

import functools
import logging
import os
import socket

import psutil

from loftnn.configuration import ProcessConfiguration, integer_variable
from loftnn.errors import InputError
from loftnn.host import is_loopback, route_to
from loftnn.net.keys import Keys
from loftnn.net.node import Node
from loftnn.net.reactor import Address

_FIRST_FIXED_PORT, _FIXED_PORTS = 20000, 9000  # below the ports that the system hands out by itself

log = logging.getLogger("loftnn")


def master_address(world_size: int) -> Address:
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


def master_host() -> str:
    """MASTER_ADDR. A script that has started torch's default group itself may lack that."""
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def has_agent_store() -> bool:
    """Whether torchrun itself listens at MASTER_PORT."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def address_towards(host: str) -> str:
    """This rank's own address: that of GLOO_SOCKET_IFNAME, or else the one that reaches `host`."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return _address_of(chosen) if chosen else route_to(host)


def listening_host(master: str, is_secured: bool) -> str:
    """Loopback for a job on one machine. With a token, a rank may change its address."""
    own = address_towards(master)
    if is_loopback(master) or "GLOO_SOCKET_IFNAME" in os.environ:
        return own
    # A host often resolves its own name to loopback, which is of no use to other hosts.
    return ("::" if ":" in own else "0.0.0.0") if is_secured or is_loopback(own) else own


def open_node(process: ProcessConfiguration, keys: Keys | None, purpose: str) -> Node:
    """Opens this rank's port. For the `purpose` "recovery" or "sites", all can work that out."""
    master, rank = master_host(), process.rank
    host, ports, known, job = listening_host(master, bool(keys)), [0], {}, ""
    if keys or purpose:
        master_port = master_address(process.world_size)[1]
        port_of = functools.partial(_port_of, master_port, bool(keys), purpose)
        hosts = _known_hosts(process, bool(purpose))
        known = {other: (found, port_of(other)) for other, found in hosts.items() if other != rank}
        job, ports = "" if keys else str(master_port), [port_of(rank), *[0] * bool(keys and rank)]
    if not (keys or is_loopback(host) or rank):
        _warn_of_open_ports()
    own_host = address_towards(master)
    for port in ports:
        try:
            return Node(rank, (host, port), keys, job, known, own_host)
        except OSError as error:
            reason = error.strerror
    raise InputError(
        f"Rank {rank} cannot listen at {host}:{ports[0]} ({reason}). End this rank's earlier "
        "process, or give the job another MASTER_PORT, from which that port follows."
    )


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this address, if one has."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def _port_of(master_port: int, is_secured: bool, purpose: str, rank: int) -> int:
    if is_secured and not rank and not has_agent_store():
        return master_port
    own, spare = (_FIRST_FIXED_PORT + (131 * master_port + n) % _FIXED_PORTS for n in (rank, -1))
    is_master_port_used = is_secured or purpose != "sites" or has_agent_store()
    return spare if own == master_port and is_master_port_used else own


def _known_hosts(process: ProcessConfiguration, of_all: bool) -> dict[int, str]:
    master = master_host()
    hosts = [master] * (process.world_size if of_all and is_loopback(master) else 1)
    if listed := os.environ.get("LOFTNN_ADDRESSES"):
        hosts = [host.strip() for host in listed.split(",")]
        if len(hosts) != process.world_size or not all(hosts):
            raise InputError(
                f"LOFTNN_ADDRESSES is {listed!r}. Give an address for each of the "
                f"{process.world_size} ranks, with commas between them."
            )
    return dict(enumerate(hosts))


@functools.cache
def _warn_of_open_ports() -> None:
    log.warning(
        "This job has no token, so whoever reaches its ports can read its tensors or end it. Set "
        "LOFTNN_TOKEN on every rank, or start it with loftnn host."
    )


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
