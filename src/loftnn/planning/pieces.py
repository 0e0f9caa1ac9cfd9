"""Which rows of a batch each rank takes. A piece is one rank's rows of one microbatch."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from fractions import Fraction

from loftnn.plan import Plan, row_shares

# For each microbatch and stage, the rows of each rank that has any.
Pieces = list[list[dict[int, range]]]
Sources = list[dict[int, range]]  # for each microbatch, the rows that each rank brought


def rows_for_norm(values_per_row: float, wanted_values: int = 2) -> int:
    """The rows that give BatchNorm that many values for each channel. It needs at least two."""
    return max(1, math.ceil(wanted_values / values_per_row))


def split(rows: int, shares: Sequence[float], least_rows: int = 1) -> list[int]:
    """Divides `rows` in proportion to `shares`, by largest remainder.

    A part with fewer than `least_rows` goes to the others.
    """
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
    """Cuts a batch into microbatches, as `tensor_split` does, and those by each stage's shares.

    A small batch gets fewer microbatches than the plan has.
    """
    return _pieces(plan, _microbatches(rows, plan.num_microbatches, least_rows), least_rows)


def cut_local_rows(
    plan: Plan, counts: Sequence[tuple[int, int]], least_rows: int = 1
) -> tuple[Sources, Pieces]:
    """Cuts a batch whose rows lie on several ranks. `counts` has (rank, rows) pairs.

    Every microbatch has some of each rank's rows, and a stage on exactly those ranks leaves them
    where they are.
    """
    parts = (_microbatches(rows, plan.num_microbatches, least_rows) for _, rows in counts)
    sources, first = [], 0
    for sizes in itertools.zip_longest(*parts, fillvalue=0):
        sources.append(_by_rank([rank for rank, _ in counts], sizes, first))
        first += sum(sizes)
    pieces = _pieces(plan, [sum(map(len, found.values())) for found in sources], least_rows)
    for number in stages_with_data(plan, [rank for rank, _ in counts]):
        for stages, own in zip(pieces, sources, strict=True):
            stages[number] = own
    return sources, pieces


def stages_with_data(plan: Plan, data_ranks: Collection[int]) -> list[int]:
    """The stages that take their samples on exactly the ranks that have the data."""
    return [n for n, stage in enumerate(plan.stages) if set(row_shares(stage)) == set(data_ranks)]


def _microbatches(rows: int, most: int, least_rows: int) -> list[int]:
    count = max(1, min(most, rows // least_rows))
    return [rows // count + (number < rows % count) for number in range(count)]


def _pieces(plan: Plan, sizes: Sequence[int], least_rows: int) -> Pieces:
    stages = list(map(row_shares, plan.stages))
    counts = {size: [split(size, [*s.values()], least_rows) for s in stages] for size in set(sizes)}
    return [
        [_by_rank(stage, part, first) for stage, part in zip(stages, counts[size], strict=True)]
        for size, first in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def _by_rank(ranks: Iterable[int], counts: Sequence[int], first: int) -> dict[int, range]:
    return {rank: span for rank, span in zip(ranks, spans(counts, first), strict=True) if span}


def spans(counts: Sequence[int], first: int = 0) -> list[range]:
    """Consecutive ranges of those lengths, starting at `first`."""
    return [
        range(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=first))
    ]


def shared_rows(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def overlaps(first: dict[int, range], second: dict[int, range]) -> Iterator[tuple[int, int, range]]:
    """Yields a rank of each side and the rows that they have in common, in row order."""
    others = iter(second.items())
    other, theirs = next(others)
    for rank, ours in first.items():
        while True:
            if common := shared_rows(ours, theirs):
                yield rank, other, common
            if theirs.stop >= ours.stop:
                break
            other, theirs = next(others)
