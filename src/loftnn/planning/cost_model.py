"""What a model costs on a cluster, and the problem that a planner is given."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from loftnn.cluster import Array, Cluster
from loftnn.plan import BUCKET_BYTES, PlanOptions
from loftnn.planning.costs import EXACT, BlockCosts, over_each_cut, running_total, without_zeros
from loftnn.planning.memory import MemoryModel
from loftnn.planning.network import COMPRESSED, Codings, Network, SumCost

PIECE_SECONDS = 4e-4  # the executor's own work for a piece: slicing, packing, sending
MESSAGE_SECONDS = 3e-4  # at each end, in the threads of a link
ZEROS_SECONDS_PER_BYTE = 8e-10  # to take a ReLU's zeros out, or to put them back
_COPY_SECONDS_PER_BYTE = 7e-10
_PACKET_SECONDS_PER_BYTE = 2.3e-9  # more on a slow link, whose bytes come a few at a time
_FAST_BYTES_PER_SECOND, _NOTABLE_GAIN = 2e8, 1.15
_USABLE_MEMORY = 0.96  # the rest is for the error of the prediction


@dataclass(frozen=True)
class Capacity:
    """A rank's speed and memory. A layer takes the time measured for its `kind`, over `speed`."""

    kind: str
    speed: float = 1.0
    limit_bytes: float = math.inf
    base_bytes: float = 0.0  # the process itself, with the model's buffers
    earlier_peak_bytes: float = 0.0  # the process's peak before training
    on_gpu: bool = False

    @property
    def available_bytes(self) -> float:
        """The memory that a stage may use on this rank."""
        return _USABLE_MEMORY * self.limit_bytes - self.base_bytes


class CostModel:
    """Predicts times, bytes and memory for a model's blocks on the ranks of a cluster."""

    def __init__(self, costs: BlockCosts, cluster: Cluster, capacities: Sequence[Capacity]) -> None:
        self.costs, self.cluster, self.capacities = costs, cluster, capacities
        self.blocks, self.memory = len(costs.starts), MemoryModel(costs)
        self.trainable_bytes = running_total(costs.sizes.trainable)
        self.value_bytes = over_each_cut(costs.sizes.values, self.blocks)
        self.tied_bytes = over_each_cut(costs.sizes.ties, self.blocks)[1, 1]
        self.nonzero_values = without_zeros(costs.sizes.values)
        self.nonzero_bytes = over_each_cut(self.nonzero_values, self.blocks)
        # For sums, and for activations, which have the same codec unless it is only for sums.
        self.sums = self.network = Network(cluster, self._codings(costs.compression))
        if costs.compression == "sparse":
            self.network = Network(cluster, self._codings(None))
        self._totals = functools.cache(
            lambda kind, rows: running_total(costs.timings[kind].at(rows))
        )
        self._whole = functools.cache(
            lambda kind, rows: float(self._totals(kind, rows)[:, -1].sum())
        )

    def _codings(self, codec: str | None) -> Codings:
        def seconds(name: str) -> list[float]:
            tables = (self.costs.timings[c.kind].codec_seconds_per_byte for c in self.capacities)
            return [
                t.get(name, 0.0) / c.speed for t, c in zip(tables, self.capacities, strict=True)
            ]

        ratios = self.costs.size_ratios
        lossy = (ratios[codec], seconds(codec)) if codec else ()
        return Codings.of(ratios.get(EXACT, (1.0, 1.0)), seconds(EXACT), *lossy)

    def with_costs(self, **changes: Any) -> "CostModel":
        return CostModel(replace(self.costs, **changes), self.cluster, self.capacities)

    def of_ranks(self, ranks: Sequence[int]) -> "CostModel":
        """The cost model of those ranks alone, numbered from 0 in the order given."""
        capacities = [self.capacities[rank] for rank in ranks]
        return CostModel(self.costs, self.cluster.of_ranks(ranks), capacities)

    def differs_from(self, other: "CostModel") -> bool:
        """Whether some device or link has gained on the others by enough to change a plan."""
        pairs = zip(self.capacities, other.capacities, strict=True)
        speeds = [now.speed / before.speed for now, before in pairs]
        rates = [p.cluster.bytes_per_second.clip(max=_FAST_BYTES_PER_SECOND) for p in (self, other)]
        slow = np.minimum(*rates) < _FAST_BYTES_PER_SECOND
        gains = [*speeds, *(rates[0] / rates[1])[slow]]
        return bool(max(gains) > _NOTABLE_GAIN * min(gains))

    def seconds(self, rank: int, rows: int) -> Array:
        """A rank's time for a piece of `rows`, as running totals indexed [pass, block]."""
        capacity = self.capacities[rank]
        return self._totals(capacity.kind, rows) / capacity.speed

    def whole_seconds(self, rank: int, rows: int) -> float:
        """A rank's time for forward and backward of the whole model, on a piece of `rows`."""
        capacity = self.capacities[rank]
        return self._whole(capacity.kind, rows) / capacity.speed

    def optimizer_seconds_per_byte(self, rank: int) -> float:
        capacity = self.capacities[rank]
        return self.costs.timings[capacity.kind].optimizer_seconds_per_byte / capacity.speed

    def handling_seconds_per_byte(self, rank: int, mode: int, in_sum: bool = False) -> float:
        """The processor time that a rank spends to send a byte in that mode, or to receive it."""
        ratios, seconds = (self.sums if in_sum else self.network).codings
        copying = _COPY_SECONDS_PER_BYTE / self.capacities[rank].speed
        return float(copying * ratios[mode & COMPRESSED] + seconds[mode, rank])

    def packet_seconds_per_byte(self, rank: int, bytes_per_second: float) -> float:
        """The kernel's time for a byte on a link of that rate, at either end."""
        slow = bytes_per_second < _FAST_BYTES_PER_SECOND
        return slow * _PACKET_SECONDS_PER_BYTE / self.capacities[rank].speed

    def summing_seconds_per_byte(self, rank: int, cost: SumCost) -> float:
        """Processor time for a byte of a sum: sending, receiving, filling and adding buckets."""
        handling = self.handling_seconds_per_byte(rank, cost.mode, in_sum=True)
        copying = self.handling_seconds_per_byte(rank, 0)
        if cost.mode & COMPRESSED:  # its own messages are decoded too, for their residuals
            return 3 * handling + 4.5 * copying
        return 2 * handling + 2.5 * copying


def after_backward_seconds(
    cost: SumCost, work_seconds_per_byte: float, size_bytes: Array, backward_seconds: Array
) -> Array:
    """How long a sum outlasts the last backward pass, during which its buckets leave."""
    last_bucket = np.minimum(size_bytes, BUCKET_BYTES) * cost.seconds_per_byte
    exposed = np.maximum(
        size_bytes * cost.seconds_per_byte - 0.8 * backward_seconds,
        size_bytes * work_seconds_per_byte + last_bucket,
    )
    return np.asarray(np.where(size_bytes > 0, exposed + cost.delay_seconds, 0.0))


@dataclass(frozen=True)
class Problem:
    """What a planner is asked: a plan for batches of `rows` under `cost_model` and `options`.

    With `own_loop`, the plan is for a script with its own optimizer: stages follow rank order,
    every rank gets parameters and samples, and the last stage hands its outputs back.

    `row_limits` has the most samples of a microbatch that each rank may take. `local_rows` has the
    number of samples of each rank whose inputs must stay where they are.
    """

    cost_model: CostModel
    rows: int
    options: PlanOptions = field(default_factory=PlanOptions)
    own_loop: bool = False
    row_limits: Sequence[int] = ()
    local_rows: Mapping[int, int] = field(default_factory=dict)

    @property
    def ranks(self) -> range:
        return range(len(self.cost_model.capacities))

    def output_rows(self, rows: int, microbatches: int, replicated: bool) -> int:
        """The rows whose outputs and their gradients a last stage with pieces of `rows` holds.

        For a gathered loss those are all rows, once as they arrive and once joined.
        """
        gathers = self.cost_model.costs.restrictions.coupled and (microbatches > 1 or replicated)
        return rows * microbatches * self.own_loop + (2 * self.rows if gathers else 0)

    def with_options(self, **changes: Any) -> "Problem":
        return replace(self, options=replace(self.options, **changes))

    @functools.cached_property
    def first_stage_ranks(self) -> set[int]:
        """The ranks that may be in the first stage: those with data, or all if none is marked."""
        members = self.cost_model.cluster.members
        marked = {rank for rank in self.ranks if members[rank].data}
        return set(self.local_rows) or marked or set(self.ranks)
