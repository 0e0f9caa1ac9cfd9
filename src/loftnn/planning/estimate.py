"""A closed form for a plan's step time, quick enough to search with.

It is built from the last stage to the first. For the stages from some block on:

    span = max(microbatches * stage, stage + hop + link, stage + hop + span of the later ones)
    total = max(span + reduction + optimizer, forward + transfer + total of the later ones)

`span` runs from the stage's first forward to its last backward, and `total` to the step's end.
"""

import functools
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loftnn.cluster import Array
from loftnn.plan import Plan, Stage
from loftnn.planning.costs import FORWARD, PIECE_SECONDS, Prices, running_total
from loftnn.planning.pieces import overlaps, spans

Indices = NDArray[np.intp]
Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    """With `keep_ranks`, stages follow rank order and every rank gets parameters and samples."""

    prices: Prices
    rows: int
    num_microbatches: int | None = None
    keep_ranks: bool = False
    row_limits: Sequence[int] = field(default_factory=tuple)


class Group(NamedTuple):
    """The ranks of a stage, and each one's rows of a microbatch."""

    ranks: Ranks
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Tails:
    """Ways to run the model from block `starts[n]` on, with `group` holding the first stage."""

    group: Group | None
    starts: Indices
    spans: Array
    totals: Array
    rest: "Tails | None" = None
    rest_places: Indices | None = None


class Estimator:
    """For one number of microbatches. `cuts` are the blocks at which a later stage may start."""

    def __init__(self, problem: Problem, microbatches: int, least_rows: int, cuts: Indices) -> None:
        self.problem, self.microbatches, self.cuts = problem, microbatches, cuts
        self.rows = math.ceil(problem.rows / microbatches)
        self._least_rows = min(least_rows, self.rows)
        prices = self._prices = problem.prices
        self._rigid = np.array([*prices.costs.rigid, False])
        costs = prices.costs
        self._owned = running_total(
            costs.trainable_bytes if any(costs.trainable_bytes) else costs.parameter_bytes
        )
        self.end = Tails(None, np.array([prices.blocks]), np.zeros(1), np.zeros(1))
        self.group = functools.cache(self._balanced)
        self._work = functools.cache(self._work_of)
        self._hop = functools.cache(self._hop_between)

    def extend(self, group: Group, rest: Tails, starts: Indices) -> Tails:
        """For each of `starts`, the best way to put a stage on `group` in front of `rest`."""
        span, total = self.candidates(group, rest, starts)
        places = (total + 1e-3 * span).argmin(1)
        chosen = (np.arange(len(starts)), places)
        kept = np.isfinite(total[chosen])
        return Tails(
            group, starts[kept], span[chosen][kept], total[chosen][kept], rest, places[kept]
        )

    def candidates(self, group: Group, rest: Tails, starts: Indices) -> tuple[Array, Array]:
        """Span and total, indexed [start, place in `rest`]. Infinite where no plan exists."""
        ends, prices = rest.starts, self._prices

        def between(totals: Array) -> Array:
            return np.asarray(totals[ends] - totals[starts, None])

        classes, overhead, ring, optimizer = self._work(group)
        forward = functools.reduce(np.maximum, (between(passes) for passes, _ in classes))
        busy = functools.reduce(np.maximum, (between(both) for _, both in classes)) + overhead
        size = between(prices.trainable_bytes)
        after = size * optimizer
        if len(group.ranks) > 1:
            after += prices.after_backward_seconds(ring, size, busy - forward)
        span = self.microbatches * busy
        if rest.group is None:
            total = span + after
        else:
            there, round_trip, queueing = self._hop(group, rest.group)[:, ends]
            span = np.maximum(span, busy + (round_trip + np.maximum(queueing, rest.spans)))
            total = np.maximum(span + after, forward + (there + rest.totals))
        possible = between(self._owned) > 0 if self.problem.keep_ranks else ends > starts[:, None]
        return span, np.where(possible, total, np.inf)

    def plan(self, tails: Tails, place: int) -> Plan:
        stages = []
        while tails.group and tails.rest and tails.rest_places is not None:
            start = self._prices.costs.starts[tails.starts[place]]
            stages.append(Stage(start, tails.group.ranks, tails.group.counts))
            place = int(tails.rest_places[place])
            tails = tails.rest
        return Plan(stages, self.microbatches)

    def _balanced(self, ranks: Ranks) -> Group | None:
        """Each further row goes to the rank that would be done with it first."""
        limits = [
            self.problem.row_limits[r] if self.problem.row_limits else self.rows for r in ranks
        ]
        counts = [self._least_rows] * len(ranks)
        if sum(counts) > self.rows or sum(limits) < self.rows or min(limits) < self._least_rows:
            return None

        def offer(place: int) -> tuple[float, int]:
            if counts[place] >= limits[place]:
                return math.inf, place
            return float(self._prices.seconds(ranks[place], counts[place] + 1)[:, -1].sum()), place

        if len(ranks) == 1:
            return Group(ranks, (self.rows,))
        offers = sorted(map(offer, range(len(ranks))))
        for _ in range(self.rows - sum(counts)):
            place = offers[0][1]
            counts[place] += 1
            heapq.heapreplace(offers, offer(place))
        return Group(ranks, tuple(counts))

    def _work_of(
        self, group: Group
    ) -> tuple[list[tuple[Array, Array]], float, tuple[float, float], float]:
        prices, members = self._prices, self._prices.cluster.members
        # Of the ranks with the same kind and rows, only the slowest matters.
        by_speed = sorted(zip(*group, strict=True), key=lambda pair: -members[pair[0]].speed)
        slowest = {(members[rank].kind, count): rank for rank, count in by_speed}
        seconds = [prices.seconds(rank, count) for (_, count), rank in slowest.items()]
        return (
            [(passes[FORWARD], passes.sum(0)) for passes in seconds],
            PIECE_SECONDS / members[by_speed[-1][0]].speed,
            prices.ring(group.ranks),
            max(map(prices.optimizer_seconds_per_byte, slowest.values())),
        )

    def _hop_between(self, before: Group, after: Group) -> Array:
        """For each cut: one microbatch's way there, there and back, and the queue of the others."""
        cluster = self._prices.cluster
        sides = (
            dict(zip(group.ranks, spans(group.counts), strict=True)) for group in (before, after)
        )
        senders, receivers, rows = zip(*overlaps(*sides), strict=True)
        counts = np.array(list(map(len, rows)))
        ways = []
        for pairs, (per_row, fixed) in zip(
            ((senders, receivers), (receivers, senders)), self._prices.value_bytes, strict=True
        ):
            rates = cluster.bytes_per_second[pairs]
            busy = per_row * (counts / rates).max() + fixed / rates.min()
            tied = self._prices.tied_bytes / rates.min()
            ways.append((busy, cluster.delay_seconds[pairs].max(), tied))
        (there, delay, lent), (back, delay_back, repaid) = ways
        hop = np.stack(
            [
                there + delay + lent,
                there + delay + lent + back + delay_back + repaid,
                (self.microbatches - 1) * np.maximum(there, back),
            ]
        )
        return hop if before.counts == after.counts else np.where(self._rigid, np.inf, hop)
