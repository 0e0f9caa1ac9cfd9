"""What was measured for a job, from which any group of its ranks gets its cost model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loftnn import serialization
from loftnn.cluster import Cluster, Member
from loftnn.planning.cost_model import Capacity, CostModel
from loftnn.planning.costs import BlockCosts, BlockMemory, Crossing, Timings
from loftnn.planning.restrictions import Restrictions

_CLASSES = (
    BlockCosts,
    Capacity,
    Cluster,
    Crossing,
    BlockMemory,
    Member,
    Timings,
    np.ndarray,
    Restrictions,
)


class Measurements:
    """`whole` is the cost model of `global_ranks`: those that were there when it was measured."""

    def __init__(self, global_ranks: Sequence[int], whole: CostModel) -> None:
        self.global_ranks, self.whole = list(global_ranks), whole
        self.for_ranks = functools.lru_cache(1)(self._for_ranks)

    def _for_ranks(self, global_ranks: tuple[int, ...]) -> CostModel:
        if list(global_ranks) == self.global_ranks:
            return self.whole
        return self.whole.of_ranks([self.global_ranks.index(rank) for rank in global_ranks])

    def updated(self, global_ranks: Sequence[int], newer: CostModel) -> "Measurements":
        """A copy in which those ranks have the speeds and the links of `newer`."""
        places = [self.global_ranks.index(rank) for rank in global_ranks]
        cluster, capacities, tables = self.whole.cluster, list(self.whole.capacities), {}
        for place, capacity in zip(places, newer.capacities, strict=True):
            capacities[place] = capacity
        for name in ("bytes_per_second", "delay_seconds"):
            tables[name] = getattr(cluster, name).copy()
            tables[name][np.ix_(places, places)] = getattr(newer.cluster, name)
        whole = CostModel(newer.costs, dataclasses.replace(cluster, **tables), capacities)
        return Measurements(self.global_ranks, whole)

    def to_json(self) -> Any:
        """The form in which a rank that rejoins gets them."""
        parts = [self.global_ranks, self.whole.costs, self.whole.cluster, self.whole.capacities]
        return serialization.to_json(parts, classes=_CLASSES)

    @classmethod
    def from_json(cls, data: Any) -> "Measurements":
        global_ranks, *parts = serialization.from_json(data, classes=_CLASSES)
        return cls(global_ranks, CostModel(*parts))
