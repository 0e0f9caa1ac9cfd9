"""Where messages wait for their reader, and where a reader learns that none will come."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from loftnn import errors
from loftnn.comm.activity import ActivityCounter, patience_seconds
from loftnn.errors import LoftError, PeerLostError

LEFT = "left"


class Mailbox:
    """Items by step, sender and tag. Those of a step that has ended are dropped."""

    def __init__(self, rank: int, timeout_seconds: float, global_ranks: Sequence[int]) -> None:
        self._rank, self._global_ranks = rank, global_ranks
        self._patience_seconds = patience_seconds(timeout_seconds)
        self.activity, self.waiting = ActivityCounter(), 0
        self._changed = threading.Condition()
        self._items: dict[tuple[int, int, str], Any] = {}
        self._ended_step = 0
        self._failures: dict[int | None, tuple[str, str]] = {}
        self._gone: dict[int, str] = {}

    def put(self, step: int, sender: int, tag: str, item: Any) -> None:
        with self._changed:
            if step > self._ended_step:
                self._items[step, sender, tag] = item
                self._changed.notify_all()

    def take(self, step: int, sender: int, tag: str) -> Any:
        key = (step, sender, tag)
        with self._changed:
            self.wait(step, sender, tag, lambda: key in self._items)
            return self._items.pop(key)

    def wait(self, step: int, peer: int, what: str, ready: Callable[[], bool]) -> None:
        """Returns once `ready()` holds. Raises if the step failed or `peer` cannot deliver."""
        with self._changed:
            start, self.waiting = time.monotonic(), self.waiting + 1
            try:
                while not (ready() or self._is_over(step) or peer in self._gone):
                    idle_seconds = time.monotonic() - max(start, self.activity.moved_at)
                    if idle_seconds >= self._patience_seconds:
                        break
                    self._changed.wait(self._patience_seconds - idle_seconds)
            finally:
                self.waiting -= 1
            if ready() and step not in self._failures:
                return  # a rank that is a call ahead may have ended the job, but not this call
            self.check(step)
            own, other = self._global_ranks[self._rank], self._global_ranks[peer]
            if peer in self._gone:
                raise PeerLostError(
                    f"Rank {other} {self._gone[peer]} while rank {own} still needed it "
                    f"({what}). Every rank must make the same calls; see that rank's output."
                )
            whom = "the other ranks" if peer == self._rank else f"rank {other}"
            raise PeerLostError(
                f"Rank {own} waited for {whom} ({what}). All ranks answer, but none has done "
                f"anything for {self._patience_seconds:g} s. Every rank must make the same calls. "
                "If one is meant to rest for that long, raise TIMEOUT_SECONDS."
            )

    def check(self, step: int) -> None:
        """Raises if the step, or the whole job, has failed."""
        with self._changed:
            if failure := self._failures.get(step) or self._failures.get(None):
                kind, text = failure
                raise getattr(errors, kind, LoftError)(text)
            if step <= self._ended_step:
                raise LoftError("The call has ended.")

    def fail(self, step: int | None, kind: str, text: str) -> bool:
        """Records the first failure of a step, or of the job for None. True if this is it."""
        with self._changed:
            if step in self._failures or (step is not None and step <= self._ended_step):
                return False
            self._failures[step] = (kind, text)
            self._changed.notify_all()
            return True

    def mark_gone(self, peer: int, how: str) -> None:
        with self._changed:
            self._gone.setdefault(peer, how)
            self._changed.notify_all()

    def has_left(self, peer: int) -> bool:
        """Without a fault."""
        with self._changed:
            return self._gone.get(peer) == LEFT and None not in self._failures

    @property
    def is_sound(self) -> bool:
        return None not in self._failures

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def end(self, step: int) -> None:
        with self._changed:
            self._ended_step = step
            self._failures.pop(step, None)
            self._items = {key: item for key, item in self._items.items() if key[0] > step}
            self._changed.notify_all()

    def _is_over(self, step: int) -> bool:
        return step in self._failures or None in self._failures or step <= self._ended_step
