"""What a model costs, block by block. A block is the layers from one possible cut to the next."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loftnn.cluster import Array, Cluster
from loftnn.planning.pieces import rows_for_norm

FORWARD, INPUTS, WEIGHTS = range(3)  # the passes: forward, and the two halves of backward
PIECE_SECONDS = 4e-4  # the executor's own work for a piece: slicing, packing, sending
COPY_SECONDS_PER_BYTE = 5e-10  # a processor's work to send a byte, or to receive it
_REDUCE_BUCKET_BYTES = 4 << 20


class Crossing(NamedTuple):
    """A value or a tied parameter of block `source` that later blocks use."""

    source: int
    users: Sequence[int]
    bytes_per_row: float
    fixed_bytes: float
    has_gradient: bool


@dataclass(frozen=True, eq=False)
class Timings:
    """Measured on one kind of device. `seconds` is indexed [place in rows, pass, block]."""

    rows: Sequence[int]
    seconds: Array
    optimizer_seconds_per_byte: float

    def at(self, rows: int) -> Array:
        """Between measured sizes it interpolates. Beyond them the cost of a row stays as it is."""
        above = bisect.bisect_left(self.rows, rows)
        if above == 0:
            return np.asarray(self.seconds[0])
        if above == len(self.rows):
            return np.asarray(self.seconds[-1] * rows / self.rows[-1])
        part = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        return np.asarray((1 - part) * self.seconds[above - 1] + part * self.seconds[above])


@dataclass(frozen=True, eq=False)
class ModelCosts:
    starts: Sequence[int]  # each block's first layer
    rigid: Sequence[bool]  # whether a cut before the block needs equal shares on both sides
    parameter_bytes: Sequence[int]  # that the block is the first to use
    trainable_bytes: Sequence[int]
    values: Sequence[Crossing]
    ties: Sequence[Crossing]
    norm_values: float  # the fewest that a BatchNorm gets for a channel from one row
    timings: Mapping[str, Timings]

    @property
    def least_rows(self) -> int:
        return rows_for_norm(self.norm_values)


def running_total(values: Sequence[float] | Array) -> Array:
    """Along the last axis, from 0: the sum over blocks a to b - 1 is total[b] - total[a]."""
    array = np.asarray(values, dtype=np.float64)
    return np.concatenate([np.zeros((*array.shape[:-1], 1)), array.cumsum(-1)], -1)


class Prices:
    """A model's costs on a cluster."""

    def __init__(self, costs: ModelCosts, cluster: Cluster) -> None:
        self.costs, self.cluster = costs, cluster
        self.blocks = len(costs.starts)
        self.trainable_bytes = running_total(costs.trainable_bytes)
        self.value_bytes = _over_each_cut(costs.values, self.blocks)
        self.tied_bytes = _over_each_cut(costs.ties, self.blocks)[1, 1]
        self._totals = functools.cache(
            lambda kind, rows: running_total(costs.timings[kind].at(rows))
        )

    def seconds(self, rank: int, rows: int) -> Array:
        """Running totals over the blocks, for each pass."""
        member = self.cluster.members[rank]
        return self._totals(member.kind, rows) / member.speed

    def optimizer_seconds_per_byte(self, rank: int) -> float:
        member = self.cluster.members[rank]
        return self.costs.timings[member.kind].optimizer_seconds_per_byte / member.speed

    def ring(self, ranks: Sequence[int]) -> tuple[float, float]:
        """A sum over `ranks`: seconds for each byte, and seconds of delay."""
        if len(ranks) == 1:
            return 0.0, 0.0
        pairs = (list(ranks), [*ranks[1:], ranks[0]])
        hops = 1 if len(ranks) == 2 else 2 * (len(ranks) - 1)
        moved = 2 * (len(ranks) - 1) / len(ranks)
        rate = self.cluster.bytes_per_second[pairs].min()
        return moved / rate, hops * self.cluster.delay_seconds[pairs].max()

    def after_backward_seconds(
        self, ring: tuple[float, float], size_bytes: Array, backward_seconds: Array
    ) -> Array:
        """How long a sum outlasts the last backward pass, during which its buckets leave."""
        per_byte, delay = ring
        last_bucket = np.minimum(size_bytes, _REDUCE_BUCKET_BYTES) * per_byte
        exposed = np.maximum(size_bytes * per_byte - 0.8 * backward_seconds, last_bucket)
        copies = 4 * COPY_SECONDS_PER_BYTE * size_bytes if per_byte or delay else 0.0
        return np.asarray(np.where(size_bytes > 0, exposed + delay + copies, 0.0))


def between_stages(
    crossings: Sequence[Crossing], first_blocks: Sequence[int]
) -> dict[tuple[int, int], Array]:
    """For each pair of stages: [there, back] by [bytes for each row, fixed bytes]."""
    totals: dict[tuple[int, int], Array] = {}
    stage_of = [
        stage
        for stage, (start, end) in enumerate(itertools.pairwise(first_blocks))
        for _ in range(start, end)
    ]
    for crossing in crossings:
        source = stage_of[crossing.source]
        for sink in {stage_of[user] for user in crossing.users} - {source}:
            size = np.array([crossing.bytes_per_row, crossing.fixed_bytes], dtype=np.float64)
            both_ways = np.stack([size, size * crossing.has_gradient])
            totals[source, sink] = totals.get((source, sink), 0.0) + both_ways
    return totals


def _over_each_cut(crossings: Sequence[Crossing], blocks: int) -> Array:
    """Bytes, indexed [there or back, for each row or fixed, cut]."""
    steps = np.zeros((2, 2, blocks + 2))
    for source, users, per_row, fixed, has_gradient in crossings:
        sizes = np.outer([1, has_gradient], [per_row, fixed])
        steps[:, :, source + 1] += sizes
        steps[:, :, max(users) + 1] -= sizes
    return np.asarray(steps.cumsum(-1)[:, :, :-1].clip(0))
