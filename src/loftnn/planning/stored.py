"""What was measured for a job: for any group of its ranks, and as JSON for one that rejoins."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from loftnn.cluster import Cluster, Member
from loftnn.planning.costs import Crossing, Footprints, ModelCosts, Timings
from loftnn.planning.prices import Capacity, Prices

_KINDS = (Capacity, Cluster, Crossing, Footprints, Member, ModelCosts, Timings)


@dataclasses.dataclass(frozen=True)
class StoredPrices:
    """`labels` are the ranks of the job that the prices are for, in their order."""

    labels: Sequence[int]
    prices: Prices

    def for_ranks(self, labels: Sequence[int]) -> Prices:
        if list(labels) == list(self.labels):
            return self.prices
        return self.prices.of_ranks([self.labels.index(label) for label in labels])

    def updated(self, labels: Sequence[int], newer: Prices) -> "StoredPrices":
        places, cluster = [self.labels.index(label) for label in labels], self.prices.cluster
        capacities, tables = list(self.prices.capacities), {}
        for place, capacity in zip(places, newer.capacities, strict=True):
            capacities[place] = capacity
        for name in ("bytes_per_second", "delay_seconds"):
            tables[name] = getattr(cluster, name).copy()
            tables[name][np.ix_(places, places)] = getattr(newer.cluster, name)
        prices = Prices(newer.costs, dataclasses.replace(cluster, **tables), capacities)
        return StoredPrices(self.labels, prices)

    def as_json(self) -> Any:
        prices = self.prices
        return _plain([list(self.labels), prices.costs, prices.cluster, prices.capacities])

    @classmethod
    def from_json(cls, data: Any) -> "StoredPrices":
        labels, *parts = _rebuilt(data)
        return cls(labels, Prices(*parts))


def _plain(value: Any) -> Any:
    if isinstance(value, _KINDS):
        names = getattr(value, "_fields", None) or value.__match_args__
        return {type(value).__name__: [_plain(getattr(value, name)) for name in names]}
    if isinstance(value, np.ndarray):
        return {"array": [value.tolist(), value.dtype.name]}
    if isinstance(value, dict):
        return {"dict": _plain(list(value.items()))}
    if isinstance(value, (list, tuple, range)):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _rebuilt(data: Any) -> Any:
    if not isinstance(data, dict):
        return tuple(map(_rebuilt, data)) if isinstance(data, list) else data
    ((name, content),) = data.items()
    if name == "array":
        return np.array(*content)
    kinds = {kind.__name__: kind for kind in _KINDS}
    return dict(_rebuilt(content)) if name == "dict" else kinds[name](*_rebuilt(content))
