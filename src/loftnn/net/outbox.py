"""Numbering frames, and keeping them until they are acknowledged. It does no I/O."""

from collections import deque
from collections.abc import Iterator
from typing import Any

WINDOW_BYTES = 16 << 20  # the most that is on its way without a receipt


class Outbox:
    """The sending half of a stream. Its receiver takes each number once, and tells its count."""

    def __init__(self) -> None:
        self._sent, self._waiting = deque[tuple[Any, int]](), deque[tuple[Any, int]]()
        self._sent_bytes = 0
        self.count = self.acknowledged = self.unacknowledged_bytes = 0
        self.idle_seconds = 0.0  # for which a receipt has been due

    def put(self, frame: Any, size_bytes: int) -> None:
        self._waiting.append((frame, size_bytes))
        self.count += 1
        self.unacknowledged_bytes += size_bytes

    def due(self) -> Iterator[tuple[int, Any]]:
        """The frames to send now, with their numbers."""
        while self._waiting and self._sent_bytes < WINDOW_BYTES:
            self._sent.append(entry := self._waiting.popleft())
            self._sent_bytes += entry[1]
            yield self.acknowledged + len(self._sent) - 1, entry[0]

    def acknowledge(self, count: int) -> Iterator[Any]:
        """Drops the frames below that number, and yields them."""
        while self.acknowledged < min(count, self.count):
            self._sent_bytes -= self._sent[0][1] if self._sent else 0
            frame, size_bytes = (self._sent or self._waiting).popleft()
            self.acknowledged, self.idle_seconds = self.acknowledged + 1, 0.0
            self.unacknowledged_bytes -= size_bytes
            yield frame

    def rewind(self) -> None:
        """Makes all that has no receipt due again, for a new connection."""
        self._waiting.extendleft(reversed(self._sent))
        self._sent, self._sent_bytes = deque(), 0

    def age(self, seconds: float) -> None:
        self.idle_seconds += seconds * (self.acknowledged < self.count)
