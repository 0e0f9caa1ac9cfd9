"""What was measured for a job: for any group of its ranks, and as JSON for one that rejoins."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from loftnn.cluster import Cluster, Member
from loftnn.planning.cost_model import Capacity, CostModel
from loftnn.planning.costs import BlockCosts, Crossing, Footprints, Timings

_KINDS = (Capacity, Cluster, Crossing, Footprints, Member, BlockCosts, Timings)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """`global_ranks` are the ranks of the job that the prices are for, in their order."""

    global_ranks: Sequence[int]
    cost_model: CostModel

    def for_ranks(self, global_ranks: Sequence[int]) -> CostModel:
        if list(global_ranks) == list(self.global_ranks):
            return self.cost_model
        return self.cost_model.of_ranks([self.global_ranks.index(label) for label in global_ranks])

    def updated(self, global_ranks: Sequence[int], newer: CostModel) -> "Measurements":
        places, cluster = (
            [self.global_ranks.index(label) for label in global_ranks],
            self.cost_model.cluster,
        )
        capacities, tables = list(self.cost_model.capacities), {}
        for place, capacity in zip(places, newer.capacities, strict=True):
            capacities[place] = capacity
        for name in ("bytes_per_second", "delay_seconds"):
            tables[name] = getattr(cluster, name).copy()
            tables[name][np.ix_(places, places)] = getattr(newer.cluster, name)
        cost_model = CostModel(newer.costs, dataclasses.replace(cluster, **tables), capacities)
        return Measurements(self.global_ranks, cost_model)

    def as_json(self) -> Any:
        cost_model = self.cost_model
        return _plain(
            [list(self.global_ranks), cost_model.costs, cost_model.cluster, cost_model.capacities]
        )

    @classmethod
    def from_json(cls, data: Any) -> "Measurements":
        global_ranks, *parts = _rebuilt(data)
        return cls(global_ranks, CostModel(*parts))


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
