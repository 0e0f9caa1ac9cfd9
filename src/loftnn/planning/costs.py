"""What a model costs, block by block. A block is the layers from one possible cut to the next."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loftnn.cluster import Array
from loftnn.planning.pieces import rows_for_norm
from loftnn.planning.restrictions import Restrictions

FORWARD, INPUTS, WEIGHTS = range(3)  # the passes: forward, and the two halves of backward
EXACT = "exact"  # the name of exact coding, beside those of the lossy codecs
_AFTER_RELU = 0.6  # the usual part of the bytes that the values above zero and a bitmap take


class Crossing(NamedTuple):
    """A value or a tied parameter of block `source` that later blocks use."""

    source: int
    users: Sequence[int]
    bytes_per_row: float
    fixed_bytes: float
    has_gradient: bool
    rectified: bool = False  # by a ReLU, so that its zeros need not travel


@dataclass(frozen=True, eq=False)
class Timings:
    """The times measured on one kind of device. `seconds` is [index in rows, pass, block]."""

    rows: Sequence[int]
    seconds: Array
    optimizer_seconds_per_byte: float = 0.0
    # By codec, the mean of encoding and decoding.
    codec_seconds_per_byte: Mapping[str, float] = field(default_factory=dict)
    gflops: float = 1.0  # of the device that the times hold for

    def at(self, rows: int) -> Array:
        """The seconds for a piece of that many rows, indexed [pass, block].

        It interpolates between the measured sizes. Below them, a piece costs as much as the
        smallest. Above them, the last slope goes on, held between all and half of a row's mean.
        """
        above = bisect.bisect_left(self.rows, rows)
        if above == 0:
            return np.asarray(self.seconds[0])
        if above == len(self.rows):
            slope = mean = self.seconds[-1] / self.rows[-1]
            if above > 1:
                slope = (self.seconds[-1] - self.seconds[-2]) / (self.rows[-1] - self.rows[-2])
            slope = slope.clip(mean / 2, mean)
            return np.asarray(self.seconds[-1] + slope * (rows - self.rows[-1]))
        part = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        return np.asarray((1 - part) * self.seconds[above - 1] + part * self.seconds[above])


@dataclass(frozen=True, eq=False)
class BlockMemory:
    """The memory that each block needs, in bytes.

    `saved` and `working` are activations, indexed [bytes for each row or fixed bytes, block].
    """

    parameters: Array  # that the block is the first to use
    trainable: Array
    largest_trainable: Array
    saved: Array  # for backward
    working: Array  # while the block's backward runs
    output_per_row: float
    values: Sequence[Crossing]  # the activations that later blocks use
    ties: Sequence[Crossing]  # the parameters that later blocks use
    recomputable: Sequence[bool]
    shardable: Array  # the parameters of `Linear` layers that can be split
    linear_values: Array  # of those layers, indexed [inputs or outputs, block], for each row
    private: Sequence[bool]  # whether the block reads raw inputs; see graph/privacy.py

    @property
    def first_private_cut(self) -> int:
        """The first block from which on no raw input is read."""
        return int(max(np.flatnonzero(self.private), default=0)) + 1


@dataclass(frozen=True, eq=False)
class BlockCosts:
    """All that was measured about a model's blocks, with `timings` by kind of device."""

    layer_names: Sequence[str]
    starts: Sequence[int]  # each block's first layer
    rigid: Sequence[bool]  # whether a cut before the block needs equal shares on both sides
    norm_values: float  # the fewest that a BatchNorm gets for a channel from one row
    sizes: BlockMemory
    optimizer_bytes_per_byte: float
    timings: Mapping[str, Timings]
    # By codec, the bytes on a link for each byte: without exact coding, and with it.
    size_ratios: Mapping[str, Sequence[float]] = field(default_factory=dict)
    compression: str | None = None  # the lossy codec that links may use
    channels_last: bool = False  # the layout that the times are for
    restrictions: Restrictions = field(default_factory=Restrictions)  # that plans keep to

    @property
    def least_rows(self) -> int:
        """The fewest rows that a piece may have, for BatchNorm's sake or the model's."""
        return max(rows_for_norm(self.norm_values), 2 if self.restrictions.single_rows else 1)


def running_total(values: Sequence[float] | Array) -> Array:
    """Cumulative sums along the last axis, from 0: blocks a to b - 1 sum to total[b] - total[a]."""
    array = np.asarray(values, dtype=np.float64)
    return np.concatenate([np.zeros((*array.shape[:-1], 1)), array.cumsum(-1)], -1)


def stage_of_each(first_blocks: Sequence[int]) -> list[int]:
    """The stage of each block, from each stage's first block and then the number of blocks."""
    spans = enumerate(itertools.pairwise(first_blocks))
    return [stage for stage, span in spans for _ in range(*span)]


def without_zeros(crossings: Sequence[Crossing]) -> list[Crossing]:
    """The crossings with the bytes that they take on a link which leaves out a ReLU's zeros."""
    return [
        c._replace(bytes_per_row=_AFTER_RELU * c.bytes_per_row) if c.rectified else c
        for c in crossings
    ]


def between_stages(
    crossings: Sequence[Crossing], stage_of: Sequence[int]
) -> dict[tuple[int, int], Array]:
    """The bytes between each pair of stages, by [forward or backward, for each row or fixed].

    `stage_of` has the stage of each block.
    """
    totals: dict[tuple[int, int], Array] = {}
    for crossing in crossings:
        source = stage_of[crossing.source]
        for sink in {stage_of[user] for user in crossing.users} - {source}:
            totals[source, sink] = totals.get((source, sink), 0.0) + _both_ways(crossing)
    return totals


def over_each_cut(crossings: Sequence[Crossing], blocks: int) -> Array:
    """The bytes that cross each cut, indexed [forward or backward, for each row or fixed, cut]."""
    totals = np.zeros((2, 2, blocks + 1))
    for crossing in crossings:
        cuts = slice(crossing.source + 1, max(crossing.users) + 1)
        totals[:, :, cuts] += _both_ways(crossing)[..., None]
    return totals


def _both_ways(crossing: Crossing) -> Array:
    sizes = [crossing.bytes_per_row, crossing.fixed_bytes]
    return np.outer([1.0, crossing.has_gradient], sizes)
