"""A closed form for a plan's step time, quick enough to search with.

It is built from the last stage to the first. For the stages from some block on:

    span = max(microbatches * stage, stage + hop + queue on the link, stage + hop + later span)
    total = max(span + reduction + optimizer, forward + transfer + later total)

`span` runs from the stage's first forward to its last backward, and `total` to the step's end.
A stage's time includes the recomputation that it needs to fit.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loftnn.cluster import Array
from loftnn.plan import Plan, Stage, shares_of
from loftnn.planning import shares
from loftnn.planning.cost_model import PIECE_SECONDS, Problem, after_backward_seconds
from loftnn.planning.costs import FORWARD, running_total
from loftnn.planning.memory import Load, StageMemory
from loftnn.planning.network import Ranks, SumCost
from loftnn.planning.pieces import split
from loftnn.planning.sharding import sharded_seconds

Indices = NDArray[np.intp]

FIRST = np.array([0])


class Group(NamedTuple):
    """The ranks of a stage, and each one's number of rows of a microbatch.

    In a sharded stage one rank takes all rows, and splits the output features with its `servers` in
    the ratio `features`.
    """

    ranks: Ranks
    counts: shares.Counts
    servers: Ranks = ()
    features: shares.Counts = ()


@dataclass(frozen=True, eq=False)
class Suffixes:
    """Ways to run the model's last `depth` stages, of which the first is on `group`.

    Way n begins at block `starts[n]`, has the times `spans[n]` and `totals[n]`, and goes on as way
    `places[n]` of `rests[which[n]]`.
    """

    group: Group | None
    depth: int
    starts: Indices
    spans: Array
    totals: Array
    rests: Sequence["Suffixes"] = ()
    which: Indices | None = None
    places: Indices | None = None


class _GroupCosts(NamedTuple):
    """What a stage on one group costs, whichever blocks it gets."""

    seconds: list[tuple[Array, Array]]  # forward, and all passes, of each rank that may be last
    loads: list[tuple[Load, float]]  # with the available bytes, of each rank that may be tightest
    overhead_seconds: float
    summing: SumCost
    summing_seconds_per_byte: float  # of the slowest processor
    optimizer_seconds_per_byte: float


class Cuts:
    """The blocks at which a search lets a stage start, and the memory of the stages between."""

    def __init__(self, problem: Problem, blocks: Indices | None = None) -> None:
        cost_model = problem.cost_model
        self.blocks = np.arange(1, cost_model.blocks) if blocks is None else blocks
        edges = np.array([0, *self.blocks, cost_model.blocks])
        self._places = np.searchsorted(edges, np.arange(cost_model.blocks + 1))
        self._memory = StageMemory(cost_model.memory, edges[:, None], edges[None])
        self._whole = StageMemory(cost_model.memory, 0, cost_model.blocks)
        self._allowed = problem.options.use_ambp
        self._table = functools.lru_cache(2048)(self._least_recomputation)
        # Twice, since a part of the model has messages and copies that the whole has not.
        self.fits_easily = functools.cache(
            lambda load, available: 2 * self._whole.peak_bytes(load, 0) <= available
        )

    def recomputation(
        self, load: Load, available: float, firsts: Indices, ends: Indices
    ) -> Indices:
        """For each first and end, the block at which recomputation ends; -1 if nothing fits."""
        return self._table(load, available)[self._places[firsts]][:, self._places[ends]]

    def _least_recomputation(self, load: Load, available: float) -> Indices:
        recomputed, fits = self._memory.least_recomputation(load, available, self._allowed)
        return np.where(fits, recomputed, -1).astype(np.int16)


class Estimator:
    """Estimates and builds plans with one number of microbatches.

    No stage holds more than `most_held` microbatches at once, and no piece has fewer than
    `least_rows` rows.
    """

    def __init__(
        self,
        problem: Problem,
        cuts: Cuts,
        microbatches: int,
        least_rows: int,
        most_held: int,
        sharding: bool = False,
    ) -> None:
        self._sharding = sharding
        self.problem, self.cuts, self.microbatches = problem, cuts, microbatches
        self.rows = math.ceil(problem.rows / microbatches)
        self.least_rows = min(least_rows, self.rows)
        self._most_held = min(most_held, microbatches)
        cost_model = self._cost_model = problem.cost_model
        self._rigid = np.array([*cost_model.costs.rigid, False])
        sizes = cost_model.costs.sizes
        self._owned = running_total(sizes.trainable if sizes.trainable.any() else sizes.parameters)
        self._shardable = running_total(sizes.shardable)
        self.end = Suffixes(None, 0, np.array([cost_model.blocks]), np.zeros(1), np.zeros(1))
        self._available = [capacity.available_bytes for capacity in cost_model.capacities]
        worst = self.load(self.rows, min(self._most_held, len(problem.ranks)), True, True)
        self.memory_is_tight = not cuts.fits_easily(worst, min(self._available))
        self.groups = functools.cache(self._groups)
        self._group_costs = functools.cache(self._costs_of)
        self._hop = functools.cache(self._hop_between)

    def with_cuts(self, cuts: Cuts) -> "Estimator":
        return Estimator(
            self.problem, cuts, self.microbatches, self.least_rows, self._most_held, self._sharding
        )

    def load(self, rows: int, held: int, replicated: bool, on_gpu: bool) -> Load:
        outputs = self.problem.output_rows(rows, self.microbatches, replicated)
        return Load(rows, held, replicated, on_gpu, outputs)

    def limits(self, ranks: Ranks) -> list[int]:
        """The most rows of a microbatch that each of those ranks may take."""
        given = self.problem.row_limits
        return [given[rank] for rank in ranks] if given else [self.rows] * len(ranks)

    def depth_class(self, depth: int) -> int:
        """A key that is equal for depths which ask the same memory of the stages in front."""
        return min(depth, self._most_held - 1) if self.memory_is_tight else 0

    def extend(
        self, group: Group, rests: Sequence[Suffixes], starts: Indices, bounds: Array | None = None
    ) -> Suffixes | None:
        """Puts a stage on `group` in front of `rests`, which must be of one depth class.

        It keeps the best way from each of `starts`. With `bounds` on the total for each start, it
        keeps every way within them that no other beats in both span and total.
        """
        if group.ranks[1:] and self._cost_model.costs.restrictions.replicas:
            return None
        if len(starts) and starts[0] == 0 and not self._may_be_first(group):
            starts = starts[1:]
        later = [self._across_link(group, rest) for rest in rests]
        ends, later_spans, later_totals = np.concatenate(later, 1)
        which = np.repeat(np.arange(len(rests)), [len(rest.starts) for rest in rests])
        places = np.concatenate([np.arange(len(rest.starts)) for rest in rests])
        kept = np.flatnonzero(np.isfinite(later_totals))
        if bounds is not None:
            kept = kept[_undominated(ends[kept], later_spans[kept], later_totals[kept])]
        if not (len(starts) and len(kept)):
            return None
        stops, column = np.unique(ends[kept].astype(np.intp), return_inverse=True)
        depth = rests[0].depth + 1
        forward, busy, after = self._stage(group, depth, starts[:, None], stops)[..., column]
        span = np.maximum(self.microbatches * busy, busy + later_spans[kept])
        total = np.maximum(span + after, forward + later_totals[kept])
        if bounds is None:
            row, col = np.arange(len(starts)), (total + 1e-3 * span).argmin(1)
            good = np.flatnonzero(np.isfinite(total[row, col]))
        else:
            row, col = np.nonzero(np.isfinite(total) & (total <= bounds[starts, None]))
            good = _undominated(row, span[row, col], total[row, col])
        if not len(good):
            return None
        row, col = row[good], col[good]
        ways = (starts[row], span[row, col], total[row, col])
        return Suffixes(group, depth, *ways, rests, which[kept][col], places[kept][col])

    def estimate_seconds(self, plan: Plan) -> float:
        """The estimated seconds of a step, or infinity if the plan is not allowed.

        The plan's shares must be rows of a microbatch.
        """
        suffixes: Suffixes | None = self.end
        for stage in reversed(plan.stages):
            ranks, counts = tuple(stage.ranks), tuple(map(int, shares_of(stage)))
            group = (
                Group(ranks[:1], (self.rows,), ranks[1:], counts)
                if stage.shard
                else Group(ranks, counts)
            )
            start = bisect.bisect_left(self._cost_model.costs.starts, int(stage.start))
            bounded = zip(group.counts, self.limits(group.ranks), strict=True)
            if suffixes is None or not all(self.least_rows <= n <= limit for n, limit in bounded):
                return math.inf
            suffixes = self.extend(group, [suffixes], np.array([start]))
        return math.inf if suffixes is None else float(suffixes.totals[0])

    def plan(self, suffixes: Suffixes, place: int) -> Plan:
        """The plan that way number `place` of `suffixes` stands for."""
        stages = []
        while suffixes.group and suffixes.which is not None and suffixes.places is not None:
            start = self._cost_model.costs.starts[suffixes.starts[place]]
            ranks, counts, servers, features = suffixes.group
            stages.append(Stage(start, ranks + servers, features or counts, shard=bool(servers)))
            suffixes, place = suffixes.rests[suffixes.which[place]], int(suffixes.places[place])
        return Plan(stages, self.microbatches)

    def local_group(self, ranks: Ranks) -> Group | None:
        """If `ranks` are exactly those with local data, their group, with each one's own rows."""
        local = self.problem.local_rows
        if set(ranks) != set(local):
            return None
        return Group(ranks, tuple(split(self.rows, [local[rank] for rank in ranks])))

    def sharded(self, ranks: Ranks) -> list[Group]:
        """The sharded groups to try on those ranks, with features in proportion to memory.

        Some give fewer to the first rank, which has all the rest of the stage to hold.
        """
        if not self._sharding or len(ranks) == 1:
            return []
        first, *others = self._finite_available(ranks)
        weights = ([factor * first, *others] for factor in (1, 0.6, 0.2))
        features = (tuple(max(1, round(100 * w / sum(found))) for w in found) for found in weights)
        return [Group(ranks[:1], (self.rows,), ranks[1:], found) for found in features]

    def _finite_available(self, ranks: Ranks) -> list[float]:
        return [min(max(self._available[rank], 1), 1e15) for rank in ranks]

    def _may_be_first(self, group: Group) -> bool:
        if self.problem.local_rows:
            return group == self.local_group(group.ranks) and all(group.counts)
        return self.problem.first_stage_ranks.issuperset(group.ranks + group.servers)

    def _groups(self, ranks: Ranks) -> list[Group]:
        """The shares to try on those ranks: by speed, and if it may matter, by memory or equal."""
        cost_model, limits = self._cost_model, self.limits(ranks)
        if own := self.local_group(ranks):
            return [own] if all(own.counts) else []
        if len(ranks) == 1:
            return [Group(ranks, (self.rows,))] if limits[0] >= self.rows else []
        costs = [lambda place, rows: cost_model.whole_seconds(ranks[place], rows)]
        available = self._finite_available(ranks)
        if self.memory_is_tight and max(available) > 1.1 * min(available):
            costs.append(lambda place, rows: rows / available[place])
        if self._rigid.any():
            costs.append(lambda _, rows: rows)
        found = (shares.balanced(self.rows, self.least_rows, limits, cost) for cost in costs)
        replicated = [Group(ranks, counts) for counts in dict.fromkeys(found) if counts]
        return replicated + self.sharded(ranks)

    def _across_link(self, group: Group, rest: Suffixes) -> Array:
        """The starts, spans and totals of `rest`, with the link from a stage on `group` added."""
        if rest.group is None:
            return np.stack([rest.starts, rest.spans, rest.totals])
        there, round_trip, queueing = self._hop(group, rest.group)[:, rest.starts]
        spans = round_trip + np.maximum(queueing, rest.spans)
        return np.stack([rest.starts, spans, there + rest.totals])

    def _stage(self, group: Group, depth: int, firsts: Indices, ends: Indices) -> Array:
        """A stage's seconds: a microbatch's forward, all its passes, and what follows the last."""
        cost_model, work = self._cost_model, self._group_costs(group)
        if self.problem.own_loop:
            possible = self._owned[ends] > self._owned[firsts]
        else:
            possible = ends > firsts
        if self.problem.local_rows:
            possible &= ends >= cost_model.costs.sizes.first_private_cut
        if group.servers:
            possible &= self._shardable[ends] > self._shardable[firsts]
        recomputed = firsts
        for one, available in work.loads if self.memory_is_tight else ():
            load = one._replace(held=min(depth, self._most_held))
            if not self.cuts.fits_easily(load, available):
                needed = self.cuts.recomputation(load, available, firsts[:, 0], ends)
                recomputed, possible = np.maximum(recomputed, needed), possible & (needed >= 0)
        forward = busy = np.zeros(1)
        for forwards, passes in work.seconds:
            forward = np.maximum(forward, forwards[ends] - forwards[firsts])
            busy = np.maximum(
                busy, passes[ends] + (forwards[recomputed] - forwards[firsts] - passes[firsts])
            )
        if cost_model.costs.restrictions.coupled and self.microbatches > 1 and self.memory_is_tight:
            busy = busy + forward  # the pass without gradients
        size = cost_model.trainable_bytes[ends] - cost_model.trainable_bytes[firsts]
        after = size * work.optimizer_seconds_per_byte
        if len(group.ranks) > 1:
            after += after_backward_seconds(
                work.summing, work.summing_seconds_per_byte, size, busy - forward
            )
        return np.stack([forward, np.where(possible, busy + work.overhead_seconds, np.inf), after])

    def _costs_of(self, group: Group) -> _GroupCosts:
        cost_model = self._cost_model
        slowest: dict[tuple[str, int], tuple[float, int]] = {}
        tightest: dict[Load, float] = {}
        for rank, rows in zip(group.ranks, group.counts, strict=True):
            capacity = cost_model.capacities[rank]
            entry = (capacity.speed, rank)
            slowest[capacity.kind, rows] = min(entry, slowest.get((capacity.kind, rows), entry))
            if self.memory_is_tight:
                key = self.load(rows, 1, len(group.ranks) > 1, capacity.on_gpu)
                tightest[key] = min(self._available[rank], tightest.get(key, math.inf))
        seconds = [cost_model.seconds(rank, rows) for (_, rows), (_, rank) in slowest.items()]
        if group.servers:
            ranks, tightest = group.ranks + group.servers, {}
            seconds = [sharded_seconds(cost_model, ranks, group.features, self.rows)]
            for rank, share in zip(ranks, group.features, strict=True):
                key = self.load(self.rows, 1, False, cost_model.capacities[rank].on_gpu)
                key = key._replace(part=share / sum(group.features), serving=rank in group.servers)
                tightest[key] = min(self._available[rank], tightest.get(key, math.inf))
        network = cost_model.sums
        summing = network.sum_cost(network.route(group.ranks, cost_model.trainable_bytes[-1] / 2))
        return _GroupCosts(
            [(passes[FORWARD], passes.sum(0)) for passes in seconds],
            list(tightest.items()),
            PIECE_SECONDS / min(slowest.values())[0],
            summing,
            cost_model.summing_seconds_per_byte(min(slowest.values())[1], summing),
            max(cost_model.optimizer_seconds_per_byte(rank) for _, rank in slowest.values()),
        )

    def _hop_between(self, before: Group, after: Group) -> Array:
        """Each cut's seconds: a microbatch one way, there and back, and the others' queue."""
        cost_model = self._cost_model
        stops = [np.cumsum(group.counts) for group in (before, after)]
        marks = np.union1d(*stops)
        rows = np.diff(marks, prepend=0)
        senders, receivers = (
            np.array(group.ranks)[np.searchsorted(stop, marks)]
            for group, stop in zip((before, after), stops, strict=True)
        )
        busy, latency = [], []
        is_thin = cost_model.network.drops_zeros(senders[0], receivers[0])
        sizes = cost_model.nonzero_bytes if is_thin else cost_model.value_bytes
        for pairs, (per_row, fixed) in zip(
            ((senders, receivers), (receivers, senders)), sizes, strict=True
        ):
            per_byte = cost_model.network.seconds(*pairs, 1.0)
            busy.append(per_row * cost_model.network.seconds(*pairs, rows) + fixed * per_byte)
            delay = cost_model.cluster.delay_seconds[pairs].max()
            latency.append(busy[-1] + delay + cost_model.tied_bytes * per_byte)
        media, a, b = cost_model.cluster.media, senders[0], receivers[0]
        turn = busy[0] + busy[1] if media[a, b] == media[b, a] >= 0 else np.maximum(*busy)
        hop = np.stack([latency[0], latency[0] + latency[1], (self.microbatches - 1) * turn])
        changing = len(before.ranks) > 1 and before == self.local_group(before.ranks)
        alike = before.counts == after.counts and not changing
        return hop if alike else np.where(self._rigid, np.inf, hop)


def _undominated(keys: Array | Indices, firsts: Array, seconds: Array) -> Indices:
    """The indices of the entries that none with the same key beats or equals in both values."""
    order = np.lexsort((seconds, firsts, keys))
    # Ranks stand in for the second values, so that an offset for each key loses no precision.
    ranks = np.unique(seconds[order], return_inverse=True)[1]
    levels = ranks - keys[order].astype(np.intp) * (len(order) + 1)
    best_before = np.minimum.accumulate(np.concatenate([[len(order) + 1], levels]))[:-1]
    return np.asarray(order[levels < best_before])
