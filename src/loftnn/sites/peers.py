"""The connections between the lowest ranks of sites, across outages and restarts."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from loftnn.configuration import ProcessConfiguration, Sites
from loftnn.errors import InputError, LoftError, PeerLostError
from loftnn.net.background import Reassembler, send_in_background
from loftnn.net.control import BEAT_SECONDS, Event, Peer
from loftnn.net.fixed_ports import control_on_fixed_port
from loftnn.net.identity import PeerId
from loftnn.net.link import Link
from loftnn.net.packing import pack, unpack
from loftnn.net.rendezvous import address_towards, is_local, master_address
from loftnn.net.wire import Note
from loftnn.net.workers import Workers
from loftnn.state.store import MemoryBudget, StateStore

# For chunks of 128 KiB, of which a closing window wastes one at most.
_ASSUMED_BYTES_PER_SECOND, _ASSUMED_DELAY_SECONDS = 12.8e6, 0.1

Message = tuple[dict[str, Any], StateStore]


@dataclass(eq=False)
class Neighbour:
    """One process of another site's lowest rank."""

    site: int
    peer: Peer
    link: Link
    arriving: StateStore
    sender: Workers = field(default_factory=lambda: Workers(1, "loftnn-sites"))
    messages: deque[Message] = field(default_factory=deque)
    last_wait: Note | None = None  # what it said when it last waited to converge
    waiting: bool = False
    trained_since: bool = False

    @property
    def status(self) -> dict[str, Any]:
        return dict((self.peer.status or {}).get("own") or {})


def known_hosts(process: ProcessConfiguration) -> dict[int, str]:
    """The addresses of ranks that the environment gives."""
    master, _ = master_address(process.world_size)
    hosts = [master] * (process.world_size if is_local(master) else 1)
    if listed := os.environ.get("LOFTNN_ADDRESSES"):
        hosts = [host.strip() for host in listed.split(",")]
        if len(hosts) != process.world_size or not all(hosts):
            raise InputError(
                f"LOFTNN_ADDRESSES is {listed!r}. Give an address for each of the "
                f"{process.world_size} ranks, with commas between them."
            )
    for rank, host in enumerate(hosts):
        with contextlib.suppress(OSError):  # it may resolve once there is contact
            hosts[rank] = socket.gethostbyname(host)
    return dict(enumerate(hosts))


class SitePeers:
    """Keeps in touch with the other sites, and collects their messages in `neighbours`.

    Rank 0 passes on the addresses that it learns. `status` goes out with each heartbeat.
    """

    def __init__(
        self, sites: Sites, process: ProcessConfiguration, identity: PeerId, budget: MemoryBudget
    ) -> None:
        self._process, self.budget, self._hosts = process, budget, known_hosts(process)
        self._leaders = {ranks[0]: site for site, ranks in enumerate(sites.ranks)}
        self.neighbours: dict[int, Neighbour] = {}  # by site
        self.status: dict[str, Any] = {}
        self.failure: LoftError | None = None
        self.changed = threading.Condition()
        self.started_at = self.active_at = time.monotonic()
        self._control = control_on_fixed_port(
            "sites",
            process,
            identity,
            self._hosts,
            self._on_note,
            self._on_event,
            lambda: {"hosts": self._hosts, "own": self.status},
        )
        self._control.start()
        self._learn({})

    def send(self, to: Neighbour, head: dict[str, Any], store: StateStore | None = None) -> None:
        """Sends a head and the entries of a store, which must stay as it is. It never blocks."""

        def blobs() -> Any:
            yield from (
                ((name, store.packed(name, None)) for name in store.contents()) if store else ()
            )
            yield None, pack([head])

        to.sender.submit(
            send_in_background,
            to.link,
            blobs(),
            _ASSUMED_BYTES_PER_SECOND,
            _ASSUMED_DELAY_SECONDS,
        )

    def tell(self, to: Neighbour, note: Note) -> None:
        self._control.send(to.peer.rank, note, to.peer.incarnation)

    def host_of(self, rank: int) -> str:
        """That rank's address. It waits until rank 0 has heard from it."""
        seconds = self._process.timeout.total_seconds()
        with self.changed:
            if not self.changed.wait_for(lambda: rank in self._hosts, seconds):
                raise PeerLostError(
                    f"Rank {self._process.rank} has not learnt rank {rank}'s address from rank 0 "
                    f"within {seconds:g} s. Set LOFTNN_ADDRESSES, or raise TIMEOUT_SECONDS."
                )
            return self._hosts[rank]

    def wait(self) -> None:
        with self.changed:
            self.changed.wait(BEAT_SECONDS / 5)

    def close(self) -> None:
        self._control.close()
        for neighbour in self.neighbours.values():
            neighbour.link.close()
            neighbour.sender.close()

    def _learn(self, hosts: dict[str, str]) -> None:
        self._hosts.update({int(r): host for r, host in hosts.items() if int(r) not in self._hosts})
        own = self._process.rank
        wanted = {*self._leaders} if own in self._leaders else {0}
        for rank in self._hosts.keys() & wanted - {own}:
            self._control.meet(rank)

    def _neighbour(self, peer: Peer) -> Neighbour | None:
        site = self._leaders.get(peer.rank)
        if site is None or self._process.rank not in self._leaders or peer.ended:
            return None
        if site not in self.neighbours or self.neighbours[site].peer is not peer:
            inbox = Reassembler(self._store)
            link = Link(
                side=int(self._process.rank > peer.rank),
                host=address_towards(peer.address[0]),
                timeout_seconds=self._process.timeout.total_seconds(),
                pinned=False,
                tell=lambda note: self._control.send(
                    peer.rank, {"kind": "link", **note}, peer.incarnation
                ),
                on_message=lambda _, message: inbox.take(neighbour, message),
                on_progress=self._note_activity,
                on_broken=lambda _: None,  # the next contact builds it anew
            )
            neighbour = Neighbour(site, peer, link, self.budget.store())
            neighbour.sender.submit(int)  # a thread cannot start once Python is exiting
            self.neighbours = {**self.neighbours, site: neighbour}
        return self.neighbours[site]

    def _store(self, sender: Neighbour, name: str | None, packed: Tensor) -> None:
        if name is None:
            sender.messages.append((unpack(packed)[0], sender.arriving))
            sender.arriving = self.budget.store()
        else:
            try:
                sender.arriving.put_packed(name, None, packed)
            except LoftError as error:
                self.failure = error
        self._note_activity()

    def _note_activity(self) -> None:
        self.active_at = time.monotonic()
        with self.changed:
            self.changed.notify_all()

    def _on_note(self, peer: Peer, note: Note) -> None:
        if neighbour := self._neighbour(peer):
            if note["kind"] == "link":
                return neighbour.link.hear(note)
            if note["kind"] == "mismatch":
                self.failure = InputError(note["text"])
            neighbour.waiting = note["kind"] == "waiting"
            neighbour.trained_since = note["kind"] == "step"
            neighbour.last_wait = note if neighbour.waiting else neighbour.last_wait
            self._note_activity()

    def _on_event(self, peer: Peer, event: Event) -> None:
        if event in (Event.ARRIVED, Event.BEAT):
            self._learn({str(peer.rank): peer.address[0], **peer.status["hosts"]})
            self._neighbour(peer)
        for neighbour in (found for found in self.neighbours.values() if found.peer is peer):
            if event is Event.BACK and self._process.rank < peer.rank:
                neighbour.link.reconnect()
            elif event in (Event.DIED, Event.LEFT):
                neighbour.link.close()
                neighbour.sender.close()
        with self.changed:
            self.changed.notify_all()
