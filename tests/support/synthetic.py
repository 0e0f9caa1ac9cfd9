"""Made-up costs and clusters for the planners."""

import numpy as np

from loftnn.cluster import Member, dedicated_links
from loftnn.planning.cost_model import Capacity, CostModel
from loftnn.planning.costs import BlockCosts, BlockMemory, Crossing, Timings


def chain(
    seconds,
    cut_bytes,
    parameter_bytes,
    norm_values=np.inf,
    saved_bytes=0.0,
    overhead=0.0,
    size_ratios=None,
    compression=None,
    codec_seconds=0.0,
    shardable=False,
    first_private_cut=1,
    ties=(),
):
    """Blocks in a row. Each pass takes `seconds` for each row, and for `overhead` more rows."""
    count, weights = len(seconds), np.array(parameter_bytes, dtype=float)
    sizes = BlockMemory(
        parameters=weights,
        trainable=weights,
        largest_trainable=weights,
        saved=np.stack([np.broadcast_to(saved_bytes, count), np.zeros(count)]),
        working=np.zeros((2, count)),
        output_per_row=0.0,
        values=[Crossing(n, [n + 1], size, 0, True) for n, size in enumerate(cut_bytes)],
        ties=list(ties),
        recomputable=[True] * count,
        shardable=weights * shardable,
        linear_values=np.full((2, count), 100.0),
        private=[n < first_private_cut for n in range(count)],
    )
    table = np.array([[seconds] * 3], dtype=float) * (np.array([1, 1000]) + overhead)[:, None, None]
    names = [f"layer{n}" for n in range(count)]
    timings = {
        "cpu": Timings([1, 1000], table, 0.0, dict.fromkeys(size_ratios or (), codec_seconds))
    }
    return BlockCosts(
        names,
        list(range(count)),
        [False] * count,
        norm_values,
        sizes,
        2.0,
        timings,
        size_ratios or {},
        compression,
    )


def cost_model_of(costs, speeds, rates=np.inf, delay=0.0, memory=np.inf, data=()):
    shape = (len(speeds), len(speeds))
    members = [Member(f"device-{n}", speed, data=n in data) for n, speed in enumerate(speeds)]
    delays = np.where(np.eye(len(speeds)), 0.0, delay)
    cluster = dedicated_links(members, np.broadcast_to(rates, shape).astype(float), delays)
    limits = np.broadcast_to(memory, len(speeds))
    return CostModel(
        costs, cluster, [Capacity("cpu", *pair) for pair in zip(speeds, limits, strict=True)]
    )


def random_prices(seed, devices, blocks, tight=False):
    draw = np.random.default_rng(seed)
    costs = chain(
        draw.uniform(1e-3, 1e-2, blocks),
        10 ** draw.uniform(3, 5.5, blocks - 1),
        10 ** draw.uniform(4, 6.5, blocks),
        saved_bytes=10 ** draw.uniform(6, 7, blocks),
        overhead=draw.uniform(0, 1),
    )
    return cost_model_of(
        costs,
        draw.choice([0.3, 0.5, 1.0], devices),
        rates=10 ** draw.uniform(6, 9, (devices, devices)),
        delay=draw.choice([0, 0.02]),
        memory=draw.uniform(1e7, 8e7, devices) if tight else np.inf,
        data=[0] if draw.random() < 0.2 else (),
    )
