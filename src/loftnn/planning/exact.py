"""The exact planner: dynamic programming over cuts, device groups and shares.

The method follows Asteroid (Ye et al., MobiCom 2024). A state is the devices that the later
stages use and the group of the first of them. It holds, for each block, every way that no other
beats in both span and total, so the result is optimal under the estimator's cost.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loftnn.cluster import Array
from loftnn.errors import PlanError
from loftnn.plan import Plan, ranks_of
from loftnn.planning import shares
from loftnn.planning.cost_model import Problem
from loftnn.planning.costs import FORWARD, running_total
from loftnn.planning.estimate import Estimator, Group, Suffixes
from loftnn.planning.network import Ranks

MOST_DEVICES = 10
EVERY_ORDER_DEVICES = 5
EVERY_SHARING = 10  # up to this many ways to share a microbatch, all are tried

_GOOD_ORDERS = 3
_FINALISTS = 6

# From the devices that are still free, to each group that may come last among them.
Choices = Callable[[Ranks], Iterator[Ranks]]


def check_size(devices: int) -> None:
    """Raises if there are too many devices for the exact planner."""
    if devices > MOST_DEVICES:
        raise PlanError(
            f"The exact planner takes up to {MOST_DEVICES} devices, and there are {devices}. "
            "Use planner='ecs'."
        )


def plan_exact(
    problem: Problem, estimators: Sequence[Estimator], hints: Sequence[Plan]
) -> list[Plan]:
    """The best plans, the optimum first. `hints` are good plans, which bound the search."""
    by_count = {estimator.microbatches: estimator for estimator in estimators}
    found = {plan: by_count[plan.num_microbatches].estimate_seconds(plan) for plan in hints}
    ranks = tuple(problem.ranks)
    searches: list[tuple[Ranks, Choices, bool]] = [(ranks, _last_in_order, True)]
    if not problem.own_loop and len(ranks) <= EVERY_ORDER_DEVICES:
        searches = [(ranks, _any_order(problem), False)]
    elif not problem.own_loop:
        orders = [tuple(ranks_of(plan)) for plan in hints]
        orders = [*list(dict.fromkeys(orders))[:_GOOD_ORDERS], ranks]
        searches = [(order, _last_in_order, True) for order in dict.fromkeys(orders)]
    for (order, choices, use_all), estimator in itertools.product(searches, estimators):
        found.update(
            _search(estimator, order, choices, use_all, min(found.values(), default=math.inf))
        )
    return sorted(found, key=found.__getitem__)[:_FINALISTS]


def _search(
    estimator: Estimator, order: Ranks, choices: Choices, use_all: bool, bound: float
) -> dict[Plan, float]:
    """Dynamic programming from the last stage back. Returns plans within `bound`, with seconds."""
    cost_model = estimator.problem.cost_model
    # The least that the blocks before a start can take: on all free devices, perfectly shared.
    least = _least_seconds_per_row(estimator)
    rates = {rank: cost_model.capacities[rank].speed for rank in order}
    work = least.sum(0) * estimator.rows * estimator.microbatches
    states: dict[tuple[Ranks, int], list[Suffixes]] = defaultdict(list)
    states[order, -1].append(estimator.end)
    found = {}
    while states:
        free, _ = key = max(states, key=lambda state: len(state[0]))
        rests = states.pop(key)
        for ranks in choices(free):
            left = tuple(rank for rank in free if rank not in ranks)
            speed = sum(rates[rank] for rank in left) or 1e-300
            own = sum(rates[rank] for rank in ranks)
            allowed = bound * (1 + 1e-9)
            first_end = min(int(rest.starts.min()) for rest in rests)
            possible = (work <= allowed * speed) & (work[first_end] - work <= allowed * own)
            possible[0] &= not (use_all and left)
            possible[1:] &= bool(left)
            starts = np.flatnonzero(possible[:-1])
            bounds = allowed - least[FORWARD] * estimator.rows / speed
            for group in _groups(estimator, ranks) if len(starts) else ():
                if suffixes := estimator.extend(group, rests, starts, bounds):
                    if (whole := np.flatnonzero(suffixes.starts == 0)).size:
                        place = int(whole[suffixes.totals[whole].argmin()])
                        found[estimator.plan(suffixes, place)] = float(suffixes.totals[place])
                        bound = min(bound, float(suffixes.totals[place]))
                    if left and suffixes.starts.any():
                        states[left, estimator.depth_class(suffixes.depth)].append(suffixes)
    return found


def _least_seconds_per_row(estimator: Estimator) -> Array:
    """A lower bound on a row's time at speed 1, as running totals indexed [pass, block].

    Each block is taken on its best kind of device and size of piece.
    """
    found = []
    for timings in estimator.problem.cost_model.costs.timings.values():
        sizes = {estimator.least_rows, estimator.rows}
        sizes |= {rows for rows in timings.rows if estimator.least_rows < rows < estimator.rows}
        found += [timings.at(rows) / rows for rows in sizes]
    return running_total(np.min(found, 0))


def _groups(estimator: Estimator, ranks: Ranks) -> list[Group]:
    ways = shares.number_of_sharings(estimator.rows, estimator.least_rows, len(ranks))
    if ways > EVERY_SHARING or estimator.local_group(ranks):
        return estimator.groups(ranks)
    sharings = shares.all_sharings(estimator.rows, estimator.least_rows, estimator.limits(ranks))
    return [Group(ranks, counts) for counts in sharings] + estimator.sharded(ranks)


def _last_in_order(free: Ranks) -> Iterator[Ranks]:
    return (free[first:] for first in range(len(free)))


def _any_order(problem: Problem) -> Choices:
    """Choices of every ordered group, but with interchangeable devices in only one order."""
    twin_before = {
        rank: max((other for other in range(rank) if _alike(problem, rank, other)), default=None)
        for rank in problem.ranks
    }

    def choices(free: Ranks) -> Iterator[Ranks]:
        for size in range(1, len(free) + 1):
            for ranks in itertools.permutations(free, size):
                twins = [twin_before[rank] for rank in ranks]
                if all(twin not in free or twin in ranks[:n] for n, twin in enumerate(twins)):
                    yield ranks

    return choices


def _alike(problem: Problem, a: int, b: int) -> bool:
    cluster, capacities = problem.cost_model.cluster, problem.cost_model.capacities
    swap = [{a: b, b: a}.get(rank, rank) for rank in problem.ranks]
    return (
        capacities[a] == capacities[b]
        and cluster.members[a].data == cluster.members[b].data
        and problem.local_rows.get(a) == problem.local_rows.get(b)
        and (not problem.row_limits or problem.row_limits[a] == problem.row_limits[b])
        and all(
            np.array_equal(table, table[np.ix_(swap, swap)])
            for table in (cluster.bytes_per_second, cluster.delay_seconds, cluster.media)
        )
    )
