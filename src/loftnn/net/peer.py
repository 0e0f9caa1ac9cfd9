"""The heartbeats and the notes between two processes, on whichever connection is the newest."""

import enum
import functools
import json
import struct
from collections.abc import Callable
from typing import Any

from loftnn.net.identity import PeerId
from loftnn.net.outbox import Outbox
from loftnn.net.reactor import BEAT_SECONDS, Address, Connection

Note = dict[str, Any]

STALL_SECONDS = 2.0
_TCP_SECONDS = 15.0  # no system gives up on a connection sooner
_PART_BYTES = 8 << 10  # each part of a note is a sign of life, on a thin link too
_HEADER = struct.Struct("<QQB")  # the count of parts received, this part's number, and its kind
_BEAT, _RECEIPT, _PART, _LAST_PART = range(4)


class Event(enum.Enum):
    """What the heartbeats tell about a peer."""

    ARRIVED = enum.auto()  # a process of that rank answers for the first time
    BEAT = enum.auto()
    STALLED = enum.auto()  # again with each heartbeat that is missing
    BACK = enum.auto()  # or on another path
    SILENT = enum.auto()  # for the whole timeout; or it has taken no note for that long
    DIED = enum.auto()
    LEFT = enum.auto()


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class Peer:
    """One other process. `rank` is its number in the whole job. Notes arrive once and in order."""

    def __init__(
        self, rank: int, on_note: Callable[["Peer", Any], None], on_event: Any, on_hang_up: Any
    ) -> None:
        self.rank, self._on_note, self._on_event = rank, on_note, on_event
        self._on_hang_up = on_hang_up
        self.incarnation: str | None = None
        self.address: Address | None = None  # at which a direct dial has reached it
        self.connections: list[Connection] = []
        self.statuses: dict[str, Any] = {}  # from its last heartbeat, by channel
        self.quiet_seconds, self.outbox = 0.0, Outbox()
        self.ending: Event | None = None
        self.answered = self.hung_up = False
        self.dials = self.rebuffs = 0  # of late; and how many in a row were closed unanswered
        self.awaited = 0  # a process that leaves sits out an outage to deliver this many parts
        self._received, self._arriving = 0, bytearray()

    @property
    def identity(self) -> PeerId:
        return PeerId(self.rank, self.incarnation or "")

    @property
    def ended(self) -> bool:
        return self.ending is not None

    @property
    def stalled(self) -> bool:
        return self.quiet_seconds >= STALL_SECONDS

    @property
    def in_contact(self) -> bool:
        return bool(self.connections) and not (self.stalled or self.ended)

    @property
    def dialled(self) -> Connection | None:
        """The newest connection that this end has opened."""
        return next((found for found in reversed(self.connections) if found.address), None)

    def attach(self, new: Connection) -> None:
        """Goes on with that connection, unless it is forwarded and a direct one works."""
        direct = new.via is None
        if not direct and any(old.via is None and not old.stale for old in self.connections):
            return new.close()
        is_back = not self.in_contact or self.connections[-1].via != new.via
        for old in list(self.connections):
            if old.stale or (old.address and (new.address or (direct and old.via is not None))):
                self.connections.remove(old)
                old.close()
        self.connections.append(new)
        new.on_frame, new.on_close = self._take, functools.partial(self._lose, new)
        self.address = new.address if direct and new.address else self.address
        event, self.answered = Event.BACK if self.answered else Event.ARRIVED, True
        self.quiet_seconds, self.hung_up, self.dials, self.rebuffs = 0.0, False, 0, 0
        self._send_again()
        if is_back:
            self._on_event(self, event)

    def post(self, body: bytes) -> None:
        for start in range(0, len(body), _PART_BYTES) if not self.ended else ():
            part = body[start : (end := start + _PART_BYTES)]
            self.outbox.put((_PART if end < len(body) else _LAST_PART, part), len(part))
        self._flush()

    def beat(self, statuses: bytes) -> None:
        self._send(0, _BEAT, statuses)

    def age(self) -> None:
        """Counts one beat. So a pause of this process is no silence of the other."""
        self.outbox.age(BEAT_SECONDS * self.in_contact)
        self.quiet_seconds += BEAT_SECONDS
        for connection in self.connections if self.stalled else ():
            connection.stale = True

    def end(self, event: Event) -> None:
        if not self.ended:
            self.ending, self.outbox = event, Outbox()
            self._send(0, _RECEIPT, b"")
            self._on_event(self, event)

    def _send(self, number: int, kind: int, body: bytes) -> None:
        if self.connections:
            self.connections[-1].send(_HEADER.pack(self._received, number, kind) + body)

    def _flush(self) -> None:
        for number, (kind, part) in self.outbox.due() if self.connections else ():
            self._send(number, kind, part)

    def _send_again(self) -> None:
        self.outbox.rewind()
        self._flush()

    def _lose(self, connection: Connection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            # Neither a forwarder's end nor TCP giving up tells anything of the peer.
            self.hung_up = connection.via is None and self.quiet_seconds < _TCP_SECONDS
            self.dials = 0
            self._send_again()
            self._on_hang_up(self)

    def _take(self, frame: memoryview) -> None:
        received, number, kind = _HEADER.unpack_from(frame)
        if self.ended:
            return
        was_stalled, self.quiet_seconds = self.stalled, 0.0
        if list(self.outbox.acknowledge(received)):
            self._flush()
        if was_stalled:
            self._on_event(self, Event.BACK)
        if kind == _BEAT:
            self.statuses = dict(json.loads(bytes(frame[_HEADER.size :])))
            self._on_event(self, Event.BEAT)
        elif kind != _RECEIPT and number == self._received:
            self._received += 1
            self._arriving += frame[_HEADER.size :]
            if kind == _LAST_PART:
                body, self._arriving = self._arriving, bytearray()
                self._on_note(self, json.loads(body))
