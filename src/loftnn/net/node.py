"""This process in the network: one port, on which all its channels talk to the other ranks."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from loftnn.net.channel import FAREWELL, Channel, Listener
from loftnn.net.dialling import Dialler
from loftnn.net.identity import PeerId
from loftnn.net.keys import Keys
from loftnn.net.peer import Event, Note, Peer, encode
from loftnn.net.reactor import Address, Connection, Reactor

_FAREWELL_SECONDS = 2.0


class Node:
    """Keeps in touch with the ranks that its channels talk to. Any thread may call it.

    It listens at `address`, and tells the others `own_host`. See `Dialler` for `job` and `known`.
    """

    def __init__(
        self,
        rank: int,
        address: Address,
        keys: Keys | None = None,
        job: str = "",
        known: Mapping[int, Address] = {},
        own_host: str = "127.0.0.1",
    ) -> None:
        self.identity, self.peers = PeerId.new(rank), dict[int, Peer]()
        self.reactor = Reactor(address, keys, lambda *a: self.dialler.accept(*a), self._beat)
        self.dialler = Dialler(
            self.identity, job, own_host, known, self.reactor, self.peers, self._on_greeted
        )
        self._channels = defaultdict[str, Channel](Channel)
        self._closed_channels: set[str] = set()
        self._former: set[PeerId] = set()
        # By peer and name: what takes a lane's connections, or else those that wait for it.
        self._lanes: dict[tuple[PeerId, str], Callable[[Connection], None]] = {}
        self._early: list[tuple[tuple[PeerId, str], Connection]] = []
        self._unconnected: set[tuple[PeerId, str]] = set()
        self._patience_seconds = 0.0
        self.reactor.start()

    def open(
        self,
        name: str,
        listener: Listener,
        timeout_seconds: float,
        status: Callable[[], Any] | None = None,
        lasting: bool = False,
    ) -> None:
        """Opens a channel, whose name the node must not have had before."""

        def begin() -> None:
            channel = self._channels[name]
            channel.listener, channel.status, channel.lasting = listener, status, lasting
            channel.timeout_seconds, early, channel.early = timeout_seconds, channel.early, []
            for peer in [peer for peer in self.peers.values() if peer.answered and not peer.ended]:
                channel.report(peer, Event.ARRIVED)
            for peer, note in early:
                channel.hear(peer, note)
            for peer in [peer for peer in self.peers.values() if peer.ending]:
                channel.report(peer, peer.ending)  # type: ignore[arg-type]

        self.reactor.soon(begin)

    def meet(self, channel: str, rank: int, incarnation: str | None = None) -> None:
        """Keeps in touch with that rank from now on."""
        self.reactor.soon(self._post, channel, rank, incarnation, b"")

    def send(self, channel: str, rank: int, note: Note, incarnation: str | None = None) -> None:
        """Queues a note. With `incarnation`, no other process of that rank gets it."""
        self.reactor.soon(self._post, channel, rank, incarnation, encode([channel, note]))

    def flood(self, channel: str, note: Note) -> None:
        """Sends to every rank that the channel has talked to."""
        self.reactor.soon(self._flood, channel, encode([channel, note]))

    def leave(self, name: str, patient: bool = False) -> None:
        """Closes a channel. If `patient`, `close` will sit out an outage to deliver its notes."""

        def end() -> None:
            for peer, count in self._channels[name].posted.items() if patient else ():
                peer.awaited = count
                self._patience_seconds = self._channels[name].timeout_seconds
            self._flood(name, encode([name, FAREWELL]))
            self._closed_channels.add(name)
            del self._channels[name]

        self.reactor.soon(end)

    def open_lane(self, to: PeerId, lane: str, take: Callable[[Connection], None]) -> None:
        """Both ends call this. `take` gets one or two connections, on the path of the notes."""

        def begin() -> None:
            self._lanes[to, lane] = take
            self._unconnected.add((to, lane))
            for connection in [found for key, found in self._early if key == (to, lane)]:
                self._join_lane(to, lane, connection)
            self._dial_lanes()

        self.reactor.soon(begin)

    def close_lane(self, to: PeerId, lane: str, connections: list[Connection]) -> None:
        def end() -> None:
            self._lanes.pop((to, lane), None)
            self._unconnected.discard((to, lane))
            for connection in connections:
                connection.close()

        self.reactor.soon(end)

    def close(self) -> None:
        """Says farewell, and gives up the port."""
        said, start = threading.Event(), time.monotonic()

        def say() -> None:
            for peer in self.peers.values():
                peer.post(encode(["", FAREWELL]))
            said.set()

        def awaits(peer: Peer) -> bool:
            seconds, outbox = time.monotonic() - start, peer.outbox
            if outbox.acknowledged < min(peer.awaited, outbox.count):
                return seconds < max(self._patience_seconds, _FAREWELL_SECONDS)
            is_due = outbox.acknowledged < outbox.count and seconds < _FAREWELL_SECONDS
            return is_due and peer.in_contact

        self.reactor.soon(say)
        said.wait(_FAREWELL_SECONDS)
        while any(map(awaits, list(self.peers.values()))):
            time.sleep(0.002)
        while time.monotonic() < start + self._patience_seconds:  # others may not have finished
            if all(connection.closed for connection in self.dialler.forwarded):
                break
            time.sleep(0.01)
        self.reactor.close()

    def _peer(self, rank: int, incarnation: str | None = None) -> Peer:
        """The rank's present process. A new `incarnation` ends one that is out of contact."""
        peer = self.peers.get(rank)
        is_new = bool(incarnation) and (rank, incarnation) not in self._former
        if peer and is_new and peer.incarnation not in (None, incarnation) and not peer.in_contact:
            self._former.add(peer.identity)
            peer.end(Event.DIED)
            for connection in list(peer.connections):
                connection.close()
            peer = None
        if peer is None:
            peer = self.peers[rank] = Peer(rank, self._on_note, self._on_event, self._on_hang_up)
        peer.incarnation = peer.incarnation or incarnation
        return peer

    def _post(self, name: str, rank: int, incarnation: str | None, body: bytes) -> None:
        if name in self._closed_channels:
            return
        self._channels[name].ranks.add(rank)
        earlier, peer = self.peers.get(rank), self._peer(rank, incarnation)
        if incarnation in (None, peer.incarnation):
            peer.post(body)
            self._channels[name].posted[peer] = peer.outbox.count
        if peer is not earlier or not (body or peer.in_contact):
            self.dialler.pursue(peer)

    def _flood(self, name: str, body: bytes) -> None:
        for rank in self._channels[name].ranks if name not in self._closed_channels else ():
            self.peers[rank].post(body)

    def _on_greeted(self, new: Connection, greeting: Note) -> None:
        other, dialler = PeerId(*greeting["identity"]), self.dialler
        if lane := greeting["lane"]:
            return self._join_lane(other, lane, new)
        rank, address = other.global_rank, tuple(greeting["address"])
        if rank == self.identity.global_rank or self._peer(*other).identity != other:
            text = f"Another process has rank {rank} in this job. Give each a RANK of its own."
            return new.close() if new.address else new.send(encode({"refused": text}))
        if (peer := self.peers[rank]).ended:
            return new.close()
        if not new.address:
            new.send(dialler.greeting(rank))
        dialler.refusals.pop(rank, None)
        seen = [(new.host, address[1])] if self.reactor.keys else []  # its router may forward that
        if new.via is None and dialler.learn(other, [address, *seen], new.host):
            for third in self.peers.values():
                self._introduce(third, [other] if third is not peer and third.answered else [])
        self._introduce(peer, [] if peer.answered else list(dialler.directory))
        peer.attach(new)
        peer.beat(self._statuses())
        dialler.pursue(peer)
        self._dial_lanes()

    def _dial_lanes(self) -> None:
        for to, lane in self._unconnected:
            peer = self.peers.get(to.global_rank)
            if peer and peer.in_contact and (own := peer.dialled) and own.address:
                self.dialler.dial(peer.rank, own.address, lane, own.via)

    def _introduce(self, peer: Peer, others: list[PeerId]) -> None:
        if entries := [[other, self.dialler.directory[other]] for other in others]:
            peer.post(encode(["", {"kind": "addresses", "entries": entries}]))

    def _join_lane(self, other: PeerId, lane: str, new: Connection) -> None:
        self._early = [
            entry for entry in self._early if entry[1] is not new and not entry[1].closed
        ]
        if take := self._lanes.get((other, lane)):
            if not new.address:
                new.send(self.dialler.greeting(other.global_rank, lane))
            self._unconnected.discard((other, lane))
            take(new)
        elif new.address:
            new.close()
        else:
            self._early.append(((other, lane), new))

    def _on_note(self, peer: Peer, content: Any) -> None:
        name, note = content
        if name in self._closed_channels:
            peer.post(b"" if note == FAREWELL else encode([name, FAREWELL]))
        elif name:
            self.reactor.call(self._channels[name].hear, peer, note)
        elif note == FAREWELL:
            peer.end(Event.LEFT)
        elif note["kind"] == "call":
            self.dialler.pursue(caller := self._peer(int(note["rank"])))
            self.dialler.dial_through(peer, caller.rank)
        else:
            for other, addresses in note["entries"]:
                if other[0] not in (self.identity.global_rank, peer.rank):
                    self.dialler.learn(PeerId(*other), addresses, peer.connections[-1].host)

    def _on_event(self, peer: Peer, event: Event) -> None:
        for channel in list(self._channels.values()):
            self.reactor.call(channel.report, peer, event)

    def _on_hang_up(self, peer: Peer) -> None:
        if not peer.ended:
            self.dialler.pursue(peer)

    def _statuses(self) -> bytes:
        return encode({name: c.status() for name, c in self._channels.items() if c.status})

    def _beat(self) -> None:
        self._dial_lanes()
        statuses, channels = self._statuses(), list(self._channels.values())
        for peer in list(self.peers.values()):
            if not peer.ended:
                peer.age()
                peer.beat(statuses)
                for channel in channels:
                    self.reactor.call(channel.watch, peer)
            if not peer.ended or any(c.lasting and peer.rank in c.ranks for c in channels):
                self.dialler.pursue(peer)
