"""A cluster's links as a plan uses them: islands, compression, and routes for sums."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loftnn.cluster import OWN_MEDIUM, Array, Cluster

Ranks = tuple[int, ...]
Route = tuple[Ranks, ...]  # sites, each with its leader first; see comm/all_reduce.py
Links = Sequence[tuple[int, int]]  # each a sender and a receiver

CODED, COMPRESSED = 1, 2  # the bits of a link's mode: exact coding, and a lossy codec before it

_HOP_SECONDS = 2e-4  # the library's own part of a hop
_TYPICAL_MESSAGE_BYTES = 1e6
_FAST_SECONDS_PER_BYTE = 2e-9
_ISLAND_GAP = 1.5  # between the links inside an island and those that leave it


class SumCost(NamedTuple):
    """What it costs to sum a tensor over ranks along one route."""

    seconds_per_byte: float = 0.0  # on the busiest link
    delay_seconds: float = 0.0
    mode: int = 0  # with the bits of any of its links


class Codings(NamedTuple):
    """For each mode of a link: its bytes for each byte, and each rank's time for each byte."""

    ratios: Array
    seconds_per_byte: Array

    @classmethod
    def of(
        cls,
        exact_ratios: Sequence[float],
        exact_seconds: Sequence[float],
        lossy_ratios: Sequence[float] | None = None,
        lossy_seconds: Sequence[float] | None = None,
    ) -> "Codings":
        """Each pair of ratios is without exact coding and with it. The seconds are by rank."""
        exact, ratios = np.array(exact_seconds), lossy_ratios or exact_ratios
        lossy = np.array(lossy_seconds or 0 * exact)
        seconds = np.stack([0 * exact, exact, lossy, lossy + ratios[0] * exact])
        return cls(np.array([*exact_ratios, *ratios]), seconds)


class Network:
    """Predicts the time of transfers and sums on a cluster's links, and chooses routes for sums.

    A link is `slow`, and codes, if that saves it more time than its two ends spend. By the same
    rule it compresses.
    """

    def __init__(self, cluster: Cluster, codings: Codings | None = None) -> None:
        self.cluster, self._shared = cluster, bool((cluster.media != OWN_MEDIUM).any())
        self.codings = codings or Codings.of([1.0, 1.0], [0.0] * len(cluster.members))
        ratios, ends = self.codings
        seconds = ratios[:, None, None] / cluster.bytes_per_second + ends[..., None] + ends[:, None]
        self.slow: NDArray[np.bool_] = seconds[CODED] < seconds[0]
        lossless, lossy = np.where(self.slow, seconds[CODED::2], seconds[::2])
        self._take(CODED * self.slow + COMPRESSED * (lossy < lossless))

    def slow_peers(self, rank: int) -> set[int]:
        """The ranks to which that one gains from exact coding."""
        return set(np.flatnonzero(self.slow[rank]).tolist())

    def using(self, coded: Links | None, compressed: Links | None) -> "Network":
        """A copy in which just those links code, and just those compress. None changes nothing."""
        other, modes = copy.copy(self), self.modes
        for bit, links in ((CODED, coded), (COMPRESSED, compressed)):
            if links is not None:
                modes = modes & ~bit
                for link in links:
                    modes[link] |= bit
        if modes is not self.modes:
            other._take(modes)
        return other

    def _take(self, modes: NDArray[np.intp]) -> None:
        self.modes, self.rates = modes, self.cluster.bytes_per_second / self.codings.ratios[modes]

    def drops_zeros(self, sender: int, receiver: int) -> bool:
        """Whether a ReLU's zeros and their gradients are left out between those ranks."""
        return bool(self.modes[sender, receiver] or self.modes[receiver, sender])

    def seconds(self, senders: Array, receivers: Array, sizes: Array | float) -> float:
        """The time until the last of those transfers has left, if all start together."""
        pairs = np.asarray(senders, dtype=np.intp), np.asarray(receivers, dtype=np.intp)
        seconds = sizes / self.rates[pairs]
        longest = float(seconds.max())
        if self._shared and (shared := self.cluster.media[pairs] != OWN_MEDIUM).any():
            turns = np.bincount(self.cluster.media[pairs][shared], seconds[shared])
            longest = max(longest, float(turns.max()))
        return longest

    @functools.cached_property
    def link_quality(self) -> Array:
        """For each pair, one over the time of a typical message in the slower direction."""
        lag = _TYPICAL_MESSAGE_BYTES / self.cluster.bytes_per_second + self.cluster.delay_seconds
        return np.asarray(1 / (np.maximum(lag, lag.T) + 1e-9))

    @functools.cached_property
    def island_leaders(self) -> list[list[int]]:
        """For each level and rank, a rank that represents its island of well-connected devices.

        At the first level all devices are one island, and at each further one ever faster links
        hold an island together.
        """
        link_quality, count = self.link_quality, len(self.link_quality)
        # Prim's algorithm: the edges of the spanning tree with the fastest links.
        reach, via = link_quality[0].copy(), np.zeros(count, dtype=np.intp)
        outside, edges = np.arange(count) > 0, []
        for _ in range(count - 1):
            rank = int(np.where(outside, reach, -1).argmax())
            edges.append((rank, int(via[rank]), reach[rank]))
            outside[rank] = False
            via[link_quality[rank] > reach] = rank
            reach = np.maximum(reach, link_quality[rank])
        levels = [[0] * count]
        for slower, faster in itertools.pairwise(sorted({rate for _, _, rate in edges})):
            if faster > _ISLAND_GAP * slower:
                levels.append(leaders := [0] * count)
                for rank, parent, rate in edges:
                    leaders[rank] = leaders[parent] if rate >= faster else rank
        return levels

    def islands(self, ranks: Sequence[int]) -> Iterator[list[Ranks]]:
        """Yields `ranks` grouped by island, once for each level."""
        for leaders in self.island_leaders:
            members: dict[int, list[int]] = {}
            for rank in ranks:
                members.setdefault(leaders[rank], []).append(rank)
            yield list(map(tuple, members.values()))

    def route(self, ranks: Sequence[int], size_bytes: float, algorithm: str = "auto") -> Route:
        """The route for a sum over `ranks`. With "auto", the quickest of ring, star and by site."""
        if len(ranks) <= 2 and algorithm != "star":
            return tuple((rank,) for rank in ranks)
        if algorithm == "backend":
            return tuple((rank,) for rank in sorted(ranks))
        # Islands stay together, so the ring enters each of them once.
        order = sorted(ranks, key=lambda r: (*(level[r] for level in self.island_leaders), r))
        ring = tuple((rank,) for rank in order)
        if algorithm == "ring":
            return ring
        star, *by_site = (
            self._with_leaders(sites, order)
            for sites in dict.fromkeys(map(tuple, self.islands(order)))
        )
        if algorithm == "star":
            return star
        costs = {route: self.sum_cost(route) for route in (ring, star, *by_site)}
        return min(costs, key=lambda route: costs[route][0] * size_bytes + costs[route][1])

    def suits_backend(self, ranks: Sequence[int], size_bytes: float) -> bool:
        """Whether a sum is so large, and its links so fast, that the backend's own is quicker.

        Where no link is the limit, the processors are, and the backend copies less.
        """
        cost = self.sum_cost(self.route(ranks, size_bytes, "ring"))
        return (
            size_bytes > _TYPICAL_MESSAGE_BYTES and cost.seconds_per_byte <= _FAST_SECONDS_PER_BYTE
        )

    def sum_cost(self, route: Route) -> SumCost:
        leaders = [site[0] for site in route]
        spokes = [(site[0], member) for site in route for member in site[1:]]
        ring = compressible_links(route) if len(leaders) > 1 else []
        if not (spokes or ring):
            return SumCost()
        senders, receivers = np.array([*ring, *spokes, *(pair[::-1] for pair in spokes)]).T
        sizes = np.array([2 - 2 / len(leaders)] * len(ring) + [1.0] * 2 * len(spokes))
        per_byte = self.seconds(senders, receivers, sizes)
        if spokes:  # a device sends no faster on all its links than on its best one
            best = np.zeros(len(self.rates))
            np.maximum.at(best, senders, self.rates[senders, receivers])
            per_byte = max(per_byte, float(np.bincount(senders, sizes / best[senders]).max()))
        lags = self.cluster.delay_seconds[senders, receivers] + _HOP_SECONDS
        hops = 1 if len(leaders) == 2 else 2 * (len(leaders) - 1)
        delay = hops * lags[: len(ring)].max(initial=0) + 2 * lags[len(ring) :].max(initial=0)
        modes = self.modes[senders, receivers]
        return SumCost(per_byte, float(delay), int(np.bitwise_or.reduce(modes)))

    def _with_leaders(self, sites: Route, ranks: Sequence[int]) -> Route:
        """Puts first in each site the rank with the best links to the others.

        With two sites, those are the two ends of the best link between them.
        """
        if len(sites) == 2:
            between = self.link_quality[np.ix_(*sites)]
            places = list(divmod(int(between.argmax()), len(sites[1])))
        else:
            lags = (1 / self.link_quality[list(s)][:, ranks] if len(s) > 1 else None for s in sites)
            places = [0 if lag is None else int(lag.sum(1).argmin()) for lag in lags]
        pairs = zip(sites, places, strict=True)
        return tuple((site[n], *site[:n], *site[n + 1 :]) for site, n in pairs)


def links_of(route: Route) -> set[tuple[int, int]]:
    """All the links that a sum uses."""
    stars = (link for site in route for link in compressible_links((site,)))
    return {*compressible_links(route), *stars}


def compressible_links(route: Route) -> list[tuple[int, int]]:
    """The links that a sum compresses, all or none: the leaders' ring, or else a star's."""
    if len(route) > 1:
        return [(site[0], after[0]) for site, after in itertools.pairwise((*route, route[0]))]
    leader, *members = route[0]
    return [link for member in members for link in ((member, leader), (leader, member))]
