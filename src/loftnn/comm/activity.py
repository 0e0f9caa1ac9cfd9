"""Telling a job that is slow from one that is stuck."""

import time

from loftnn.net.reactor import BEAT_SECONDS

_BUSY = 0.1  # of a core
_PATIENCE, _LONGEST_PATIENCE_SECONDS = 10, 1800.0


def patience_seconds(timeout_seconds: float) -> float:
    """How long to wait for ranks that answer, but do nothing."""
    return max(timeout_seconds, min(_PATIENCE * timeout_seconds, _LONGEST_PATIENCE_SECONDS))


class ActivityCounter:
    """A count that rises while any rank works. Heartbeats spread the highest."""

    def __init__(self) -> None:
        self.count, self.advanced_at = 0, time.monotonic()
        self._clocks = time.monotonic(), time.process_time()

    def advance(self) -> None:
        self.raise_to(self.count + 1)

    def raise_to(self, count: int) -> None:
        if count > self.count:
            self.count, self.advanced_at = count, time.monotonic()

    def read(self, working: bool) -> int:
        """The count for a heartbeat. It rises if this rank is `working`, or keeps a core busy."""
        now, used = time.monotonic(), time.process_time()
        if (seconds := now - self._clocks[0]) >= BEAT_SECONDS / 2:
            if working or used - self._clocks[1] > _BUSY * seconds:
                self.advance()
            self._clocks = now, used
        return self.count
