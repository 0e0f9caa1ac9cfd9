"""Ways to share a microbatch among the ranks of a stage."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

Counts = tuple[int, ...]


def balanced(
    rows: int, least: int, limits: Sequence[int], cost: Callable[[int, int], float]
) -> Counts | None:
    """Shares out `rows` so that the largest `cost(index, count)` stays low.

    Each rank gets from `least` to its limit. Returns None if that is impossible.
    """
    if least * len(limits) > rows or sum(limits) < rows or min(limits) < least:
        return None
    # A start in proportion, a little low, leaves few rows to hand out one by one.
    mean = max(least, rows // len(limits))
    rates = [1 / max(cost(place, mean), 1e-12) for place in range(len(limits))]
    spare = 0.9 * (rows - least * len(limits)) / sum(rates) if rows > 64 else 0.0
    counts = [
        min(limit, max(least, int(spare * rate))) for limit, rate in zip(limits, rates, strict=True)
    ]

    def offer(place: int) -> tuple[float, int]:
        return (
            cost(place, counts[place] + 1) if counts[place] < limits[place] else math.inf
        ), place

    offers = sorted(map(offer, range(len(limits))))
    for _ in range(rows - sum(counts)):
        place = offers[0][1]
        counts[place] += 1
        heapq.heapreplace(offers, offer(place))
    return tuple(counts)


def number_of_sharings(rows: int, least: int, ranks: int) -> int:
    """In how many ways that many ranks can share `rows`, with at least `least` each."""
    spare = rows - least * ranks
    return math.comb(spare + ranks - 1, ranks - 1) if spare >= 0 else 0


def all_sharings(rows: int, least: int, limits: Sequence[int]) -> Iterator[Counts]:
    """Yields every way to share `rows` that gives each rank from `least` to its limit."""
    spare = rows - least * len(limits)
    for marks in itertools.combinations_with_replacement(range(spare + 1), len(limits) - 1):
        counts = tuple(least + b - a for a, b in itertools.pairwise((0, *marks, spare)))
        if spare >= 0 and all(map(int.__le__, counts, limits)):
            yield counts
