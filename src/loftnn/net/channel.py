"""One conversation among those that share a process's connections."""

from collections.abc import Callable
from typing import Any, Protocol

from loftnn.net.peer import STALL_SECONDS, Event, Note, Peer

FAREWELL = {"kind": "farewell"}


class Listener(Protocol):
    """The owner of a channel. Its methods run on the reactor's thread, and must not block."""

    def on_note(self, peer: Peer, note: Note) -> None: ...

    def on_event(self, peer: Peer, event: Event) -> None: ...


class Channel:
    """What a node knows of a channel. Notes that come before it is opened wait in `early`.

    `status` gives what a heartbeat carries for it. If it is `lasting`, the node keeps looking for
    new processes of the `ranks` that it has met.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.status: Callable[[], Any] | None = None
        self.timeout_seconds, self.lasting = 0.0, False
        self.ranks: set[int] = set()
        self.posted: dict[Peer, int] = {}  # the count of a peer's outbox after the last note
        self.early: list[tuple[Peer, Note]] = []
        self._silent: set[int] = set()
        self._gone: dict[int, Peer] = {}

    def hear(self, peer: Peer, note: Note) -> None:
        if self.listener is None:
            self.early.append((peer, note))
        elif note == FAREWELL:
            self.report(peer, Event.LEFT)
        elif self._gone.get(peer.rank) is not peer:
            self.ranks.add(peer.rank)
            self.listener.on_note(peer, note)

    def report(self, peer: Peer, event: Event) -> None:
        if self.listener is None or self._gone.get(peer.rank) is peer:
            return
        if event in (Event.DIED, Event.LEFT):
            self._gone[peer.rank] = peer
            self.posted.pop(peer, None)
        self.listener.on_event(peer, event)

    def watch(self, peer: Peer) -> None:
        """Tells of a peer's silence. It is called once a beat."""
        if peer.stalled:
            self.report(peer, Event.STALLED)
        seconds = peer.quiet_seconds if peer.stalled else peer.outbox.idle_seconds
        if seconds < max(self.timeout_seconds, STALL_SECONDS):
            self._silent.discard(peer.rank)
        elif self.listener and peer.rank not in self._silent:
            self._silent.add(peer.rank)
            self.report(peer, Event.SILENT)
