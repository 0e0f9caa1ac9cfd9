"""Control connections on ports that every rank knows, which outlast any one process of a job."""

from collections.abc import Callable, Mapping
from typing import Any

from loftnn.configuration import ProcessConfiguration
from loftnn.net.control import Control, Event, Peer
from loftnn.net.identity import PeerId
from loftnn.net.rendezvous import fixed_port, listen_on_fixed_port, master_address
from loftnn.net.wire import Address, Note


def control_on_fixed_port(
    purpose: str,
    process: ProcessConfiguration,
    identity: PeerId,
    hosts: Mapping[int, str],
    on_note: Callable[[Peer, Note], None],
    on_event: Callable[[Peer, Event], None],
    status: Callable[[], Any] = lambda: None,
) -> Control:
    """A `Control` that the caller still has to start. `hosts` are the addresses known so far."""
    _, master_port = master_address(process.world_size)

    def address_of(rank: int, seen_at: str) -> Address:
        if rank == process.rank or not 0 <= rank < process.world_size:
            raise ValueError("there is no such rank")
        return hosts.get(rank, seen_at), fixed_port(master_port, rank)

    return Control(
        identity,
        listen_on_fixed_port(process),
        f"{purpose} of {process.world_size} at {master_port}",
        process.timeout.total_seconds(),
        address_of=address_of,
        on_note=on_note,
        on_event=on_event,
        status=status,
        lasting=True,
    )
