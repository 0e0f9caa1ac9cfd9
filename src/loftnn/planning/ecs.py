"""The edge-cloud-space planner.

It finds the islands of well-connected devices, lines them up along their best links, and splits
each into stages. The cuts for such a layout come from dynamic programming. Local search then
merges, splits, swaps and drops, for a fixed amount of work.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import numpy as np

from loftnn.cluster import Array
from loftnn.plan import Plan
from loftnn.planning.cost_model import Problem
from loftnn.planning.estimate import FIRST, Cuts, Estimator, Indices, Suffixes
from loftnn.planning.network import Ranks

Layout = tuple[Ranks, ...]  # the ranks of each stage
Candidate = tuple[Layout, int]  # with an estimator's index, and so a number of microbatches

_FINALISTS = 6
_PENALTY = 1.2  # on the estimates of a depth, for each exploration there that gained nothing
_NEAR = 1.3
_WORK = 5000  # stages estimated, where a large group counts as several
_LARGE_WORK = 400
_LARGE_CLUSTER = 16
_COARSE_CUTS = 32
_STAGE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class LayoutSearch:
    """Finds the best cuts for layouts, and remembers them. `work` counts the effort so far."""

    def __init__(self, estimators: Sequence[Estimator]) -> None:
        self.estimators = estimators
        self.costs: dict[Candidate, tuple[float, Suffixes | None]] = {}
        self.work = 0.0
        cuts = estimators[0].cuts.blocks
        self._later = functools.cache(lambda layout, choice: self._extend(layout, choice, cuts))

    def cost(self, layout: Layout, choice: int) -> float:
        """The step time of a layout with its best cuts, under the estimator numbered `choice`."""
        if (layout, choice) not in self.costs:
            best = min(self._extend(layout, choice, FIRST), key=lambda t: t.totals[0], default=None)
            self.costs[layout, choice] = (float(best.totals[0]) if best else math.inf, best)
        return self.costs[layout, choice][0]

    def try_all_counts(self, layout: Layout) -> None:
        """Estimates a layout with every number of microbatches."""
        for choice in range(len(self.estimators)):
            self.cost(layout, choice)

    def best(self, count: int) -> list[Candidate]:
        """Up to `count` of the feasible candidates so far, the fastest first."""
        ranked = sorted(self.costs, key=lambda candidate: self.costs[candidate][0])
        return [candidate for candidate in ranked[:count] if self.costs[candidate][1]]

    def finalists(self) -> list[Plan]:
        """The best plans, and the best of each depth and of some other shapes.

        The estimate knows nothing of deferring, from which some shapes gain far more than others.
        """
        ranked, fast = self.best(len(self.costs)), fast_ranks(self.estimators[0].problem)
        near = [c for c in ranked if self.cost(*c) < _NEAR * self.cost(*ranked[0])]
        by_depth = {len(c[0]): c for c in reversed(near)}
        by_shape = {shape_of(c[0], fast): c for c in reversed(near)}
        chosen = dict.fromkeys(
            [
                *sorted(by_depth.values(), key=ranked.index),
                *ranked[:_FINALISTS],
                *sorted(by_shape.values(), key=ranked.index)[:_FINALISTS],
            ]
        )
        found = ((choice, self.costs[layout, choice][1]) for layout, choice in chosen)
        return [self.estimators[choice].plan(suffixes, 0) for choice, suffixes in found if suffixes]

    def _extend(self, layout: Layout, choice: int, starts: Indices) -> list[Suffixes]:
        estimator = self.estimators[choice]
        if not layout:
            return [estimator.end]
        groups = estimator.groups(layout[0])
        self.work += max(1, len(groups)) * (1 + len(layout[0]) / 64)
        rests = self._later(layout[1:], choice) if groups else []
        found = (estimator.extend(group, rests, starts) for group in groups if rests)
        return [suffixes for suffixes in found if suffixes]


def fast_ranks(problem: Problem) -> set[int]:
    seconds = [problem.cost_model.whole_seconds(rank, 1) for rank in problem.ranks]
    most = _NEAR * min(seconds)
    return {rank for rank in problem.ranks if seconds[rank] <= most}


def shape_of(layout: Iterable[Sequence[int]], fast: set[int]) -> Hashable:
    """A key that is equal for layouts whose fast and slow devices have the same places."""
    return tuple((len(ranks), len(fast.intersection(ranks))) for ranks in layout)


def _coarse(problem: Problem, estimators: Sequence[Estimator]) -> Sequence[Estimator]:
    """If there are many cuts, estimators that keep only the thinnest in each slice of the model."""
    cost_model = problem.cost_model
    cuts = np.arange(1, cost_model.blocks)
    if len(cuts) <= 2 * _COARSE_CUTS:
        return estimators
    done = cost_model.seconds(0, problem.rows).sum(0)
    held = np.cumsum(cost_model.costs.sizes.parameters)
    slices = (done[cuts] / done[-1] + held[cuts - 1] / max(held[-1], 1)) / 2 * _COARSE_CUTS // 1
    order = np.lexsort((cost_model.value_bytes[0, 0, cuts], slices))
    thinnest = cuts[order[np.unique(slices[order], return_index=True)[1]]]
    early = cuts[:4]  # a weak device that holds the data may want to do next to nothing
    chosen = Cuts(problem, np.union1d(thinnest, early))
    return [estimator.with_cuts(chosen) for estimator in estimators]


def plan_layouts(estimators: Sequence[Estimator], layouts: Iterable[Layout]) -> list[Plan]:
    """The best plans that have one of these layouts."""
    search = LayoutSearch(estimators)
    for layout in layouts:
        search.try_all_counts(layout)
    return search.finalists()


def plan_ecs(problem: Problem, estimators: Sequence[Estimator], refine: bool = True) -> list[Plan]:
    """The best plans by estimate, the fastest first. `refine` adds the local search."""
    large = len(problem.ranks) > _LARGE_CLUSTER
    work = _LARGE_WORK if large else _WORK
    initial = dict.fromkeys(_with_data_first(found, problem) for found in _initial_layouts(problem))
    for tried in (_coarse(problem, estimators), estimators):
        search = LayoutSearch(tried)
        for layout in sorted(initial, key=len):
            if not large:
                search.try_all_counts(layout)
            elif search.work < work * (1 if search.best(1) else 10):
                for factor in (1, 4, 64):  # more if memory is short
                    if search.cost(layout, _likely_choice(layout, estimators, factor)) < math.inf:
                        break
        if search.best(1) or tried is estimators:
            break
    if refine:
        _improve(search, problem, search.work + work)
    if search.estimators is estimators:
        return search.finalists()
    fine = LayoutSearch(estimators)
    by_depth = {len(c[0]): c for c in reversed(search.best(0 if large else len(search.costs)))}
    for candidate in (*search.best(2 if large else 4 * _FINALISTS), *by_depth.values()):
        fine.cost(*candidate)
    return fine.finalists()


def _improve(search: LayoutSearch, problem: Problem, budget: float) -> None:
    """Local search: tries the neighbours of the best layout that is not yet explored.

    Near-copies of the best would use up the budget, so each that brings nothing makes layouts with
    its number of stages wait.
    """
    explored: set[Layout] = set()
    fruitless: Counter[int] = Counter()
    choices = range(len(search.estimators))
    while search.work < budget:
        waiting = [c for c in search.best(len(search.costs)) if c[0] not in explored]
        if not waiting:
            return
        layout, _ = min(waiting, key=lambda c: search.cost(*c) * _PENALTY ** fruitless[len(c[0])])
        explored.add(layout)
        search.try_all_counts(layout)
        choice = min(choices, key=functools.partial(search.cost, layout))
        to_beat = 0.97 * search.cost(layout, choice)
        for neighbour in _neighbours(layout, problem):
            search.work += 0.1
            wanted = {choice}
            if len(neighbour) != len(layout) or max(map(len, neighbour)) > max(map(len, layout)):
                wanted.add(_likely_choice(neighbour, search.estimators))
            possible = {_nearest_possible(neighbour, n, search.estimators) for n in wanted}
            if min(search.cost(neighbour, n) for n in possible) < to_beat or search.work >= budget:
                break
        else:
            fruitless[len(layout)] += 1


def _likely_choice(layout: Layout, estimators: Sequence[Estimator], factor: int = 1) -> int:
    """The index of an estimator with enough microbatches to fill the layout's pipeline."""
    wanted = (3 * len(layout) - 2) * factor
    enough = (n for n, estimator in enumerate(estimators) if estimator.microbatches >= wanted)
    return _nearest_possible(layout, next(enough, len(estimators) - 1), estimators)


def _nearest_possible(layout: Layout, choice: int, estimators: Sequence[Estimator]) -> int:
    """Lowers `choice` until a microbatch has enough rows for each rank of the largest group."""
    largest = max(map(len, layout))
    while choice and estimators[choice].rows < largest * estimators[choice].least_rows:
        choice -= 1
    return choice


def _with_data_first(layout: Layout, problem: Problem) -> Layout:
    """The layout, changed if need be so that its first stage is on ranks that have the data."""
    data_ranks = problem.first_stage_ranks
    if problem.local_rows:
        return (tuple(problem.local_rows), *_without(layout, data_ranks))
    if problem.own_loop or data_ranks.issuperset(layout[0]):
        return layout
    fastest = min(data_ranks, key=lambda rank: problem.cost_model.whole_seconds(rank, problem.rows))
    found = (tuple(rank for rank in group if rank in data_ranks) for group in layout)
    first = next(filter(None, found), (fastest,))
    return (first, *_without(layout, first))


def _without(layout: Layout, ranks: Collection[int]) -> Layout:
    """The layout less those ranks, and less the stages that then have none."""
    groups = (tuple(rank for rank in group if rank not in ranks) for group in layout)
    return tuple(filter(None, groups))


def _initial_layouts(problem: Problem) -> Iterator[Layout]:
    network, count = problem.cost_model.network, len(problem.ranks)
    seconds = [problem.cost_model.whole_seconds(rank, problem.rows) for rank in range(count)]
    if problem.own_loop:
        for islands in network.islands(problem.ranks):
            island_of = {rank: n for n, island in enumerate(islands) for rank in island}
            runs = itertools.groupby(range(count), island_of.__getitem__)
            yield from _into_stages([tuple(run) for _, run in runs])
        yield tuple((rank,) for rank in range(count))
        return
    by_speed = sorted(range(count), key=seconds.__getitem__)
    for rank in by_speed[: 8 if count <= _LARGE_CLUSTER else 1]:
        yield ((rank,),)
    for islands in network.islands(problem.ranks):
        ordered = [tuple(sorted(island, key=seconds.__getitem__)) for island in islands]
        ordered.sort(key=lambda island: -sum(1 / seconds[rank] for rank in island))
        chain = _chain(ordered, network.link_quality)
        for length in {n for n in (*_STAGE_COUNTS, len(chain)) if n <= min(len(chain), 32)}:
            yield from _into_stages(chain[:length])
            yield from _into_stages(chain[:length][::-1])
        for size in (2**power for power in range(1, len(chain[0]).bit_length())):
            yield from _into_stages([chain[0][:size]], most_stages=2)


def _chain(islands: list[Ranks], rates: Array) -> list[Ranks]:
    """Orders islands from the first one, always going on to the one with the best link."""
    chain, rest = islands[:1], islands[1:]
    while rest:
        chain.append(rest.pop(int(rates[chain[-1][0], [island[0] for island in rest]].argmax())))
    return chain


def _into_stages(islands: Sequence[Ranks], most_stages: int = 32) -> Iterator[Layout]:
    total = sum(map(len, islands))
    for stages in {count for count in (*_STAGE_COUNTS, total) if count <= min(total, most_stages)}:
        layout: list[Ranks] = []
        for island in islands:
            parts = min(len(island), max(1, round(stages * len(island) / total)))
            layout += [tuple(map(int, part)) for part in np.array_split(island, parts)]
        yield tuple(layout)


def _neighbours(layout: Layout, problem: Problem) -> Iterator[Layout]:
    def replaced(start: int, stop: int, *groups: Ranks) -> Layout:
        return tuple(group for group in (*layout[:start], *groups, *layout[stop:]) if group)

    for n, (first, second) in enumerate(itertools.pairwise(layout)):
        yield replaced(n, n + 2, first + second)
        yield replaced(n, n + 2, first[:-1], first[-1:] + second)
        yield replaced(n, n + 2, first + second[:1], second[1:])
    for n, group in enumerate(layout):
        for place in {1, len(group) // 2, len(group) - 1}:
            yield replaced(n, n + 1, group[:place], group[place:])
    if problem.own_loop:
        return
    used = [rank for group in layout for rank in group]
    unused = sorted(set(problem.ranks) - set(used))
    yield layout[::-1]
    for n, group in enumerate(layout):
        if len(layout) > 1:
            yield replaced(n, n + 1)
        yield replaced(n, n + 1, group[: (len(group) + 1) // 2])
    for a, b in itertools.combinations(range(len(layout)), 2):
        yield replaced(a, b + 1, layout[b], *layout[a + 1 : b], layout[a])
    slow = sorted(used, key=lambda rank: problem.cost_model.whole_seconds(rank, problem.rows))
    for gathered in dict.fromkeys(
        tuple(sorted({*unused, *slow[n:]})) for n in range(len(slow), 1, -1)
    ):
        without = _without(layout, gathered)
        for n in range(len(without) + 1) if len(gathered) > 1 else ():
            yield (*without[:n], gathered, *without[n:])
    for rank in (*unused, *used):
        without = _without(layout, [rank])
        if without:
            yield without
        for n in range(len(without) + 1):
            yield (*without[:n], (rank,), *without[n:])
        for n, group in enumerate(without):
            yield (*without[:n], (*group, rank), *without[n + 1 :])
    for a, b in itertools.product(used, (*unused, *used)):
        swap = {a: b, b: a}
        yield tuple(tuple(swap.get(rank, rank) for rank in group) for group in layout)
