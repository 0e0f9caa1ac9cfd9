"""Checking that all ranks make the same call, without making any of them wait for the answer."""

import math
import threading
import zlib
from collections import defaultdict
from typing import Any

from loftnn.errors import InputError, LoftError, PeerLostError

Invariants = dict[str, Any]  # what must be the same on all ranks, by a name for error messages

SAME_EVERYWHERE = "Pass the same on every rank."
CLOSING = "closing"  # a rank that makes this call while the others make another has left early


class ConsistencyCheck:
    """Compares the invariants with which other ranks make a call with this rank's own."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._own: tuple[int, Invariants, str] = (0, {}, "")
        self._early: dict[int, dict[int, Invariants]] = defaultdict(dict)

    def begin(self, call: int, invariants: Invariants, remedy: str) -> LoftError | None:
        """Starts a call. Gives the first disagreement with the ranks that were there earlier."""
        with self._lock:
            self._own = (call, invariants, remedy)
            early = sorted(self._early.pop(call, {}).items())
            return next(filter(None, (self._difference(*entry) for entry in early)), None)

    def compare(self, call: int, rank: int, invariants: Invariants) -> LoftError | None:
        """Gives the disagreement with that rank, if any. For a later call, `begin` will."""
        with self._lock:
            if call > self._own[0]:
                self._early[call][rank] = invariants
            return self._difference(rank, invariants) if call == self._own[0] else None

    def _difference(self, rank: int, theirs: Invariants) -> LoftError | None:
        _, own, remedy = self._own
        for topic in {**own, **theirs}:
            if not alike(own.get(topic), theirs.get(topic)):
                if topic == "the call":
                    remedy = "Every rank must make the same calls in the same order."
                values = (own.get(topic, "none"), theirs.get(topic, "none"))
                (low, first), (high, second) = sorted(zip((self._rank, rank), values, strict=True))
                detail = ""
                if not any(isinstance(value, list) for value in values):  # those are checksums
                    detail = f": {first} on rank {low}, {second} on rank {high}"
                kind = PeerLostError if topic == "the call" and CLOSING in values else InputError
                return kind(f"Ranks {low} and {high} differ in {topic}{detail}. {remedy}")
        return None


def digest_of(invariants: Invariants) -> int:
    """A number that differs between ranks only if they disagree. It covers the texts alone."""
    texts = sorted(item for item in invariants.items() if isinstance(item[1], str))
    return zlib.crc32(ascii(texts).encode())


def alike(first: Any, second: Any) -> bool:
    """Equality, but floats may differ as the arithmetic of two kinds of processor does."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)
