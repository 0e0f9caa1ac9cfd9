"""How much the mean of a piece counts in that of the whole batch."""

from collections.abc import Sequence
from typing import NamedTuple


class Count(NamedTuple):
    """The `items` that a mean is over, and what keeps its divisor away from zero. It is JSON."""

    items: float
    added: float = 0.0
    least: float = 0.0

    @property
    def divisor(self) -> float:
        return max(self.items + self.added, self.least)


def total_of(counts: Sequence[Sequence[float]]) -> float:
    """The divisor for the whole batch, in which the pieces' guard counts once."""
    return Count(sum(count[0] for count in counts), *counts[0][1:]).divisor
