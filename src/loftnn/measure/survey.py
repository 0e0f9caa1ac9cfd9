"""Measuring a model and the cluster that a job runs on."""

import socket
import statistics
from typing import Any

import numpy as np

from loftnn.cluster import Cluster, Member
from loftnn.comm.transport import Call
from loftnn.measure.devices import kind_of, products_per_second
from loftnn.measure.links import probe_links
from loftnn.measure.profiler import Profiler
from loftnn.planning.costs import Crossing, ModelCosts, Prices, Timings
from loftnn.planning.pieces import rows_for_norm
from loftnn.worker_utils import free_memory

_SAME_SPEED = 1.15  # a short measurement cannot tell closer speeds apart


def survey(call: Call, profiler: Profiler, norm_values: float, most_rows: int) -> Prices:
    """Every rank calls this, and gets the same. One rank of each kind times the model."""
    device = call.transport.device
    kinds = call.exchange(kind_of(device))
    profile: dict[str, Any] | None = None
    if kinds.index(kinds[call.rank]) == call.rank:
        timings = profiler.time(rows_for_norm(norm_values), most_rows)
        profile = {
            "timings": [timings.rows, timings.seconds.tolist(), timings.optimizer_seconds_per_byte],
            "values": profiler.values,
            "rate": products_per_second(device),
        }
    profiles = {
        kind: found for kind, found in zip(kinds, call.exchange(profile), strict=True) if found
    }
    # All at once, so that ranks which share a processor see that.
    own = [socket.gethostname(), products_per_second(device), free_memory(device)]
    hosts, rates, memories = zip(*call.exchange(own), strict=True)
    speeds = [rate / profiles[kind]["rate"] for rate, kind in zip(rates, kinds, strict=True)]
    members = tuple(map(Member, hosts, kinds, _evened(speeds, kinds), memories))
    held, trainable, ties = profiler.weights()
    costs = ModelCosts(
        profiler.starts,
        profiler.rigid,
        held,
        trainable,
        [Crossing(*value) for value in profiles[kinds[0]]["values"]],
        ties,
        norm_values,
        {
            kind: Timings(found["timings"][0], np.array(found["timings"][1]), found["timings"][2])
            for kind, found in profiles.items()
        },
    )
    return Prices(costs, Cluster(members, *probe_links(call)))


def _evened(speeds: list[float], kinds: list[str]) -> list[float]:
    groups: list[list[int]] = []
    for rank in sorted(range(len(speeds)), key=lambda rank: (kinds[rank], speeds[rank])):
        first = groups[-1][0] if groups else None
        if (
            first is None
            or kinds[first] != kinds[rank]
            or speeds[rank] > _SAME_SPEED * speeds[first]
        ):
            groups.append([])
        groups[-1].append(rank)
    means = {rank: statistics.mean(speeds[r] for r in group) for group in groups for rank in group}
    return [means[rank] for rank in range(len(speeds))]
