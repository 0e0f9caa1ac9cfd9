"""Finding other ranks, and getting a connection to each: directly, or through a third rank.

Both ends of a connection begin with a greeting. A rank dials back whoever dials it, so a pair meets
if either direction works. With keys, both ends else dial a rank that they reach, which joins the
two connections and forwards their frames.
"""

import functools
import json
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from loftnn.host import is_loopback
from loftnn.net.identity import PeerId
from loftnn.net.peer import STALL_SECONDS, Event, Note, Peer, encode
from loftnn.net.reactor import Address, Connection, Reactor

VERSION = f"{version('loftnn')} (protocol 4)"
MOST_RANKS = 1 << 16
_DIRECT_SECONDS = 1.0  # before a pair asks a third rank
_DIALS_APART = 120  # beats, for a peer that is in contact in some other way


class Dialler:
    """`known` has the addresses that the environment gives. `job` tells other jobs' ranks apart.

    `on_greeted` gets each connection of a rank of this job, with its greeting.
    """

    def __init__(
        self,
        identity: PeerId,
        job: str,
        own_host: str,
        known: Mapping[int, Address],
        reactor: Reactor,
        peers: Mapping[int, Peer],
        on_greeted: Callable[[Connection, Note], None],
    ) -> None:
        self._identity, self._job, self._own_host = identity, job, own_host
        self._reactor, self._peers, self._on_greeted = reactor, peers, on_greeted
        self.known, self.directory = dict(known), dict[PeerId, list[Address]]()
        self.refusals: dict[int, list[Note]] = {}  # since that rank last answered
        self.on_guest: Callable[[Connection, Note], None] = lambda connection, _: connection.close()
        self.forwarded: list[Connection] = []  # one of each two that this rank has joined
        self._pending: dict[tuple[int, Address, str], Connection] = {}
        self._halves: dict[tuple[int, int, str], tuple[Connection, bytes]] = {}

    def greeting(self, to: int, lane: str = "", via: int | None = None) -> bytes:
        """A `lane` names a connection for tensors."""
        own = {"version": VERSION, "job": self._job, "identity": self._identity}
        address = self._own_host, self._reactor.port
        return encode({**own, "address": address, "to": to, "lane": lane, "via": via})

    def pursue(self, peer: Peer) -> None:
        """Dials, unless it has a sound direct connection. It is called once a beat."""
        if self._is_reached(peer):
            return
        peer.dials += 1
        if not (peer.in_contact and peer.dials & (peer.dials - 1) and peer.dials % _DIALS_APART):
            for address in self._addresses(peer):
                if self._is_dialling(peer.rank, address):  # probes would slow a busy rank further
                    continue
                on_refused = functools.partial(self._on_refused, peer, address)
                on_open = functools.partial(self.dial, peer.rank)
                self._reactor.probe(address, on_open, on_refused, careful=peer.rebuffs > 0)
        is_lost = peer.quiet_seconds >= _DIRECT_SECONDS and not peer.in_contact
        is_stale = any(found.stale and found.via is not None for found in peer.connections)
        if self._reactor.keys and (is_lost or is_stale) and self._latest(peer.rank):
            reached = [p for _, p in sorted(self._peers.items()) if self._is_reached(p)]
            if reached and not peer.ended:
                self.dial_through(reached[peer.dials // 8 % len(reached)], peer.rank)

    def dial_through(self, forwarder: Peer, rank: int) -> None:
        if forwarder.address:
            self.dial(rank, forwarder.address, via=forwarder.rank)

    def dial(self, rank: int, address: Address, lane: str = "", via: int | None = None) -> None:
        key, peer = (rank, address, lane), self._peers[rank]
        if self._is_dialling(*key) or (not lane and self._is_reached(peer)):
            return
        new = self._pending[key] = self._reactor.dial(address, self.greeting(rank, lane, via))

        def settle() -> None:
            if self._pending.get(key) is new:
                del self._pending[key]
                peer.rebuffs = 0 if new.answered else peer.rebuffs + (via is None)
                if peer.hung_up and peer.rebuffs == 1:  # a dying process closes its port last
                    self.pursue(peer)

        def answer(frame: memoryview) -> None:
            settle()
            if "refused" in (greeting := json.loads(bytes(frame))):
                self.refusals.setdefault(rank, []).append(greeting)
                del self.refusals[rank][:-100]
                if greeting.get("ended") and peer.answered and via is None:
                    peer.end(Event.DIED)
                return new.close()
            self._check(greeting)
            self._on_greeted(new, greeting)

        new.via, new.on_frame, new.on_close = via, answer, settle

    def accept(self, new: Connection, frame: memoryview) -> None:
        """Takes the first frame of a connection that another process has dialled."""
        greeting, own = json.loads(bytes(frame)), self._identity.global_rank
        if "guest" in greeting and self._reactor.keys:
            return self.on_guest(new, greeting)
        rank, new.on_frame = self._check(greeting), lambda _: None
        if (theirs := str(greeting["version"])[:80]) != VERSION:
            text = f"Rank {own} runs LoftNN {VERSION}, and rank {rank} runs {theirs}."
            refusal = {"refused": f"{text} Install one version on all.", "final": True}
            self.refusals[rank] = [refusal]
            new.send(encode(refusal))
        elif greeting["via"] is None and greeting["to"] == own:
            self._on_greeted(new, greeting)
        elif greeting["via"] == own and self._reactor.keys:
            self._forward(new, bytes(frame), rank, greeting["to"], greeting["lane"])
        else:
            new.close()

    def learn(self, identity: PeerId, addresses: Any, seen_at: str) -> bool:
        """Notes where a process may be reached, as told from `seen_at`. Tells if that is news."""
        found = [(seen_at if is_loopback(host) else host, int(port)) for host, port in addresses]
        before = self.directory.pop(identity, [])
        self.directory[identity] = list(dict.fromkeys([*found, *before]))[:4]
        for old in [other for other in self.directory if other[0] == identity[0]][:-3]:
            del self.directory[old]
        return not set(found) <= set(before)

    def _check(self, greeting: Note) -> int:
        (rank, incarnation), (host, port) = greeting["identity"], greeting["address"]
        kinds = tuple(map(type, (rank, port, incarnation, host, greeting["lane"])))
        if kinds != (int, int, str, str, str) or greeting["job"] != self._job:
            raise ValueError("it is no rank of this job")
        if not (0 <= rank < MOST_RANKS and 0 < port < 65536 and 0 < len(incarnation + host) < 99):
            raise ValueError("there is no such rank")
        return int(rank)

    def _forward(self, new: Connection, greeting: bytes, rank: int, to: int, lane: str) -> None:
        if half := self._halves.pop((to, rank, lane), None):
            for one, other, first in ((new, *half), (half[0], new, greeting)):
                one.on_frame, one.on_close = other.send, other.close
                one.send(first)
            self.forwarded = [found for found in (*self.forwarded, new) if not found.closed]
        elif (target := self._peers.get(to)) and target.in_contact:
            key = rank, to, lane
            if earlier := self._halves.pop(key, None):
                earlier[0].close()
            self._halves[key] = new, greeting
            new.on_close = functools.partial(self._halves.pop, key, None)  # type: ignore[assignment]
            if not lane:
                target.post(encode(["", {"kind": "call", "rank": rank}]))

    def _is_dialling(self, rank: int, address: Address, lane: str = "") -> bool:
        earlier = self._pending.get((rank, address, lane))
        return bool(earlier and time.monotonic() < earlier.opened_at + STALL_SECONDS)

    def _is_reached(self, peer: Peer) -> bool:
        own = peer.dialled
        return bool(own and own.via is None and not (own.stale or peer.ended))

    def _latest(self, rank: int) -> list[Address]:
        found = [addresses for other, addresses in self.directory.items() if other[0] == rank]
        return found[-1] if found else []

    def _addresses(self, peer: Peer) -> set[Address]:
        found = (not peer.ended and self.directory.get(peer.identity)) or self._latest(peer.rank)
        return {*found, *filter(None, [peer.address, self.known.get(peer.rank)])}

    def _on_refused(self, peer: Peer, address: Address) -> None:
        # A router or a firewall refuses too, so with keys only a proven address counts. Few of
        # them also reset the connection that was there before.
        listed = not self._reactor.keys and address in self.directory.get(peer.identity, ())
        is_cut_off = not peer.connections and (peer.hung_up or not peer.answered)
        if (address == peer.address or listed) and is_cut_off:
            peer.end(Event.DIED)
