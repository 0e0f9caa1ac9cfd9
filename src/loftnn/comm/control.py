"""Short JSON notes between ranks, on TCP connections of their own.

A rank writes only on connections that it dialled, and dials back whoever dials it. So notes
from one rank arrive in order, and the end of its connection tells whether it left or died.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

Note = dict[str, Any]

_LENGTH = struct.Struct("<I")
_LONGEST_NOTE_BYTES = 64 << 20
_LONGEST_GREETING_BYTES = 256
_GREETING_SECONDS = 30.0
_FAREWELL_SECONDS = 2.0

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _release_in_child() -> None:
    # A forked loader worker would keep a dead rank's connections open, and hide its death.
    null = os.open(os.devnull, os.O_RDWR)
    for inherited in list(_sockets):
        if inherited.fileno() >= 0:
            os.dup2(null, inherited.fileno())
    os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=_family(host), backlog=1024)


class Control:
    """The callbacks run on this object's thread, and must not block.

    `on_end(peer, clean)` tells that a peer's connection ended, and `on_unreachable(peer, why)`
    that a peer could not be dialled.
    """

    def __init__(
        self,
        rank: int,
        listener: socket.socket,
        addresses: Sequence[tuple[str, int]],
        token: str,
        timeout_seconds: float,
        on_note: Callable[[int, Note], None],
        on_end: Callable[[int, bool], None],
        on_unreachable: Callable[[int, str], None],
    ) -> None:
        self._rank, self._listener, self._addresses = rank, listener, addresses
        self._token, self._timeout_seconds = token, timeout_seconds
        self._on_note, self._on_end, self._on_unreachable = on_note, on_end, on_unreachable
        self._outboxes: dict[int, asyncio.Queue[bytes | None]] = {}
        self._heard: set[int] = set()
        self._writers: set[asyncio.Task[None]] = set()
        self._readers: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="loftnn-control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, peer: int, note: Note) -> None:
        """Never blocks. Connects on first use."""
        self._soon(self._post, peer, _encode(note))

    def flood(self, note: Note) -> None:
        """Sends to every rank that this one has talked to."""
        data = _encode(note)
        self._soon(self._post_to_all, data)

    def close(self) -> None:
        """Sends what is queued, and says farewell."""
        self._soon(self._closing.set)
        self._thread.join(2 * _FAREWELL_SECONDS)

    def _soon(self, function: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # already closed
            self._loop.call_soon_threadsafe(function, *args)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            self._listener.close()

    async def _serve(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await self._closing.wait()
        for outbox in self._outboxes.values():
            outbox.put_nowait(_encode({"kind": "farewell"}))
            outbox.put_nowait(None)
        if self._writers:
            await asyncio.wait(self._writers, timeout=_FAREWELL_SECONDS)
        tasks = [accepting, *self._writers, *self._readers]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _post(self, peer: int, data: bytes) -> None:
        self._outbox(peer).put_nowait(data)

    def _post_to_all(self, data: bytes) -> None:
        for outbox in self._outboxes.values():
            outbox.put_nowait(data)

    def _outbox(self, peer: int) -> "asyncio.Queue[bytes | None]":
        if peer not in self._outboxes:
            self._outboxes[peer] = asyncio.Queue()
            self._writers.add(self._loop.create_task(self._write(peer)))
        return self._outboxes[peer]

    async def _write(self, peer: int) -> None:
        host, port = self._addresses[peer]
        with socket.socket(_family(host)) as connection:
            _sockets.add(connection)
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                dial = self._loop.sock_connect(connection, (host, port))
                await asyncio.wait_for(dial, self._timeout_seconds)
                data: bytes | None = _encode({"rank": self._rank, "token": self._token})
                while data is not None:
                    await self._loop.sock_sendall(connection, data)
                    data = await self._outboxes[peer].get()
            except (OSError, asyncio.TimeoutError) as error:
                if peer not in self._heard:  # else its own connection tells how it ended
                    self._on_unreachable(peer, f"{host}:{port}: {str(error) or 'no answer'}")

    async def _accept(self) -> None:
        _sockets.add(self._listener)
        self._listener.setblocking(False)
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = await self._loop.sock_accept(self._listener)
                _sockets.add(connection)
                task = self._loop.create_task(self._read(connection))
                self._readers.add(task)
                task.add_done_callback(self._readers.discard)

    async def _read(self, connection: socket.socket) -> None:
        with connection:
            try:
                greeting = await asyncio.wait_for(
                    self._next(connection, _LONGEST_GREETING_BYTES), _GREETING_SECONDS
                )
                if greeting["token"] != self._token:
                    return
                peer = int(greeting["rank"])
            except (OSError, ValueError, LookupError, TypeError, asyncio.TimeoutError):
                return  # not a rank of this job
            self._heard.add(peer)
            self._outbox(peer)
            while True:
                try:
                    note = await self._next(connection, _LONGEST_NOTE_BYTES)
                except (OSError, ValueError):
                    return self._on_end(peer, False)
                if note["kind"] == "farewell":
                    return self._on_end(peer, True)
                self._on_note(peer, note)

    async def _next(self, connection: socket.socket, longest_bytes: int) -> Note:
        (length,) = _LENGTH.unpack(await self._exactly(connection, _LENGTH.size))
        if length > longest_bytes:
            raise ValueError("the note is too long")
        note: Note = json.loads(await self._exactly(connection, length))
        return note

    async def _exactly(self, connection: socket.socket, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (chunk := await self._loop.sock_recv(connection, count - len(data))):
                raise ConnectionResetError
            data += chunk
        return data


def _encode(note: Note) -> bytes:
    body = json.dumps(note, separators=(",", ":")).encode()
    return _LENGTH.pack(len(body)) + body
