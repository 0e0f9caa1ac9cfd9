"""Made-up costs and clusters for the planners."""

import numpy as np

from loftnn.cluster import Cluster, Member
from loftnn.planning.costs import Crossing, ModelCosts, Prices, Timings


def chain(seconds, cut_bytes, parameter_bytes, norm_values=np.inf):
    """Blocks in a row. Each of the three passes takes `seconds` for one row."""
    count = len(seconds)
    return ModelCosts(
        starts=list(range(count)),
        rigid=[False] * count,
        parameter_bytes=parameter_bytes,
        trainable_bytes=parameter_bytes,
        values=[Crossing(n, [n + 1], size, 0, True) for n, size in enumerate(cut_bytes)],
        ties=[],
        norm_values=norm_values,
        timings={"cpu": Timings([1], np.array([[seconds] * 3], dtype=float), 0.0)},
    )


def cluster(speeds, rates=np.inf, delay=0.0):
    shape = (len(speeds), len(speeds))
    members = tuple(Member(f"device-{n}", "cpu", speed) for n, speed in enumerate(speeds))
    return Cluster(members, np.broadcast_to(rates, shape).astype(float), np.full(shape, delay))


def prices(costs, *args, **options):
    return Prices(costs, cluster(*args, **options))
