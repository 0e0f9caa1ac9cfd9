"""TCP connections through ZeroMQ, on one port and one thread. With keys, they use CURVE.

This file alone deals with how ZeroMQ behaves:

- It loses frames when it reconnects, so it never does: each dial is one connection.
- It does not say why a dial failed, so a plain socket probes first.
- A listener cannot drop a connection, and tells of an end only by its file descriptor.
- A CURVE server accepts any client, unless a ZAP handler checks the key.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from loftnn.host import allow_open_files
from loftnn.net.keys import Keys

Address = tuple[str, int]

BEAT_SECONDS = 0.5
FRAME_BYTES = 512 << 10  # and a header
_DIAL_SECONDS, _PROBE_SECONDS, _READ_SECONDS = 15, 5, 0.05
_MOST_STRANGERS = 128  # each can make ZeroMQ allocate one frame
_MOST_FILES = 8192  # a dial takes four or more
_OPENED = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED
_CLOSED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED

log = logging.getLogger("loftnn")


class Connection:
    """Carries frames in order until it closes. `address` is set at the end that has dialled.

    It is for the reactor's thread only. A frame for which `on_frame` raises closes it.
    """

    def __init__(self, host: str, address: Address | None, send: Any, close: Any) -> None:
        self.host, self.address, self._send, self._close = host, address, send, close
        self.on_frame: Callable[[memoryview], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self.opened_at, self.answered, self.closed = time.monotonic(), False, False
        self.via: int | None = None  # the rank that forwards it
        self.stale = False  # it has been through an outage, after which TCP may wait for minutes

    def send(self, frame: bytes | memoryview) -> None:
        if not self.closed:
            self._send(frame)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._close()
            self.on_close()

    def take(self, frame: memoryview) -> None:
        self.answered = True
        try:
            if not self.closed:
                self.on_frame(frame)
        except Exception:
            log.debug("A frame from %s cannot be used.", self.host, exc_info=True)
            self.close()


class Reactor:
    """Listens at `address`, if any. Other threads may call only `start`, `soon` and `close`."""

    def __init__(
        self,
        address: Address | None,
        keys: Keys | None,
        on_first_frame: Callable[[Connection, memoryview], None],
        on_beat: Callable[[], None],
    ) -> None:
        self.keys, self._on_first_frame, self._on_beat = keys, on_first_frame, on_beat
        context = self._context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, _MOST_FILES)
        allow_open_files(_MOST_FILES)
        context.linger = context.sndhwm = context.rcvhwm = 0  # the outboxes bound the queues
        context.maxmsgsize, context.handshake_ivl = FRAME_BYTES + 1024, 1000 * _DIAL_SECONDS
        context.tcp_keepalive, context.tcp_keepalive_idle = 1, 60
        context.backlog, context.reconnect_ivl = 1024, 2**30
        self._poller, self._readers = zmq.Poller(), dict[Any, Callable[[], None]]()
        self._tasks, self._is_woken, self._is_over = deque[Any](), False, False
        self._descriptors: set[int] = set()
        self._strangers: dict[int, None] = {}  # descriptors, the oldest first
        self._accepted: dict[int, bytes] = {}  # the other descriptors, with their routing ids
        self._incoming: dict[bytes, Connection] = {}
        self._ended: list[bytes] = []
        self._outgoing: set[Connection] = set()
        self.port = self._listen(*address) if address else 0
        self._wakeup, self._waker = socket.socketpair()
        self._watch(self._wakeup.fileno(), self._run_tasks)
        self._thread = threading.Thread(target=self._run, name="loftnn-network", daemon=True)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def soon(self, function: Callable[..., Any], *args: Any) -> None:
        """Has the reactor's thread call that, unless it is closed."""
        self._tasks.append((function, args))
        if not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(OSError):
                self._waker.send(b"!")

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Calls that now. Its error is logged, and keeps nothing else from running."""
        try:
            function(*args)
        except Exception:
            log.exception("LoftNN's network thread has met an error, and goes on.")

    def close(self) -> None:
        self.soon(setattr, self, "_is_over", True)
        self._thread.join(5)

    def probe(self, address: Address, on_open: Any, on_refused: Any, careful: bool) -> None:
        """Tries an address, and gives `on_open` its numeric form. If `careful`, ZeroMQ must speak.

        It has a thread of its own, since a name may take long to resolve.
        """

        def attempt() -> None:
            try:
                with socket.create_connection(address, _PROBE_SECONDS) as plain:
                    if not careful or speaks_zeromq(plain):
                        self.soon(on_open, plain.getpeername()[:2])
            except (OSError, UnicodeError) as error:
                if isinstance(error, ConnectionRefusedError):
                    self.soon(on_refused)

        try:
            threading.Thread(target=attempt, name="loftnn-probe", daemon=True).start()
        except RuntimeError:  # Python is exiting
            attempt()

    def dial(self, address: Address, first_frame: bytes) -> Connection:
        """Opens a connection to a numeric address. It closes unless it is answered in time."""
        dealer = self._context.socket(zmq.DEALER)
        monitor, descriptors = dealer.get_monitor_socket(_OPENED | _CLOSED), set[int]()

        def read() -> None:
            events = list(_events(monitor))
            descriptors.update(found for kind, found in events if kind & _OPENED)
            self._descriptors |= descriptors
            while not connection.closed and (frames := _waiting(dealer)):
                connection.take(frames[0].buffer)
            if any(kind & _CLOSED for kind, _ in events):
                connection.close()

        def send(frame: bytes | memoryview) -> None:
            with contextlib.suppress(zmq.Again):  # it has ended, as the monitor is about to tell
                dealer.send(frame, zmq.NOBLOCK)

        def close() -> None:
            self._outgoing.discard(connection)
            self._descriptors -= descriptors
            dealer.disable_monitor()
            for part in (monitor, dealer):
                self._poller.unregister(part)
                del self._readers[part]
                part.close()

        if self.keys:
            dealer.curve_serverkey = self.keys.server[0]
            dealer.curve_publickey, dealer.curve_secretkey = self.keys.client
        dealer.ipv6 = ":" in address[0]
        dealer.connect(_endpoint(*address))
        self._outgoing.add(connection := Connection(address[0], address, send, close))
        self._watch(dealer, read)
        self._watch(monitor, read)
        connection.send(first_frame)
        return connection

    def _listen(self, host: str, port: int) -> int:
        router = self._router = self._context.socket(zmq.ROUTER)
        self._monitor = router.get_monitor_socket(_OPENED | zmq.EVENT_DISCONNECTED)
        router.ipv6 = ":" in host
        if self.keys:
            router.curve_server, router.curve_secretkey = True, self.keys.server[1]
            zap, wanted = self._context.socket(zmq.REP), z85.decode(self.keys.client[0])

            def authenticate() -> None:
                version, number, *_, key = zap.recv_multipart()
                verdict = b"200" if key == wanted else b"400"
                zap.send_multipart([version, number, verdict, b"", b"", b""])

            zap.bind("inproc://zeromq.zap.01")
            self._watch(zap, authenticate)
        self._watch(router, self._read_incoming)
        self._watch(self._monitor, self._read_incoming)
        try:
            router.bind(_endpoint(host, port))
        except zmq.ZMQError as error:
            self._destroy()
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        return int(router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _read_incoming(self) -> None:
        self._read_events()
        deadline = time.monotonic() + _READ_SECONDS
        while frames := _waiting(self._router):
            if (name := frames[0].bytes) not in self._incoming:
                self._accept(name, frames[1].get(zmq.SRCFD), frames[1].get("Peer-Address"))
            self._incoming[name].take(frames[1].buffer)
            if time.monotonic() > deadline:  # what it forwards must not keep its own beats waiting
                return
        while self._ended:  # only now, since their last frames were still to be read
            self._incoming.pop(self._ended.pop()).close()

    def _read_events(self) -> None:
        for kind, descriptor in _events(self._monitor):
            self._strangers.pop(descriptor, None)
            if name := self._accepted.pop(descriptor, None):
                self._ended.append(name)
            (self._descriptors.add if kind & _OPENED else self._descriptors.discard)(descriptor)
            if kind == zmq.EVENT_ACCEPTED:
                self._strangers[descriptor] = None
        for descriptor in list(self._strangers)[:-_MOST_STRANGERS]:
            del self._strangers[descriptor]
            self._shut_down(descriptor)

    def _accept(self, name: bytes, descriptor: int, host: str) -> None:
        def close() -> None:
            if self._accepted.get(descriptor) == name:
                self._shut_down(descriptor)

        self._read_events()  # a descriptor is soon used again
        if self._strangers.pop(descriptor, False) is None:
            self._accepted[descriptor] = name
        else:
            self._ended.append(name)
        send = self._router.send_multipart
        new = Connection(host.removeprefix("::ffff:"), None, lambda x: send([name, x]), close)
        new.on_frame = lambda frame: self._on_first_frame(new, frame)
        self._incoming[name] = new

    def _shut_down(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), _borrowed(descriptor) as plain:
            if plain.getsockname()[1:2] == (self.port,):
                plain.shutdown(socket.SHUT_RDWR)

    def _watch(self, source: Any, read: Callable[[], None]) -> None:
        self._poller.register(source, zmq.POLLIN)
        self._readers[source] = read

    def _run_tasks(self) -> None:
        self._wakeup.recv(4096)
        self._is_woken = False
        while self._tasks:
            function, args = self._tasks.popleft()
            self.call(function, *args)

    def _run(self) -> None:
        beat_at = time.monotonic() + BEAT_SECONDS
        while not self._is_over:
            for source, _ in self._poller.poll(
                max(0, int(1000 * (beat_at - time.monotonic())) + 1)
            ):
                if source in self._readers:
                    self.call(self._readers[source])
            if (now := time.monotonic()) >= beat_at:
                beat_at = now + BEAT_SECONDS
                for late in [c for c in self._outgoing if not c.answered]:
                    if now - late.opened_at > _DIAL_SECONDS:
                        self.call(late.close)
                self.call(self._on_beat)
        _running.discard(self)
        self._destroy()
        self._wakeup.close()
        self._waker.close()

    def _destroy(self) -> None:
        for source in self._readers:
            if isinstance(source, zmq.Socket):
                source.disable_monitor()
        self._context.destroy(linger=100)


def speaks_zeromq(plain: socket.socket) -> bool:
    """Whether the other end begins as ZeroMQ does. It waits for as long as the socket's timeout."""
    return plain.recv(1) == b"\xff"


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _waiting(source: Any) -> list[Any]:
    return source.recv_multipart(copy=False) if source.get(zmq.EVENTS) & zmq.POLLIN else []


def _events(monitor: Any) -> Iterator[tuple[int, int]]:
    while frames := _waiting(monitor):
        event = parse_monitor_message([frame.bytes for frame in frames])
        yield event["event"], event["value"]


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    plain = socket.socket(fileno=descriptor)
    try:
        yield plain
    finally:
        plain.detach()


_running: set[Reactor] = set()


def _release_in_child() -> None:
    # A forked loader worker would keep a dead rank's connections open, and hide its death.
    null = os.open(os.devnull, os.O_RDWR)
    while _running:
        for descriptor in _running.pop()._descriptors:
            with contextlib.suppress(OSError), _borrowed(descriptor) as plain:
                if plain.family in (socket.AF_INET, socket.AF_INET6):
                    os.dup2(null, descriptor)
    os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
