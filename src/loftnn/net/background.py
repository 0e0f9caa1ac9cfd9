"""Large blobs that cross a link in the background, in chunks that make way for training."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from loftnn.net.link import Link
from loftnn.net.outbox import WINDOW_BYTES
from loftnn.net.packing import Layout, new_message, open_message
from loftnn.net.reactor import FRAME_BYTES

_CHUNK_SECONDS = 0.03  # a longer one delays training's messages, a shorter one costs its processor
_SMALLEST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 16 << 10, FRAME_BYTES - (4 << 10)
_SECONDS_PER_BYTE, _SECONDS_PER_CHUNK = 3e-9, 6e-4


def _chunk_bytes(bytes_per_second: float) -> int:
    wanted = bytes_per_second * _CHUNK_SECONDS
    size = min(max(wanted, _SMALLEST_CHUNK_BYTES), _LARGEST_CHUNK_BYTES)
    return int(size) // 1024 * 1024  # whole values


def processor_seconds(size_bytes: float, bytes_per_second: float) -> float:
    """About how long a processor works to send that much, or to receive it."""
    return size_bytes * (_SECONDS_PER_BYTE + _SECONDS_PER_CHUNK / _chunk_bytes(bytes_per_second))


def send_in_background(
    link: Link,
    blobs: Iterable[tuple[Any, Tensor]],
    bytes_per_second: float,
    delay_seconds: float,
    coded: bool,
) -> None:
    """Sends (JSON label, packed) pairs, until they or the link end. It blocks, so give it a thread.

    It keeps no more under way than fills the link, and other messages count towards that.
    """
    size = _chunk_bytes(bytes_per_second)
    window = int(min(WINDOW_BYTES, 1.5 * size + 2 * bytes_per_second * (delay_seconds + 1e-3)))
    for label, blob in blobs:
        item_bytes = Layout(open_message(blob)[0]["layout"]).item_bytes if coded else 0
        for offset in range(0, len(blob), size):
            chunk = blob[offset : offset + size]
            head = {"offset": offset, "total": len(blob)}
            if offset + size >= len(blob):
                head["label"] = label
            message, body = new_message(head, len(chunk), False)
            body.numpy()[:] = chunk.numpy()
            if not link.await_receipts(window):
                return
            link.send_from_thread(message, item_bytes)


class Reassembler:
    """Joins the chunks of blobs. `on_blob` gets the sender, the label and the bytes."""

    def __init__(self, on_blob: Callable[[Any, Any, Tensor], None]) -> None:
        self._on_blob = on_blob
        self._arriving: dict[Hashable, Tensor] = {}

    def take(self, sender: Hashable, message: Tensor) -> None:
        head, body = open_message(message)
        if not (offset := head["offset"]):
            self._arriving[sender] = torch.empty(head["total"], dtype=torch.uint8, device="cpu")
        self._arriving[sender].numpy()[offset : offset + len(body)] = body.numpy()
        if "label" in head:
            self._on_blob(sender, head["label"], self._arriving.pop(sender))
