"""Short JSON notes between ranks, which arrive once and in order across any outage.

A rank sends notes on a connection that it dialled, and dials back whoever dials it. The other
direction of that connection carries nothing but heartbeats, which also confirm the notes. When
they stop, the rank keeps dialling anew, since TCP would wait up to two minutes to try again.
"""

import asyncio
import contextlib
import enum
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from loftnn.net import wire
from loftnn.net.identity import PeerId
from loftnn.net.wire import Address, Note

BEAT_SECONDS = 0.5
STALL_SECONDS = 2.0
_DIAL_SECONDS = 10.0
_FAREWELL_SECONDS = 2.0
_LONGEST_NOTE_BYTES = 64 << 20
_LONGEST_BEAT_BYTES = 1 << 20
_LONGEST_GREETING_BYTES = 512
_MOST_STRANGERS = 256
_BROKEN = (OSError, ValueError, LookupError, TypeError, asyncio.TimeoutError)


class Event(enum.Enum):
    """What the heartbeats tell about a peer."""

    ARRIVED = enum.auto()  # a process of that rank answers for the first time
    BEAT = enum.auto()
    STALLED = enum.auto()  # again with each heartbeat that is missing
    BACK = enum.auto()
    SILENT = enum.auto()  # for the whole timeout
    DIED = enum.auto()
    LEFT = enum.auto()


@dataclass
class Peer:
    """The state of the connections to one other process. `rank` is its number in the whole job."""

    rank: int
    address: Address
    incarnation: str | None = None
    status: Any = None  # from its last heartbeat
    quiet_seconds: float = 0.0
    ended: bool = False
    answered: bool = False
    hung_up: bool = False
    sent: int = 0
    received: int = 0
    unconfirmed: deque[bytes] = field(default_factory=deque)
    posted: asyncio.Event = field(default_factory=asyncio.Event)
    outgoing: "asyncio.Task[None] | None" = None
    incoming: "asyncio.Task[Any] | None" = None

    @property
    def identity(self) -> PeerId:
        return PeerId(self.rank, self.incarnation or "")

    @property
    def stalled(self) -> bool:
        return self.quiet_seconds >= STALL_SECONDS

    @property
    def in_contact(self) -> bool:
        return self.answered and not (self.stalled or self.ended)

    @property
    def connected(self) -> bool:
        return self.outgoing is not None and not self.outgoing.done()


class Control:
    """Sends notes and heartbeats to other ranks, and reports who arrives, stalls or ends.

    The callbacks run on this object's thread, and must not block. `status` gives what a
    heartbeat carries. With `lasting`, a peer's process may start late, and again after its end.
    """

    def __init__(
        self,
        identity: PeerId,
        listener: socket.socket,
        token: str,
        timeout_seconds: float,
        *,
        address_of: Callable[[int, str], Address],
        on_note: Callable[[Peer, Note], None],
        on_event: Callable[[Peer, Event], None],
        status: Callable[[], Any] = lambda: None,
        lasting: bool = False,
    ) -> None:
        """`address_of` gets a rank that has dialled this one, and the host that it came from."""
        rank, self.incarnation = identity
        self.peers: dict[int, Peer] = {}
        self._listener, self._token, self._timeout_seconds = listener, token, timeout_seconds
        self._greeting = wire.encode(
            {"rank": rank, "token": token, "incarnation": self.incarnation}
        )
        self._address_of, self._status, self._lasting = address_of, status, lasting
        self._on_note, self._on_event = on_note, on_event
        self._former_incarnations: set[str | None] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._strangers: deque[asyncio.Task[None]] = deque()
        self._loop = asyncio.new_event_loop()
        self._closing, self._patient, self._over = asyncio.Event(), False, False
        self._thread = threading.Thread(target=self._run, name="loftnn-control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def meet(self, rank: int, host: str = "", incarnation: str | None = None) -> None:
        """Keeps in touch with that rank from now on."""
        self._soon(self._meet, rank, host, incarnation)

    def send(self, rank: int, note: Note, incarnation: str | None = None) -> None:
        """Queues a note. With `incarnation`, no other process of that rank gets the note."""
        self._soon(self._post, rank, wire.encode(note), incarnation)

    def flood(self, note: Note) -> None:
        """Sends to every rank that this one is in touch with."""
        self._soon(self._post_to_all, wire.encode(note))

    def close(self, patient: bool = False) -> None:
        """Says farewell. If `patient`, it sits out an outage to deliver what is queued."""
        self._patient = patient
        self._soon(self._closing.set)
        self._thread.join(patient * self._timeout_seconds + 2 * _FAREWELL_SECONDS)

    def _soon(self, function: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # already closed
            self._loop.call_soon_threadsafe(function, *args)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_dialling(self, peer: Peer) -> None:
        # Once it is over, the loop would end before the task.
        if not self._over and (self._lasting or not peer.ended):
            self._spawn(self._dial(peer))

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            self._listener.close()

    async def _serve(self) -> None:
        self._spawn(self._accept())
        self._spawn(self._watch())
        await self._closing.wait()
        self._post_to_all(wire.encode({"kind": "farewell"}))
        deadline = self._loop.time() + _FAREWELL_SECONDS
        while any(self._awaits(peer, self._loop.time() > deadline) for peer in self.peers.values()):
            await asyncio.sleep(0.005)
        self._over = True
        while self._tasks:  # before Python 3.12, wait_for can swallow a cancellation
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.05)

    def _awaits(self, peer: Peer, late: bool) -> bool:
        if peer.ended or not peer.unconfirmed:
            return False
        if self._patient and len(peer.unconfirmed) > 1:
            return peer.quiet_seconds < self._timeout_seconds
        return not (late or peer.stalled or (self._lasting and not peer.answered))

    def _meet(self, rank: int, host: str = "", incarnation: str | None = None) -> Peer:
        if rank not in self.peers:
            self.peers[rank] = Peer(rank, self._address_of(rank, host), incarnation)
            self._start_dialling(self.peers[rank])
        return self._living(rank, incarnation) if incarnation else self.peers[rank]

    def _living(self, rank: int, incarnation: str) -> Peer:
        peer = self.peers[rank]
        if (
            peer.incarnation not in (None, incarnation)
            and incarnation not in self._former_incarnations
        ):
            self._former_incarnations.add(peer.incarnation)
            self._end(peer, Event.DIED)
            peer = self.peers[rank] = Peer(rank, peer.address)
        peer.incarnation = peer.incarnation or incarnation
        return peer

    def _post(self, rank: int, body: bytes, incarnation: str | None = None) -> None:
        peer = self._meet(rank)
        if not peer.ended and incarnation in (None, peer.incarnation):
            peer.unconfirmed.append(body)
            peer.sent += 1
            peer.posted.set()

    def _post_to_all(self, body: bytes) -> None:
        for rank in self.peers:
            self._post(rank, body)

    def _end(self, peer: Peer, event: Event) -> None:
        if not peer.ended:
            peer.ended = True
            peer.unconfirmed.clear()
            if peer.outgoing:
                peer.outgoing.cancel()
            self._on_event(peer, event)

    async def _watch(self) -> None:
        while True:
            # Counted in beats, so that a pause of this process is no silence of the others.
            await asyncio.sleep(BEAT_SECONDS)
            for peer in list(self.peers.values()):
                before, peer.quiet_seconds = peer.quiet_seconds, peer.quiet_seconds + BEAT_SECONDS
                if peer.stalled or not peer.connected:
                    self._start_dialling(peer)
                if peer.stalled and not peer.ended:
                    self._on_event(peer, Event.STALLED)
                    if before < max(self._timeout_seconds, STALL_SECONDS) <= peer.quiet_seconds:
                        self._on_event(peer, Event.SILENT)

    async def _dial(self, peer: Peer) -> None:
        async def greet() -> Note:
            await self._loop.sock_connect(connection, peer.address)
            await wire.write(connection, self._greeting)
            return (await wire.read(connection, _LONGEST_BEAT_BYTES))[1]

        replaced = peer.outgoing
        with contextlib.suppress(*_BROKEN), wire.socket_for(peer.address) as connection:
            try:
                beat = await asyncio.wait_for(greet(), _DIAL_SECONDS)
            except ConnectionRefusedError:
                # A firewall can refuse a new connection too, but few of them reset the old one.
                if peer.hung_up or not (peer.answered or (self._lasting and not peer.incarnation)):
                    self._end(peer, Event.DIED)
                return
            found = self._living(peer.rank, str(beat["incarnation"]))
            first = found.outgoing is (replaced if found is peer else None)
            if first and found.incarnation == beat["incarnation"] and not found.ended:
                await self._talk(found, connection, beat)

    async def _talk(self, peer: Peer, connection: socket.socket, beat: Note) -> None:
        if peer.outgoing:
            peer.outgoing.cancel()
        peer.outgoing = asyncio.current_task()
        event, peer.answered = Event.BACK if peer.answered else Event.ARRIVED, True
        peer.hung_up = False
        writing = self._spawn(self._write(peer, connection))
        try:
            while True:
                while peer.sent - len(peer.unconfirmed) < min(peer.sent, beat["received"]):
                    peer.unconfirmed.popleft()
                # After a stall only a new connection counts: this one's notes may be stuck.
                if event is not Event.BEAT or not peer.stalled:
                    peer.status, peer.quiet_seconds = beat["status"], 0.0
                    self._on_event(peer, event)
                event, beat = Event.BEAT, (await wire.read(connection, _LONGEST_BEAT_BYTES))[1]
        except _BROKEN as error:
            peer.hung_up = isinstance(error, (ConnectionResetError, BrokenPipeError))
            self._loop.call_later(0.01, self._start_dialling, peer)
        finally:
            writing.cancel()
            await asyncio.wait([writing])

    async def _write(self, peer: Peer, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await wire.write(connection, b"{}")  # of all that were dialled, this one counts
            number = 0
            while not peer.ended:
                confirmed = peer.sent - len(peer.unconfirmed)
                if (number := max(number, confirmed)) < peer.sent:
                    number += 1
                    await wire.write(connection, peer.unconfirmed[number - confirmed - 1], number)
                else:
                    peer.posted.clear()
                    await peer.posted.wait()

    async def _accept(self) -> None:
        while True:
            try:
                self._strangers.append(self._spawn(self._read(await wire.accept(self._listener))))
            except OSError:  # such as too many open files
                await asyncio.sleep(0.05)
            await asyncio.sleep(0)
            if len(self._strangers) > _MOST_STRANGERS:
                self._strangers.popleft().cancel()

    async def _read(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(*_BROKEN):
            try:
                peer = await asyncio.wait_for(self._answer(connection), _DIAL_SECONDS)
            finally:
                with contextlib.suppress(ValueError):
                    self._strangers.remove(asyncio.current_task())  # type: ignore[arg-type]
            if peer.incoming:
                peer.incoming.cancel()
            peer.incoming = asyncio.current_task()
            beating = self._spawn(self._keep_beating(peer, connection))
            try:
                while not peer.ended:
                    number, note = await wire.read(connection, _LONGEST_NOTE_BYTES)
                    if number == peer.received + 1:
                        peer.received = number
                        if note["kind"] != "farewell":
                            self._on_note(peer, note)
                            continue
                        self._end(peer, Event.LEFT)
                        await self._beat(peer, connection)
            finally:
                beating.cancel()
                await asyncio.wait([beating])

    async def _answer(self, connection: socket.socket) -> Peer:
        _, greeting = await wire.read(connection, _LONGEST_GREETING_BYTES)
        rank, incarnation = greeting["rank"], greeting["incarnation"]
        if greeting["token"] != self._token or (type(rank), type(incarnation)) != (int, str):
            raise ValueError("it is no rank of this job")
        peer = self._meet(rank, connection.getpeername()[0], incarnation)
        if peer.incarnation != incarnation:
            raise ValueError("that process has ended")
        await self._beat(peer, connection)
        await wire.read(connection, _LONGEST_GREETING_BYTES)
        if peer.stalled or not peer.connected:
            self._start_dialling(peer)
        return peer

    async def _keep_beating(self, peer: Peer, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                await asyncio.sleep(BEAT_SECONDS)
                await self._beat(peer, connection)

    async def _beat(self, peer: Peer, connection: socket.socket) -> None:
        beat = {
            "incarnation": self.incarnation,
            "received": peer.received,
            "status": self._status(),
        }
        await wire.write(connection, wire.encode(beat))
