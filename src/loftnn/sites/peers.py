"""The connections between the lowest ranks of sites, across outages and restarts."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.addresses import address_towards
from loftnn.comm.rendezvous import Rendezvous
from loftnn.configuration import Sites
from loftnn.errors import InputError, LoftError
from loftnn.net.background import Reassembler, send_in_background
from loftnn.net.link import Link
from loftnn.net.packing import pack, unpack
from loftnn.net.peer import Event, Note, Peer
from loftnn.net.reactor import BEAT_SECONDS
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
    status: dict[str, Any] = field(default_factory=dict)  # from its last heartbeat
    leads: bool = False  # its site
    ended: bool = False

    @property
    def term(self) -> int:
        return int(self.status.get("term", 0))

    @property
    def in_contact(self) -> bool:
        return self.leads and self.peer.in_contact and not self.ended


class SitePeers:
    """Keeps in touch with the other sites, and collects their messages in `neighbours`.

    `status` goes out with each heartbeat. It is None unless this rank leads its site, and soon has
    a `term`, which rises with each recovery. With `any_leads`, that may be any rank of a site.
    """

    def __init__(
        self, sites: Sites, rendezvous: Rendezvous, budget: MemoryBudget, any_leads: bool
    ) -> None:
        self._process, self._node, self.budget = rendezvous.process, rendezvous.node, budget
        self._leaders = {
            rank: site
            for site, ranks in enumerate(sites.ranks)
            for rank in (ranks if any_leads else ranks[:1])
            if self._process.rank not in ranks
        }
        self._all: dict[int, Neighbour] = {}  # by rank, those that no longer lead too
        self.neighbours: dict[int, Neighbour] = {}  # by site
        is_first = any(ranks[0] == self._process.rank for ranks in sites.ranks)
        self.status: dict[str, Any] | None = {} if is_first else None
        self.failure: LoftError | None = None
        self.changed = threading.Condition()
        self.started_at = self.active_at = time.monotonic()
        self._channel, self._seconds = (
            rendezvous.channel_name("sites"),
            self._process.timeout.total_seconds(),
        )
        self._node.open(self._channel, self, self._seconds, lambda: self.status, lasting=True)
        for rank in self._leaders:
            self._node.meet(self._channel, rank)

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
            True,  # coded
        )

    def tell(self, to: Neighbour, note: Note) -> None:
        self._node.send(self._channel, to.peer.rank, note, to.peer.incarnation)

    def wait(self) -> None:
        with self.changed:
            self.changed.wait(BEAT_SECONDS / 5)

    def close(self) -> None:
        self._node.leave(self._channel)
        for neighbour in list(self._all.values()):
            neighbour.link.close()
            neighbour.sender.close()

    def _neighbour(self, peer: Peer) -> Neighbour | None:
        if (site := self._leaders.get(peer.rank)) is None or not peer.connections:
            return None
        if peer.rank not in self._all or self._all[peer.rank].peer is not peer:
            inbox = Reassembler(self._store)
            link = Link(
                self._node,
                self._channel,
                peer.identity,
                address_towards(peer.connections[-1].host),
                self._seconds,
                torch.device("cpu"),
                on_message=lambda _, message: inbox.take(neighbour, message),
                on_progress=self._note_activity,
                on_broken=lambda _: None,  # the next contact builds it anew
            )
            neighbour = Neighbour(site, peer, link, self.budget.store())
            neighbour.sender.submit(int)  # a thread cannot start once Python is exiting
            self._all[peer.rank] = neighbour
        return self._all[peer.rank]

    def _hear_status(self, neighbour: Neighbour, status: dict[str, Any] | None) -> None:
        neighbour.status, neighbour.leads = status or {}, status is not None
        present = self.neighbours.get(neighbour.site)
        if neighbour.leads and not (
            present and present.in_contact and present.term > neighbour.term
        ):
            self.neighbours = {**self.neighbours, neighbour.site: neighbour}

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

    def on_note(self, peer: Peer, note: Note) -> None:
        if neighbour := self._neighbour(peer):
            if note["kind"] == "link":
                return neighbour.link.hear(note)
            if note["kind"] == "mismatch":
                self.failure = InputError(note["text"])
            neighbour.waiting = note["kind"] == "waiting"
            neighbour.trained_since = note["kind"] == "step"
            neighbour.last_wait = note if neighbour.waiting else neighbour.last_wait
            self._note_activity()

    def on_event(self, peer: Peer, event: Event) -> None:
        status = peer.statuses.get(self._channel)
        is_needed = peer.rank in self._all or None not in (status, self.status)
        if event is Event.BEAT and is_needed and (neighbour := self._neighbour(peer)):
            self._hear_status(neighbour, status)
            neighbour.link.on_heartbeat()
        for neighbour in (found for found in self._all.values() if found.peer is peer):
            if event is Event.BACK and self._process.rank < peer.rank:
                neighbour.link.reconnect()
            elif event in (Event.DIED, Event.LEFT):
                neighbour.ended = True
                neighbour.link.close(wait=False)
                neighbour.sender.close()
        with self.changed:
            self.changed.notify_all()
