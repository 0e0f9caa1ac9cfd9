"""What carries a link's frames: a Gloo group of two ranks, or a connection of the node.

This file alone deals with how Gloo behaves:

- A send waits for its receive, so a ring of receives is always posted.
- A message longer than its buffer aborts the receiver, so no frame is longer than a slot.
- A wait on a transfer under way never sees the peer die. So a frame's header travels behind its
  bytes and only headers are waited on, and sends are acknowledged instead of waited on.
- A send whose work is freed before it has left blocks all later ones for good.
- Nothing but a timeout wakes a waiting thread, so a group is closed by letting a receive time out.
"""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loftnn.net.identity import PeerId
from loftnn.net.node import Node
from loftnn.net.peer import Note
from loftnn.net.reactor import FRAME_BYTES, Connection

HEADER_BYTES = 56
_SLOTS = 16
_BYTES_TAG, _HEADER_TAG, _UNUSED_TAG = range(3)
_CONNECT_SECONDS = 30.0
# An idle link waits for good. Whoever needs a message has the deadline.
_IDLE = timedelta(days=3650)

Frames = Iterator[tuple[memoryview, memoryview]]  # each one's bytes and its header


class PairStore(dist.Store):
    """What two ranks need to build a group, carried by their notes."""

    def __init__(self, tell: Callable[[Note], None], timeout_seconds: float) -> None:
        super().__init__()
        self._tell, self._timeout_seconds = tell, timeout_seconds
        self._values: dict[str, bytes] = {}
        self._changed, self._closed = threading.Condition(), False

    def hear(self, note: Note) -> None:
        with self._changed:
            self._values[note["key"]] = bytes.fromhex(note["value"])
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def set(self, key: str, value: Any) -> None:
        self.hear(note := {"key": key, "value": bytes(value).hex()})
        self._tell(note)

    def get(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(
                lambda: key in self._values or self._closed, self._timeout_seconds
            )
            if key not in self._values:
                raise RuntimeError("the peer did not answer")
            return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


def gloo_pair(store: dist.Store, side: int, host: str) -> Any:
    # These options are the only way to give one group an address; the rest is per process.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = timedelta(seconds=_CONNECT_SECONDS)
    options._threads = 1
    return gloo(store, side, 2, options)


class GlooCarrier:
    """Serves a link until it breaks. `connect` and its frames then raise RuntimeError."""

    def __init__(self, store: PairStore, side: int, host: str) -> None:
        self._store, self._other, self._host, self.hear = store, 1 - side, host, store.hear
        self._group: Any = None
        self._work: deque[tuple[int, Any, Any]] = deque()

    def connect(self) -> Frames:
        group = self._group = gloo_pair(self._store, 1 - self._other, self._host)

        def expect(slot: Tensor, header: Tensor) -> tuple[Tensor, Tensor, Any, Any]:
            work = group.recv([slot], self._other, _BYTES_TAG)
            return slot, header, work, group.recv([header], self._other, _HEADER_TAG)

        def frames() -> Frames:
            while True:
                slot, header, _, header_work = ring[0]
                header_work.wait(_IDLE)
                yield slot.numpy().data, header.numpy().data
                ring.popleft()
                ring.append(expect(slot, header))

        slots = torch.empty(_SLOTS, HEADER_BYTES + FRAME_BYTES, dtype=torch.uint8, device="cpu")
        ring = deque(expect(slot[HEADER_BYTES:], slot[:HEADER_BYTES]) for slot in slots)
        return frames()

    def send(self, number: int, part: Tensor, header: bytes) -> None:
        fields, send = torch.frombuffer(bytearray(header), dtype=torch.uint8), self._group.send
        with contextlib.suppress(RuntimeError):  # the receiving thread reports that
            work = send([part], self._other, _BYTES_TAG)
            self._work.append((number, work, send([fields], self._other, _HEADER_TAG)))

    def release(self, count: int) -> None:
        """Forgets the frames below that number, all of which must have left."""
        while self._work and self._work[0][0] < count:
            self._work.popleft()

    def close(self) -> None:
        self._store.close()
        group, self._group = self._group, None
        with contextlib.suppress(RuntimeError):
            if group is not None:
                never = group.recv([torch.empty(1, device="cpu")], self._other, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))
        self._work.clear()


class LaneCarrier:
    """Does the same as `GlooCarrier`, on connections of the node that carry nothing else."""

    def __init__(self, node: Node, peer: PeerId, lane: str) -> None:
        self._node, self._peer, self._lane = node, peer, lane
        self._connections: list[Connection] = []
        self._frames, self._ready = queue.SimpleQueue[memoryview | None](), threading.Event()
        node.open_lane(peer, lane, self._attach)

    def connect(self) -> Frames:
        def frames() -> Frames:
            while (frame := self._frames.get()) is not None:
                yield frame[HEADER_BYTES:], frame[:HEADER_BYTES]
            raise RuntimeError("the connection was closed")

        self._ready.wait()
        return frames()

    def send(self, number: int, part: Tensor, header: bytes) -> None:
        self._node.reactor.soon(lambda: self._connections[0].send(header + part.numpy().data))

    def hear(self, note: Note) -> None:
        """Such a carrier needs no notes."""

    def release(self, count: int) -> None:
        """ZeroMQ has its own copies."""

    def close(self) -> None:
        self._node.close_lane(self._peer, self._lane, self._connections)
        self._frames.put(None)
        self._ready.set()

    def _attach(self, connection: Connection) -> None:
        connection.on_frame, connection.on_close = self._frames.put, lambda: self._frames.put(None)
        self._connections.append(connection)
        self._ready.set()
