"""The edge-cloud-space planner.

It finds the islands of well-connected devices, lines them up along their best links, and splits
each into stages. The cuts for such a layout come from dynamic programming. Local search then
merges, splits, swaps and drops, for a fixed amount of work.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from loftnn.cluster import Array
from loftnn.plan import Plan
from loftnn.planning.estimate import Estimator, Problem, Ranks, Tails

Layout = tuple[Ranks, ...]  # the ranks of each stage

_FINALISTS = 8
_STAGES_PRICED = 4000
_STAGE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FIRST = np.array([0])


class Search:
    """Prices layouts, and remembers them. A candidate is a layout and a place in `estimators`."""

    def __init__(self, estimators: Sequence[Estimator]) -> None:
        self.estimators = estimators
        self.priced: dict[tuple[Layout, int], tuple[float, Tails | None]] = {}
        self._tails: dict[tuple[Layout, int], Tails | None] = {}
        self.work = 0

    def price(self, layout: Layout, choice: int) -> float:
        if (layout, choice) not in self.priced:
            tails = self._extend(layout, choice, first=True)
            self.priced[layout, choice] = (float(tails.totals[0]) if tails else math.inf, tails)
        return self.priced[layout, choice][0]

    def best(self, count: int) -> list[tuple[Layout, int]]:
        ranked = sorted(self.priced, key=lambda candidate: self.priced[candidate][0])
        return [candidate for candidate in ranked[:count] if self.priced[candidate][1]]

    def finalists(self) -> list[Plan]:
        found = (
            (choice, self.priced[layout, choice][1]) for layout, choice in self.best(_FINALISTS)
        )
        return [self.estimators[choice].plan(tails, 0) for choice, tails in found if tails]

    def _extend(self, layout: Layout, choice: int, first: bool = False) -> Tails | None:
        estimator = self.estimators[choice]
        if not layout:
            return estimator.end
        if not first and (layout, choice) in self._tails:
            return self._tails[layout, choice]
        tails = None
        self.work += 1 + len(layout[0]) // 8
        if (group := estimator.group(layout[0])) and (rest := self._extend(layout[1:], choice)):
            tails = estimator.extend(group, rest, _FIRST if first else estimator.cuts)
            tails = tails if len(tails.starts) else None
        if not first:
            self._tails[layout, choice] = tails
        return tails


def plan_layouts(layouts: Iterable[Layout], estimators: Sequence[Estimator]) -> list[Plan]:
    """The best plans that have one of these layouts."""
    search = Search(estimators)
    for layout, choice in itertools.product(layouts, range(len(estimators))):
        search.price(layout, choice)
    return search.finalists()


def plan_ecs(problem: Problem, estimators: Sequence[Estimator]) -> list[Plan]:
    search = Search(estimators)
    for layout in dict.fromkeys(_seeds(problem)):
        for choice in range(len(estimators)):
            search.price(layout, choice)
    budget = search.work + _STAGES_PRICED
    explored: set[tuple[Layout, int]] = set()
    while search.work < budget:
        current = next((c for c in search.best(_FINALISTS) if c not in explored), None)
        if current is None:
            break
        explored.add(current)
        layout, choice = current
        for other in range(len(estimators)):
            search.price(layout, other)
        for neighbour in _neighbours(layout, problem):
            search.price(neighbour, choice)
            if search.work >= budget:
                break
    return search.finalists()


def _seeds(problem: Problem) -> Iterator[Layout]:
    cluster = problem.prices.cluster
    count = len(cluster.members)
    rates = np.minimum(cluster.bytes_per_second, cluster.bytes_per_second.T)
    seconds = [problem.prices.seconds(rank, problem.rows)[:, -1].sum() for rank in range(count)]
    if problem.keep_ranks:
        for islands in _islands(rates):
            island_of = {rank: n for n, island in enumerate(islands) for rank in island}
            runs = itertools.groupby(range(count), island_of.__getitem__)
            yield from _into_stages([tuple(run) for _, run in runs])
        yield tuple((rank,) for rank in range(count))
        return
    yield ((int(np.argmin(seconds)),),)
    for islands in _islands(rates):
        ordered = [tuple(sorted(island, key=seconds.__getitem__)) for island in islands]
        ordered.sort(key=lambda island: -sum(1 / seconds[rank] for rank in island))
        chain = _chain(ordered, rates)
        for length in {n for n in (*_STAGE_COUNTS, len(chain)) if n <= len(chain)}:
            yield from _into_stages(chain[:length])
            yield from _into_stages(chain[:length][::-1])


def _islands(rates: Array) -> Iterator[list[Ranks]]:
    """All devices as one island, and then the islands that ever faster links hold together."""
    count = len(rates)
    yield [tuple(range(count))]
    # Prim's algorithm: the edges of the spanning tree with the fastest links.
    reach, via = rates[0].copy(), np.zeros(count, dtype=np.intp)
    outside, edges = np.arange(count) > 0, []
    for _ in range(count - 1):
        rank = int(np.where(outside, reach, -1).argmax())
        edges.append((rank, int(via[rank]), reach[rank]))
        outside[rank] = False
        via[rates[rank] > reach] = rank
        reach = np.maximum(reach, rates[rank])
    for slower, faster in itertools.pairwise(sorted({rate for _, _, rate in edges})):
        if faster > 1.5 * slower:
            leader = {0: 0}
            for rank, parent, rate in edges:
                leader[rank] = leader[parent] if rate >= faster else rank
            members: dict[int, list[int]] = {}
            for rank in range(count):
                members.setdefault(leader[rank], []).append(rank)
            yield list(map(tuple, members.values()))


def _chain(islands: list[Ranks], rates: Array) -> list[Ranks]:
    """From the first island, always on to the one with the best link."""
    chain, rest = islands[:1], islands[1:]
    while rest:
        chain.append(rest.pop(int(rates[chain[-1][0], [island[0] for island in rest]].argmax())))
    return chain


def _into_stages(islands: Sequence[Ranks]) -> Iterator[Layout]:
    total = sum(map(len, islands))
    for stages in {count for count in (*_STAGE_COUNTS, total) if count <= min(total, 32)}:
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
    if problem.keep_ranks:
        return
    used = [rank for group in layout for rank in group]
    unused = sorted(set(range(len(problem.prices.cluster.members))) - set(used))
    yield layout[::-1]
    for n, group in enumerate(layout):
        if len(layout) > 1:
            yield replaced(n, n + 1)
        yield replaced(n, n + 1, group[: (len(group) + 1) // 2])
    for a, b in itertools.combinations(range(len(layout)), 2):
        yield replaced(a, b + 1, layout[b], *layout[a + 1 : b], layout[a])
    for rank in (*unused, *used):
        without = tuple(g for g in (tuple(r for r in group if r != rank) for group in layout) if g)
        if without:
            yield without
        for n in range(len(without) + 1):
            yield (*without[:n], (rank,), *without[n:])
        for n, group in enumerate(without):
            yield (*without[:n], (*group, rank), *without[n + 1 :])
    for a, b in itertools.product(used, (*unused, *used)):
        swap = {a: b, b: a}
        yield tuple(tuple(swap.get(rank, rank) for rank in group) for group in layout)
