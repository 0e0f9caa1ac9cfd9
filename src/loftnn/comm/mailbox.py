"""Where messages wait for their reader, and where a reader learns that none will come."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from loftnn import errors
from loftnn.comm.activity import ActivityCounter, patience_seconds
from loftnn.errors import LoftError, PeerLostError

LEFT = "left"
_NO_CALL = 2**63
_ON_ITS_WAY_SECONDS = 2.0


class Mailbox:
    """Holds items by their call's number, their sender and a tag. An ended call's are dropped."""

    def __init__(self, rank: int, timeout_seconds: float, global_ranks: Sequence[int]) -> None:
        self._rank, self._global_ranks = rank, global_ranks
        self._patience_seconds = patience_seconds(timeout_seconds)
        self.activity, self.waiting = ActivityCounter(), 0
        self._held_senders = 0
        self._changed = threading.Condition()
        self._items: dict[tuple[int, int, str], Any] = {}
        self._ended_call = 0
        self._failures: dict[int | None, tuple[str, str]] = {}
        self._gone: dict[int, str] = {}

    def put(self, call: int, sender: int, tag: str, item: Any, until_taken: bool = False) -> None:
        """Stores an item. With `until_taken`, it returns once that is gone or the call is over."""
        key = (call, sender, tag)
        with self._changed:
            if call > self._ended_call:
                self._items[key] = item
                self._changed.notify_all()
            if until_taken:
                self._held_senders += 1
                self._changed.wait_for(lambda: key not in self._items or self._is_over(call))
                self._held_senders -= 1

    def take(self, call: int, sender: int, tag: str, early: bool = False) -> Any:
        """Waits for an item. One that is taken `early`, before its call, outlasts its failure."""
        key = (call, sender, tag)
        with self._changed:
            self.wait(_NO_CALL if early else call, sender, tag, lambda: key in self._items)
            if self._held_senders:
                self._changed.notify_all()
            return self._items.pop(key)

    def has(self, call: int, sender: int, tag: str) -> bool:
        return (call, sender, tag) in self._items

    def wait_for_any(self, call: int, wanted: Sequence[tuple[int, str]]) -> None:
        """Returns once one of those senders' items is here. Raises if one of them never can be."""

        def arrived() -> bool:
            return any(self.has(call, *item) for item in wanted)

        self.wait(call, *wanted[0], lambda: arrived() or any(s in self._gone for s, _ in wanted))
        for sender, tag in wanted:
            if sender in self._gone:
                self.wait(call, sender, tag, arrived)

    def wait(self, call: int, peer: int, what: str, ready: Callable[[], bool]) -> None:
        """Returns once `ready()` holds. Raises if the call failed or `peer` cannot deliver."""
        with self._changed:
            start, self.waiting = time.monotonic(), self.waiting + 1
            try:
                while not (ready() or self._is_over(call) or peer in self._gone):
                    idle_seconds = time.monotonic() - max(start, self.activity.advanced_at)
                    if idle_seconds >= self._patience_seconds:
                        break
                    self._changed.wait(self._patience_seconds - idle_seconds)
                if self._failed_only_later(call):  # a rank has ended it, so its items are sent
                    self._changed.wait_for(ready, _ON_ITS_WAY_SECONDS)
            finally:
                self.waiting -= 1
            if ready() and call not in self._failures:
                return  # a rank that is a call ahead may have ended the job, but not this call
            self.check(call)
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

    def check(self, call: int) -> None:
        """Raises if the call, or the whole job, has failed."""
        with self._changed:
            if failure := self._failures.get(call) or self._failures.get(None):
                kind, text = failure
                raise getattr(errors, kind, LoftError)(text)
            if call <= self._ended_call:
                raise LoftError("The call has ended.")

    def fail(self, call: int | None, kind: str, text: str) -> bool:
        """Records the first failure of a call, or of the job for None. True if this is it."""
        with self._changed:
            if call in self._failures or (call is not None and call <= self._ended_call):
                return False
            self._failures[call] = (kind, text)
            self._changed.notify_all()
            return True

    def mark_gone(self, peer: int, how: str) -> None:
        with self._changed:
            self._gone.setdefault(peer, how)
            self._changed.notify_all()

    def has_left(self, peer: int) -> bool:
        """Whether the peer has left a job that had not failed."""
        with self._changed:
            return self._gone.get(peer) == LEFT and not self.job_failed

    @property
    def job_failed(self) -> bool:
        return None in self._failures

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def end(self, call: int) -> None:
        with self._changed:
            self._ended_call = call
            self._failures.pop(call, None)
            self._items = {key: item for key, item in self._items.items() if key[0] > call}
            self._changed.notify_all()

    def _failed_only_later(self, call: int) -> bool:
        later = any(number is not None and number > call for number in self._failures)
        return self.job_failed and later and call not in self._failures

    def _is_over(self, call: int) -> bool:
        return call in self._failures or self.job_failed or call <= self._ended_call
