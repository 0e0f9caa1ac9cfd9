"""A model's costs on a cluster, and what is asked of a plan for them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from loftnn.cluster import OWN_MEDIUM, Array, Cluster
from loftnn.plan import PlanOptions
from loftnn.planning.costs import ModelCosts, over_each_cut, running_total
from loftnn.planning.memory import Memory

PIECE_SECONDS = 4e-4  # the executor's own work for a piece: slicing, packing, sending
COPY_SECONDS_PER_BYTE = 5e-10  # a processor's work to send a byte, or to receive it
_REDUCE_BUCKET_BYTES = 4 << 20
_USABLE_MEMORY = 0.96  # the rest is for the error of the prediction


@dataclass(frozen=True)
class Capacity:
    """What a rank can do. A layer takes it the time measured for its `kind`, over `speed`."""

    kind: str
    speed: float = 1.0
    limit_bytes: float = math.inf
    base_bytes: float = 0.0  # the process itself, with the model's buffers
    earlier_peak_bytes: float = 0.0
    on_gpu: bool = False

    @property
    def room_bytes(self) -> float:
        return _USABLE_MEMORY * self.limit_bytes - self.base_bytes


class Prices:
    def __init__(self, costs: ModelCosts, cluster: Cluster, capacities: Sequence[Capacity]) -> None:
        self.costs, self.cluster, self.capacities = costs, cluster, capacities
        self.blocks, self.memory = len(costs.starts), Memory(costs)
        self.trainable_bytes = running_total(costs.sizes.trainable)
        self.value_bytes = over_each_cut(costs.sizes.values, self.blocks)
        self.tied_bytes = over_each_cut(costs.sizes.ties, self.blocks)[1, 1]
        self.has_shared_links = bool((cluster.media != OWN_MEDIUM).any())
        self._totals = functools.cache(
            lambda kind, rows: running_total(costs.timings[kind].at(rows))
        )
        self._whole = functools.cache(
            lambda kind, rows: float(self._totals(kind, rows)[:, -1].sum())
        )

    def seconds(self, rank: int, rows: int) -> Array:
        """Running totals over the blocks, for each pass."""
        capacity = self.capacities[rank]
        return self._totals(capacity.kind, rows) / capacity.speed

    def whole_seconds(self, rank: int, rows: int) -> float:
        """Forward and backward of the whole model."""
        capacity = self.capacities[rank]
        return self._whole(capacity.kind, rows) / capacity.speed

    def optimizer_seconds_per_byte(self, rank: int) -> float:
        capacity = self.capacities[rank]
        return self.costs.timings[capacity.kind].optimizer_seconds_per_byte / capacity.speed

    def link_seconds(self, senders: Array, receivers: Array, sizes: Array | float) -> float:
        """Until the last of those transfers has left, if all start together."""
        pairs = np.asarray(senders, dtype=np.intp), np.asarray(receivers, dtype=np.intp)
        seconds = sizes / self.cluster.bytes_per_second[pairs]
        longest = float(seconds.max())
        if self.has_shared_links and (shared := self.cluster.media[pairs] != OWN_MEDIUM).any():
            turns = np.bincount(self.cluster.media[pairs][shared], seconds[shared])
            longest = max(longest, float(turns.max()))
        return longest

    def ring(self, ranks: Sequence[int]) -> tuple[float, float]:
        """A sum over `ranks`: seconds for each byte, and seconds of delay."""
        if len(ranks) == 1:
            return 0.0, 0.0
        senders, receivers = np.array(ranks), np.array([*ranks[1:], ranks[0]])
        hops = 1 if len(ranks) == 2 else 2 * (len(ranks) - 1)
        per_byte = self.link_seconds(senders, receivers, 2 * (len(ranks) - 1) / len(ranks))
        return per_byte, hops * float(self.cluster.delay_seconds[senders, receivers].max())

    def after_backward_seconds(
        self, ring: tuple[float, float], size_bytes: Array, backward_seconds: Array
    ) -> Array:
        """How long a sum outlasts the last backward pass, during which its buckets leave."""
        per_byte, delay = ring
        last_bucket = np.minimum(size_bytes, _REDUCE_BUCKET_BYTES) * per_byte
        exposed = np.maximum(size_bytes * per_byte - 0.8 * backward_seconds, last_bucket)
        copies = 4 * COPY_SECONDS_PER_BYTE * size_bytes
        return np.asarray(np.where(size_bytes > 0, exposed + delay + copies, 0.0))


@dataclass(frozen=True)
class Problem:
    """With `own_loop`, the plan is for a script with its own optimizer: stages follow rank order,
    every rank gets parameters and samples, and the last stage hands its outputs back."""

    prices: Prices
    rows: int
    options: PlanOptions = field(default_factory=PlanOptions)
    own_loop: bool = False
    row_limits: Sequence[int] = ()

    @property
    def ranks(self) -> range:
        return range(len(self.prices.capacities))

    @functools.cached_property
    def first_stage_ranks(self) -> set[int]:
        """The devices that hold the data, or all if none is marked."""
        members = self.prices.cluster.members
        return {rank for rank in self.ranks if members[rank].data} or set(self.ranks)
