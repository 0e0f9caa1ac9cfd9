"""The stream of tensors between two ranks, which outlasts the carriers that it travels on."""

import logging
import math
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from loftnn.accelerator import is_gpu, make_current
from loftnn.net import coding
from loftnn.net.carriers import GlooCarrier, LaneCarrier, PairStore
from loftnn.net.identity import PeerId
from loftnn.net.node import Node
from loftnn.net.outbox import WINDOW_BYTES, Outbox
from loftnn.net.peer import Note
from loftnn.net.reactor import BEAT_SECONDS, FRAME_BYTES
from loftnn.net.workers import Workers

MTU_ADVICE = (
    "Large packets may be dropped on the way: lower the MTU on both machines, for example to 1280. "
    "Also check the firewall."
)
_HEADER = struct.Struct("<7Q")
_MOST_BYTES = 1 << 40
_LEAST_CODED_BYTES = 2048
_MOST_FAILURES = 3  # in a row
_RECEIPT_SECONDS = 0.05  # between those for small messages, and inside a long one
_STUCK_SECONDS = 6.0  # at first. It doubles with each new dial, since the link may just be thin.
_FORGETTING = 0.999  # with each heartbeat

log = logging.getLogger("loftnn")


class Stamp(NamedTuple):
    """Which plan and which call a message belongs to."""

    generation: int
    call: int


BACKGROUND = Stamp(0, 0)


class Link:
    """Delivers each message once and in order, also across `reconnect`.

    Its notes go out on `channel` with the kind "link", and the other end must `hear` them. Without
    keys, Gloo carries it from this rank's address `host`.
    """

    def __init__(
        self,
        node: Node,
        channel: str,
        peer: PeerId,
        host: str,
        timeout_seconds: float,
        device: torch.device,
        on_message: Callable[[Stamp, Tensor], None],
        on_progress: Callable[[], None],
        on_broken: Callable[[str], None],
    ) -> None:
        self._node, self._channel, self._peer, self._host = node, channel, peer, host
        self._timeout_seconds, self._device = timeout_seconds, device
        self._on_message, self._on_progress, self._on_broken = on_message, on_progress, on_broken
        self._name = f"The link from rank {node.identity.global_rank} to rank {peer.global_rank}"
        self._lock, self._closed = threading.Condition(), threading.Event()
        self._taking = threading.Lock()  # apart, since heartbeats must not wait for a delivery
        self._outbox, self._arriving = Outbox(), torch.empty(0, dtype=torch.uint8, device="cpu")
        # What a carrier sends again can be acknowledged before it leaves, having arrived on the
        # carrier before. So it forgets nothing until a later frame is acknowledged.
        self._first_new_frame = 0
        self._frames_received = self._frames_confirmed = self._failures = self._filled = 0
        self._receipt_at, self._quickest_delivery_seconds = 0.0, math.inf
        self._patience_seconds, self._redialled_at = _STUCK_SECONDS, 0.0
        self._epoch, self._is_up = -1, False
        self._carrier: GlooCarrier | LaneCarrier | None = None
        self._threads: list[threading.Thread] = []
        self._sender, self._waiting_bytes = Workers(1, "loftnn-send"), 0
        with self._lock:
            self._connect(0)

    @property
    def unacknowledged_bytes(self) -> int:
        with self._lock:
            return self._outbox.unacknowledged_bytes + self._waiting_bytes

    def send(
        self,
        stamp: Stamp,
        message: Tensor,
        item_bytes: int = 0,
        filled: Callable[[], None] | None = None,
        on_framed: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Queues a message without blocking. The caller must leave it unchanged.

        With `item_bytes`, the size of its values, it is coded. That happens on the link's own
        thread, as does a wait until a GPU has `filled` it. `on_framed` gets its bytes on the wire.
        """
        size, now = len(message), time.perf_counter()
        item_bytes *= size >= _LEAST_CODED_BYTES  # else it needs no thread

        def send_in_turn() -> None:
            try:
                if filled:
                    make_current(self._device)
                    filled()
                if not self._closed.is_set():
                    self._queue(stamp, message, item_bytes, now, on_framed, size)
            except Exception as error:
                self._on_broken(
                    f"{self._name} cannot send a message: {type(error).__name__}: {error}"
                )

        with self._lock:
            if not (item_bytes or filled or self._waiting_bytes):
                self._queue(stamp, message, 0, now, on_framed)
            elif not self._closed.is_set():
                self._waiting_bytes += size
                self._sender.submit(send_in_turn)

    def send_from_thread(self, message: Tensor, item_bytes: int) -> None:
        """Like `send` for the background, whose own thread does the coding."""
        self._queue(BACKGROUND, message, item_bytes, -math.inf, lambda _: None)

    def _queue(
        self,
        stamp: Stamp,
        message: Tensor,
        item_bytes: int,
        sent_at: float,
        on_framed: Callable[[int], None],
        waited_bytes: int = 0,
    ) -> None:
        offsets = range(0, total := len(message), FRAME_BYTES)
        frames = [_coded(message[start : start + FRAME_BYTES], item_bytes) for start in offsets]
        on_framed(sum(len(part) for part, _ in frames))
        with self._lock:
            self._waiting_bytes -= waited_bytes
            for offset, (part, width) in zip(offsets, frames, strict=True):
                fields = (*stamp, self._outbox.count, len(part), width, offset, total)
                timed_from = sent_at if offset == offsets[-1] else -math.inf
                # A frame counts with the memory that it will take, so that windows bound that.
                size = min(FRAME_BYTES, total - offset)
                self._outbox.put((part, _HEADER.pack(*fields), timed_from), size)
            self._flush()

    def hear(self, note: Note) -> None:
        if "received" in note:
            return self._on_receipt(note["received"])
        with self._lock:
            if note["epoch"] > self._epoch:
                self._connect(note["epoch"])
            if note["epoch"] == self._epoch and self._carrier and "key" in note:
                self._carrier.hear(note)

    def reconnect(self) -> None:
        """Takes a new carrier, and sends again what was not acknowledged."""
        with self._lock:
            self._failures, self._outbox.idle_seconds = 0, 0.0
            self._connect(self._epoch + 1)

    def acknowledge(self, anyway: bool = False) -> None:
        """Sends a receipt for all that has arrived. One for each message would cost too much."""
        if (count := self._frames_received) > self._frames_confirmed or anyway:
            self._frames_confirmed = count
            self._tell({"received": count})

    def on_heartbeat(self) -> None:
        """Dials again if the peer's heartbeats pass and the frames do not."""
        self.acknowledge(self._taking.locked())  # a slow reader is no dead connection
        with self._lock:
            self._outbox.age(BEAT_SECONDS)
            idle = self._outbox.idle_seconds
            self._patience_seconds = max(_STUCK_SECONDS, _FORGETTING * self._patience_seconds)
            self._redialled_at = min(self._redialled_at, idle - BEAT_SECONDS)
            text = f"{self._name} has carried nothing for {idle:g} s, though heartbeats pass."
            if idle - self._redialled_at >= self._patience_seconds:
                advice = MTU_ADVICE if self._redialled_at > 0 else ""
                log.warning("%s It is dialled again. %s", text, advice)
                self._patience_seconds, self._redialled_at = 2 * self._patience_seconds, idle
                self._connect(self._epoch + 1)
        if idle - BEAT_SECONDS < max(self._timeout_seconds, 2 * _STUCK_SECONDS) <= idle:
            self._on_broken(f"{text} Dialling again has not helped. {MTU_ADVICE}")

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

    def close(self, wait: bool = True) -> None:
        with self._lock:
            self._closed.set()
            self._connect(-1)
            self._outbox, self._waiting_bytes = Outbox(), 0
            self._sender.close()
            self._lock.notify_all()
        deadline = time.monotonic() + 1.0 * wait
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _tell(self, note: Note) -> None:
        rank, incarnation = self._peer
        self._node.send(self._channel, rank, {"kind": "link", **note}, incarnation)

    def _on_receipt(self, count: int) -> None:
        with self._lock:
            self._outbox.idle_seconds, now = 0.0, time.perf_counter()
            seconds = [now - queued_at for *_, queued_at in self._outbox.acknowledge(count)]
            self._quickest_delivery_seconds = min([self._quickest_delivery_seconds, *seconds])
            if self._carrier and count > self._first_new_frame:
                self._carrier.release(count)
            self._flush()
            self._lock.notify_all()
        if seconds:
            self._on_progress()

    def _flush(self) -> None:
        for number, (part, header, _) in self._outbox.due() if self._is_up else ():
            self._carrier.send(number, part, header)  # type: ignore[union-attr]

    def _connect(self, epoch: int) -> None:
        if self._carrier:
            self._carrier.close()
        self._epoch, self._carrier, self._is_up = epoch, None, False
        if self._closed.is_set():
            return
        self._tell({"epoch": epoch})
        if self._node.reactor.keys:
            self._carrier = LaneCarrier(self._node, self._peer, f"{self._channel} {epoch}")
        else:
            store = PairStore(lambda n: self._tell({"epoch": epoch, **n}), self._timeout_seconds)
            self._carrier = GlooCarrier(store, int(self._node.identity > self._peer), self._host)
        thread = threading.Thread(
            target=self._run, args=(self._carrier,), name="loftnn-link", daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _run(self, carrier: GlooCarrier | LaneCarrier) -> None:
        try:
            make_current(self._device)  # else pinning memory opens a context on the first GPU
            frames = carrier.connect()
            with self._lock:
                if carrier is not self._carrier:
                    return carrier.close()
                self._is_up, self._first_new_frame = True, self._outbox.count * bool(self._epoch)
                self._outbox.rewind()
                self._flush()
            for data, header in frames:
                with self._taking:
                    if carrier is not self._carrier:
                        return None
                    try:
                        self._take(data, header)
                    except Exception as error:  # such as no memory. The message is lost.
                        text = (
                            f"{self._name} cannot take a message: {type(error).__name__}: {error}"
                        )
                        return self._on_broken(text)
        except Exception as error:
            # The peer's reason (farewell, failure, new epoch) may be on its way in a note.
            if carrier is self._carrier:
                self._closed.wait(2.0)
            with self._lock:
                if carrier is not self._carrier:
                    return None
                self._failures += 1
                if self._failures < _MOST_FAILURES and isinstance(error, RuntimeError):
                    return self._connect(self._epoch + 1)
            why = str(error).rpartition("] ")[2].partition(". This is")[0]
            self._on_broken(f"{self._name} keeps breaking ({why}). Check the firewall.")

    def _take(self, data: memoryview, header: memoryview) -> None:
        generation, call, number, sent, item_bytes, offset, total = _HEADER.unpack(header)
        if number < self._frames_received:
            return  # sent again after a reconnect
        is_next = (number, offset) == (self._frames_received, self._filled)
        length = min(FRAME_BYTES, total - offset)
        fits = 0 < sent <= min(length, len(data)) and total < _MOST_BYTES
        is_same = not offset or total == len(self._arriving)
        if not (is_next and fits and is_same and (item_bytes or sent == length)):
            raise ValueError("a frame is missing or damaged")
        part = coding.decode(data[:sent], item_bytes, length) if item_bytes else data[:sent]
        if offset == 0:
            self._arriving = torch.empty(
                total, dtype=torch.uint8, device="cpu", pin_memory=is_gpu(self._device)
            )
        self._arriving.numpy()[offset : offset + length] = part
        self._frames_received, self._failures = number + 1, 0
        self._filled = (offset + length) % total
        if is_whole := not self._filled:
            message, self._arriving = self._arriving, self._arriving.new_empty(0)
            self._on_message(Stamp(generation, call), message)
        is_awaited = is_whole and (total > FRAME_BYTES or (generation, call) == BACKGROUND)
        is_due = (number - self._frames_confirmed) * length > WINDOW_BYTES // 8
        if is_awaited or is_due or time.monotonic() > self._receipt_at:
            self._receipt_at = time.monotonic() + _RECEIPT_SECONDS
            self.acknowledge()


def _coded(part: Tensor, item_bytes: int) -> tuple[Tensor, int]:
    """A frame's bytes, and the size of the values that they are coded for, or 0."""
    if item_bytes and not len(part) % item_bytes:
        code = coding.encode(part.numpy(), item_bytes)
        if len(code) < len(part):
            return torch.frombuffer(code, dtype=torch.uint8), item_bytes
    return part, 0
