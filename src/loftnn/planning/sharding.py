"""The time of a stage whose first rank asks the others for their part of each `Linear`."""

from collections.abc import Sequence

import numpy as np

from loftnn.cluster import Array
from loftnn.planning.cost_model import MESSAGE_SECONDS, CostModel
from loftnn.planning.costs import FORWARD, INPUTS, running_total


def sharded_seconds(
    cost_model: CostModel, ranks: Sequence[int], shares: Sequence[float], rows: int
) -> Array:
    """The time of a sharded stage on its first rank, in the form of `CostModel.seconds`.

    A block with a shardable layer is counted as if all its time were that layer's.
    """
    sizes, cluster, leader = cost_model.costs.sizes, cost_model.cluster, ranks[0]
    whole = np.diff(cost_model.seconds(leader, rows))
    slowest = np.zeros_like(whole)
    for rank, share in zip(ranks, shares, strict=True):
        part = share / sum(shares)
        seconds = part * np.diff(cost_model.seconds(rank, rows))
        seconds = np.stack([seconds[FORWARD], seconds[INPUTS:].sum(0), 0 * seconds[FORWARD]])
        if rank != leader:
            inputs, outputs = rows * sizes.linear_values * [[1], [part]]
            handling = sum(cost_model.handling_seconds_per_byte(end, 0) for end in (leader, rank))
            out, back = (
                1 / cluster.bytes_per_second[pair] + handling
                for pair in ((leader, rank), (rank, leader))
            )
            delays = cluster.delay_seconds
            trip = delays[leader, rank] + delays[rank, leader] + 4 * MESSAGE_SECONDS
            seconds[FORWARD] += inputs * out + outputs * back + trip
            seconds[INPUTS] += outputs * out + inputs * back + trip
        slowest = np.maximum(slowest, seconds)
    return running_total(np.where(sizes.shardable > 0, slowest, whole))
