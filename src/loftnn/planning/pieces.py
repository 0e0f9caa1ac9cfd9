"""Which rows of a batch each rank takes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from loftnn.plan import Plan, shares_of

# For each microbatch and stage, the rows of each rank that has any.
Pieces = list[list[dict[int, range]]]


def rows_for_norm(values_per_row: float, wanted_values: int = 2) -> int:
    """The rows that give BatchNorm that many values for each channel. With one it cannot run."""
    return max(1, math.ceil(wanted_values / values_per_row))


def split(rows: int, shares: Sequence[float], least_rows: int = 1) -> list[int]:
    """Whole rows by largest remainder. A part too small to use goes to the others."""
    if sum(shares) == rows and all(isinstance(n, int) and n >= least_rows for n in shares):
        return list(map(int, shares))
    weights = list(map(Fraction, shares))
    while True:
        total = sum(weights)
        exact = [rows * weight / total for weight in weights]
        counts = list(map(math.floor, exact))
        by_remainder = sorted(range(len(exact)), key=lambda n: counts[n] - exact[n])
        for index in by_remainder[: rows - sum(counts)]:
            counts[index] += 1
        short = [n for n, count in enumerate(counts) if 0 < count < min(least_rows, rows)]
        if not short:
            return counts
        weights[min(reversed(short), key=weights.__getitem__)] = Fraction(0)


def cut_into_pieces(plan: Plan, rows: int, least_rows: int = 1) -> Pieces:
    """Microbatches are as `tensor_split` makes them. A small batch gets fewer."""
    count = max(1, min(plan.num_microbatches, rows // least_rows))
    sizes = [rows // count + (number < rows % count) for number in range(count)]
    counts = {
        size: [split(size, shares_of(stage), least_rows) for stage in plan.stages]
        for size in set(sizes)
    }
    return [
        [
            {rank: span for rank, span in zip(stage.ranks, spans(part, first), strict=True) if span}
            for stage, part in zip(plan.stages, counts[size], strict=True)
        ]
        for size, first in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def spans(counts: Sequence[int], first: int = 0) -> list[range]:
    return [
        range(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=first))
    ]


def overlaps(first: dict[int, range], second: dict[int, range]) -> Iterator[tuple[int, int, range]]:
    """A rank of each side and the rows that they have in common, in row order."""
    others = iter(second.items())
    other, theirs = next(others)
    for rank, ours in first.items():
        while True:
            if common := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
                yield rank, other, common
            if theirs.stop >= ours.stop:
                break
            other, theirs = next(others)
