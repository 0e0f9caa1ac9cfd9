"""The data connection between two ranks: a Gloo group of their own, carrying bounded frames.

This file alone deals with how Gloo behaves:

- A send waits for its receive, so a ring of receives is always posted.
- A message longer than its buffer aborts the receiver, so no frame is longer than a slot.
- A wait on a transfer under way never sees the peer die. So a frame's header travels behind its
  bytes and only headers are waited on, and sends are acknowledged instead of waited on.
- A send whose work is freed before it has left blocks all later ones for good.
- Nothing but a timeout wakes a waiting thread, so a link is closed by letting a receive time out.
"""

import contextlib
import math
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from loftnn.net.wire import Note

FRAME_BYTES = 512 << 10
WINDOW_BYTES = 16 << 20  # the most that a large transfer leaves unacknowledged
_SLOTS = 16
_BYTES_TAG, _HEADER_TAG, _UNUSED_TAG = range(3)
_HEADER = struct.Struct("<7Q")
_PLAIN_CODEC = 0
_CONNECT_SECONDS = 30.0
_MOST_FAILURES = 3  # in a row
_RECEIPT_SECONDS = 0.05  # between those for small messages, and inside a long one
# An idle link waits for good. Whoever needs a message has the deadline.
_IDLE = timedelta(days=3650)


class Stamp(NamedTuple):
    """Which plan and which call a message belongs to."""

    generation: int
    call: int


BACKGROUND = Stamp(0, 0)


@dataclass
class _Outgoing:
    frames: list[tuple[Tensor, Tensor]]
    last_sequence: int
    size_bytes: int
    queued_at: float  # or minus infinity, where the time of delivery tells nothing
    work: list[Any] = field(default_factory=list)


class PairStore(dist.Store):
    """What two ranks need to build a group, carried by their control connection."""

    def __init__(self, tell: Callable[[str, str], None], timeout_seconds: float) -> None:
        super().__init__()
        self._tell, self._timeout_seconds = tell, timeout_seconds
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def hear(self, key: str, text: str) -> None:
        with self._changed:
            self._values[key] = bytes.fromhex(text)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def set(self, key: str, value: Any) -> None:
        text = bytes(value).hex()
        self.hear(key, text)
        self._tell(key, text)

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


class Link:
    """Delivers each message once and in order, also across `reconnect`.

    `tell` sends a note to the peer's end, which gets it through `hear`.
    """

    def __init__(
        self,
        side: int,
        host: str,
        timeout_seconds: float,
        pinned: bool,
        tell: Callable[[Note], None],
        on_message: Callable[[Stamp, Tensor], None],
        on_progress: Callable[[], None],
        on_broken: Callable[[str], None],
    ) -> None:
        self._side, self._host, self._timeout_seconds = side, host, timeout_seconds
        self._pinned, self._tell = pinned, tell
        self._on_message, self._on_progress = on_message, on_progress
        self._on_broken = on_broken
        self._lock = threading.Condition()
        self._taking = threading.Lock()  # apart, since heartbeats must not wait for a delivery
        self._unacknowledged: deque[_Outgoing] = deque()
        # What the group sends again can be acknowledged before it leaves, having arrived on the
        # group before. So that work is kept until a later frame is acknowledged.
        self._repeats: list[Any] = []
        self._first_new_frame = 0
        self._frames_sent = self._frames_received = self._frames_acknowledged = 0
        self._frames_confirmed, self._failures, self._receipt_at = 0, 0, 0.0
        self._arriving = torch.empty(0, dtype=torch.uint8)
        self._quickest_delivery_seconds = math.inf
        self._epoch = -1
        self._closed = threading.Event()
        self._group: Any = None
        self._store: PairStore | None = None
        self._threads: list[threading.Thread] = []
        self.unacknowledged_bytes = 0
        self._connect(0)

    def send(self, stamp: Stamp, message: Tensor) -> None:
        """Queues a message without blocking. The caller must leave it unchanged."""
        total = message.numel()
        with self._lock:
            frames = []
            for offset in range(0, total, FRAME_BYTES):
                part = message[offset : offset + FRAME_BYTES]
                fields = (*stamp, self._frames_sent, part.numel(), _PLAIN_CODEC, offset, total)
                header = torch.frombuffer(bytearray(_HEADER.pack(*fields)), dtype=torch.uint8)
                frames.append((part, header))
                self._frames_sent += 1
            now = -math.inf if stamp == BACKGROUND else time.perf_counter()
            outgoing = _Outgoing(frames, self._frames_sent - 1, total, now)
            self._unacknowledged.append(outgoing)
            self.unacknowledged_bytes += total
            if self._group is not None:
                self._post(outgoing)

    def hear(self, note: Note) -> None:
        if "acknowledged" in note:
            self._acknowledge(note["acknowledged"])
            return
        with self._lock:
            if note["epoch"] > self._epoch:
                self._connect(note["epoch"])
            if note["epoch"] == self._epoch and self._store is not None and "key" in note:
                self._store.hear(note["key"], note["value"])

    def reconnect(self) -> None:
        """Builds the group anew, and sends again what was not acknowledged."""
        with self._lock:
            self._failures = 0
            self._next_epoch()

    def acknowledge(self) -> None:
        """Sends a receipt for all that has arrived. One for each message would cost too much."""
        if (count := self._frames_received) > self._frames_confirmed:
            self._frames_confirmed = count
            self._tell({"acknowledged": count - 1})

    def await_receipts(self, most_bytes: int) -> bool:
        """Waits until at most that much is under way. False once the link is closed."""
        with self._lock:
            self._lock.wait_for(
                lambda: self.unacknowledged_bytes <= most_bytes or self._closed.is_set()
            )
            return not self._closed.is_set()

    def take_delivery_seconds(self) -> float:
        """The shortest time from a send to its acknowledgement since the last call, or 0."""
        seconds, self._quickest_delivery_seconds = self._quickest_delivery_seconds, math.inf
        return 0.0 if math.isinf(seconds) else seconds

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._hang_up()
            self._lock.notify_all()
        deadline = time.monotonic() + 1.0
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._unacknowledged.clear()
        self._repeats.clear()

    def _next_epoch(self) -> None:
        self._tell({"epoch": self._epoch + 1})
        self._connect(self._epoch + 1)

    def _acknowledge(self, sequence: int) -> None:
        with self._lock:
            self._frames_acknowledged = max(self._frames_acknowledged, sequence + 1)
            if sequence >= self._first_new_frame:
                self._repeats.clear()
            while self._unacknowledged and self._unacknowledged[0].last_sequence <= sequence:
                outgoing = self._unacknowledged.popleft()
                self.unacknowledged_bytes -= outgoing.size_bytes
                seconds = time.perf_counter() - outgoing.queued_at
                self._quickest_delivery_seconds = min(self._quickest_delivery_seconds, seconds)
            self._lock.notify_all()
        self._on_progress()

    def _post(self, outgoing: _Outgoing) -> None:
        # If the group is broken, its receiving thread reports that.
        missing = outgoing.last_sequence + 1 - self._frames_acknowledged
        with contextlib.suppress(RuntimeError):
            for part, header in outgoing.frames[-missing:]:
                outgoing.work.append(self._group.send([part], 1 - self._side, _BYTES_TAG))
                outgoing.work.append(self._group.send([header], 1 - self._side, _HEADER_TAG))

    def _post_unacknowledged(self) -> None:
        self._repeats, self._first_new_frame = [], self._frames_sent
        for outgoing in self._unacknowledged:
            outgoing.work.clear()
            self._post(outgoing)
            self._repeats += outgoing.work if self._epoch else ()

    def _hang_up(self) -> None:
        if self._store is not None:
            self._store.close()
        if self._group is not None:
            self._close_group(self._group)
            self._group = None

    def _close_group(self, group: Any) -> None:
        with contextlib.suppress(RuntimeError):
            never = group.recv([torch.empty(1)], 1 - self._side, _UNUSED_TAG)
            never.wait(timedelta(milliseconds=1))

    def _connect(self, epoch: int) -> None:
        if self._closed.is_set():
            return
        self._hang_up()
        self._epoch = epoch
        self._store = PairStore(
            lambda key, value: self._tell({"epoch": epoch, "key": key, "value": value}),
            self._timeout_seconds,
        )
        thread = threading.Thread(
            target=self._run, args=(epoch, self._store), name="loftnn-link", daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _is_current(self, epoch: int) -> bool:
        return epoch == self._epoch and not self._closed.is_set()

    def _run(self, epoch: int, store: PairStore) -> None:
        try:
            group = gloo_pair(store, self._side, self._host)
            with self._lock:
                if not self._is_current(epoch):
                    return self._close_group(group)
                self._group = group
                ring = deque(self._expect(group, *_new_slot()) for _ in range(_SLOTS))
                self._post_unacknowledged()
            while True:
                slot, header, _, header_work = ring[0]
                header_work.wait(_IDLE)
                with self._taking:
                    if not self._is_current(epoch):
                        return None
                    self._take(slot, header)
                ring.popleft()
                ring.append(self._expect(group, slot, header))
        except Exception as error:
            # The peer's reason (farewell, failure, new epoch) may be on the control connection.
            self._closed.wait(2.0)
            with self._lock:
                if not self._is_current(epoch):
                    return None
                self._failures += 1
                if self._failures < _MOST_FAILURES and isinstance(error, RuntimeError):
                    return self._next_epoch()
            self._on_broken(str(error).rpartition("] ")[2].partition(". This is")[0])

    def _expect(self, group: Any, slot: Tensor, header: Tensor) -> tuple[Tensor, Tensor, Any, Any]:
        peer = 1 - self._side
        bytes_work = group.recv([slot], peer, _BYTES_TAG)
        return slot, header, bytes_work, group.recv([header], peer, _HEADER_TAG)

    def _take(self, slot: Tensor, header: Tensor) -> None:
        generation, call, sequence, length, codec, offset, total = _HEADER.unpack(
            header.numpy().data
        )
        if sequence < self._frames_received:
            return  # sent again after a reconnect
        if sequence > self._frames_received or codec != _PLAIN_CODEC:
            raise ValueError("a frame is missing, or comes from another version of LoftNN")
        self._frames_received, self._failures = self._frames_received + 1, 0
        if offset == 0:
            self._arriving = torch.empty(total, dtype=torch.uint8, pin_memory=self._pinned)
        self._arriving.numpy()[offset : offset + length] = slot.numpy()[:length]
        if offset + length == total:
            message, self._arriving = self._arriving, torch.empty(0, dtype=torch.uint8)
            self._on_message(Stamp(generation, call), message)
        awaited = total > FRAME_BYTES or (generation, call) == BACKGROUND
        if (awaited and offset + length == total) or time.monotonic() > self._receipt_at:
            self._receipt_at = time.monotonic() + _RECEIPT_SECONDS
            self.acknowledge()


def _new_slot() -> tuple[Tensor, Tensor]:
    return torch.empty(FRAME_BYTES, dtype=torch.uint8), torch.empty(_HEADER.size, dtype=torch.uint8)
