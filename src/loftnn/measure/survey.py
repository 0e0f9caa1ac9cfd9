"""Measuring a model and a cluster: on the ranks of a job, or here for a cluster file."""

import gc
import itertools
import math
import socket
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from loftnn import process_memory
from loftnn.accelerator import is_gpu, memory_name, wall_clock
from loftnn.cluster import Array, Cluster, Member, dedicated_links
from loftnn.comm import low_rank
from loftnn.comm.call import Call
from loftnn.comm.codecs import size_ratio
from loftnn.measure import cache
from loftnn.measure.blocks import Blocks
from loftnn.measure.codecs import measure_codecs
from loftnn.measure.devices import core_gflops, gflops, kind_of, one_thread, work_clock
from loftnn.measure.footprints import measure_footprints
from loftnn.measure.links import probe_links
from loftnn.measure.optimizers import OptimizerFactory, measure_optimizer
from loftnn.measure.profiler import profile
from loftnn.measure.speed import measure_speed
from loftnn.plan import Compression
from loftnn.planning.cost_model import Capacity, CostModel
from loftnn.planning.costs import EXACT, BlockCosts, BlockMemory, Timings, over_each_cut
from loftnn.planning.pieces import rows_for_norm
from loftnn.planning.restrictions import Restrictions
from loftnn.serialization import from_json, to_json
from loftnn.worker_utils import free_memory

_MEMORY_SECONDS_PER_BYTE = 1e-10
_SPEED_SECONDS = 0.4
_SAME_SPEED = 1.2  # a short measurement cannot tell closer speeds apart
_OTHER_SPEED, _MOST_READINGS = 1.6, 4
# Kernels' code and scratch space, and the links' buffers, which the first steps still bring in.
_RUNTIME_BYTES = 48 << 20
_FRESH_PROCESS_BYTES = 720 << 20  # a rank would not hold more, even if this process does


@dataclass(frozen=True)
class MeasurementTarget:
    """The model to be measured, with the optimizer, memory limit and codec that it trains with."""

    blocks: Blocks
    norm_values: float  # the fewest values that a BatchNorm gets for a channel from one row
    most_rows: int  # of the largest piece that a plan can have
    optimizer: OptimizerFactory | None
    limit_bytes: int | None  # of this process's memory
    compression: str | None
    own_loop: bool  # the caller builds and steps the optimizer
    restrictions: Restrictions

    @property
    def least_rows(self) -> int:
        return rows_for_norm(self.norm_values)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest float parameter, which is assumed for all that is sent."""
        floats = filter(torch.is_floating_point, self.blocks.state.weights())
        return max(floats, key=torch.numel, default=torch.empty(0)).dtype

    def with_byte_costs(self, times: Timings) -> tuple[Timings, float]:
        """Adds the optimizer's and the codecs' times. Also gives the state's bytes for a byte."""
        state, device = self.blocks.state, self.blocks.device
        seconds, state_bytes = measure_optimizer(self.optimizer, state, device, not self.own_loop)
        codecs = measure_codecs(self.dtype, device)
        return Timings(times.rows, times.seconds, seconds, codecs, times.gflops), state_bytes


def measure_members(call: Call, seconds: float = _SPEED_SECONDS) -> list[Member]:
    """Measures each rank's GFLOPS and memory, and names the ranks.

    Every rank calls this at once, so that ranks which share a processor see that.
    """
    device = call.device
    kinds = call.exchange(kind_of(device))
    rate = gflops(device, wall_clock, seconds)
    own = [
        socket.gethostname(),
        memory_name(device),
        rate,
        process_memory.held_bytes(device),
        free_memory(device),
    ]
    hosts, devices, rates, held, free = zip(*call.exchange(own), strict=True)
    sharing, on_host = Counter(zip(hosts, devices, strict=True)), Counter(hosts)
    return [
        Member(
            f"rank-{rank}"
            if len(on_host) == 1
            else f"{host}-{rank}"
            if on_host[host] > 1
            else host,
            gflops=rate,
            memory_bytes=held[rank] + free[rank] // sharing[host, devices[rank]],
        )
        for rank, (host, rate) in enumerate(zip(hosts, _average_similar(rates, kinds), strict=True))
    ]


def survey(call: Call, target: MeasurementTarget, given: Cluster | None) -> CostModel:
    """Measures the model, the devices and the links of a job. Every rank calls this.

    One rank of each kind of device times the model, unless one has it cached. A `given` cluster
    takes the place of measuring speeds and links.
    """
    device, blocks = call.device, target.blocks
    if target.limit_bytes or given:
        gc.collect()  # a capture leaves stand-in weights in reference cycles
    sizes = measure_footprints(blocks)
    members = measure_members(call, _SPEED_SECONDS / 4)  # `measure_speed` counts, if it can run
    in_file = given.members[call.rank].memory_bytes if given else None
    limit = min(
        filter(None, [target.limit_bytes, in_file]), default=members[call.rank].memory_bytes or 0
    )
    file = cache.cache_file(blocks, target.least_rows, target.most_rows)
    found = cache.load(file, len(blocks))
    kinds, cached = zip(*call.exchange([kind_of(device), found is not None]), strict=True)
    alike = [rank for rank, kind in enumerate(kinds) if kind == kinds[call.rank]]
    own, classes = {}, (Timings, np.ndarray)
    if call.rank == max(alike, key=lambda rank: (cached[rank], members[rank].gflops, -rank)):
        own[kinds[call.rank]] = target.with_byte_costs(
            found or _profile_within(target, sizes, limit)
        )
    core = core_gflops() if given and call.rank == 0 else None
    reports = from_json(call.exchange(to_json([core, own], classes=classes)), classes=classes)
    measured = {kind: costs for _, by_kind in reports for kind, costs in by_kind.items()}
    mine, _ = measured[kinds[call.rank]]
    if not cached[call.rank]:
        cache.store(file, mine)
    if given:
        member = given.members[call.rank]
        speed = (member.gflops or (member.speed or 1.0) * reports[0][0]) / mine.gflops
        cluster = given
    else:
        speed, links = _speed_and_links(call, blocks, mine, sizes, limit)
        cluster = dedicated_links(members, *links)
    memory = [limit, _base_bytes(blocks), process_memory.peak_bytes(device), is_gpu(device)]
    speeds, memories = zip(*call.exchange([speed, memory]), strict=True)
    capacities = [
        Capacity(kind, speed, *memory)
        for kind, speed, memory in zip(
            kinds, speeds if given else _average_similar(speeds, kinds), memories, strict=True
        )
    ]
    return CostModel(_costs(target, sizes, measured), cluster, capacities)


def _speed_and_links(
    call: Call, blocks: Blocks, times: Timings, sizes: BlockMemory, limit_bytes: float
) -> tuple[float, tuple[Array, Array]]:
    # All at once, so that ranks which share a processor see that. And twice, since a passing load
    # on one device would tilt the plan.
    available = _available_bytes(blocks, limit_bytes)
    speeds = [measure_speed(blocks, times, sizes, available, wall_clock, call.exchange)]
    links = probe_links(call)
    speeds.append(measure_speed(blocks, times, sizes, available, wall_clock, call.exchange))
    while len(speeds) < _MOST_READINGS and _in_doubt(call.exchange(max(s or 0 for s in speeds))):
        speeds.append(measure_speed(blocks, times, sizes, available, wall_clock, call.exchange))
    found = list(filter(None, speeds)) or [
        gflops(blocks.device, wall_clock, _SPEED_SECONDS) / times.gflops
    ]
    # Training meets such loads too, so they lower all speeds alike.
    usual = statistics.mean(call.exchange(statistics.harmonic_mean(found) / max(found)))
    return usual * max(found), links


def _in_doubt(speeds: Sequence[float]) -> bool:
    """Whether two speeds differ by what a passing load could explain."""
    return any(
        _SAME_SPEED * a < b < _OTHER_SPEED * a for a, b in itertools.pairwise(sorted(speeds))
    )


def remeasure(call: Call, blocks: Blocks, cost_model: CostModel) -> CostModel:
    """`cost_model` with the speeds and the links measured anew. Every rank calls this."""
    own, costs = cost_model.capacities[call.rank], cost_model.costs
    speed, (rates, delays) = _speed_and_links(
        call, blocks, costs.timings[own.kind], costs.sizes, own.limit_bytes
    )
    speeds = _average_similar(call.exchange(speed), [c.kind for c in cost_model.capacities])
    capacities = [replace(c, speed=s) for c, s in zip(cost_model.capacities, speeds, strict=True)]
    cluster = replace(cost_model.cluster, bytes_per_second=rates, delay_seconds=delays)
    return CostModel(costs, cluster, capacities)


def measure_locally(target: MeasurementTarget, cluster: Cluster) -> CostModel:
    """Builds the cost model for a cluster file in this one process.

    One core of this machine stands in for all devices, and the subject's memory limit holds for
    each of them.
    """
    blocks = target.blocks
    sizes = measure_footprints(blocks)
    with one_thread():
        kind = kind_of(blocks.device)
        file = cache.cache_file(blocks, target.least_rows, target.most_rows)
        if not (found := cache.load(file, len(blocks))):
            found = _profile_within(
                target, sizes, process_memory.held_bytes(blocks.device) + free_memory("cpu")
            )
            cache.store(file, found)
        measured = {kind: target.with_byte_costs(found)}
    base = min(_base_bytes(blocks), _FRESH_PROCESS_BYTES)
    capacities = [
        Capacity(
            kind,
            member.speed or (member.gflops or 0.0) / found.gflops,
            min(member.memory_bytes or math.inf, target.limit_bytes or math.inf),
            base,
        )
        for member in cluster.members
    ]
    return CostModel(_costs(target, sizes, measured), cluster, capacities)


def _profile_within(target: MeasurementTarget, sizes: BlockMemory, limit_bytes: int) -> Timings:
    """Profiles with no more rows than the block that needs most memory can take in the limit."""
    blocks = target.blocks
    live = over_each_cut(sizes.values, len(blocks))[0, 0, :-1]
    per_row = (sizes.saved[0] + 2 * sizes.working[0] + live).max()
    fixed = (sizes.saved[1] + 4 * sizes.largest_trainable + sizes.trainable).max()
    available = _available_bytes(blocks, limit_bytes)
    rows = min(target.most_rows, 0.5 * (available - fixed) / max(per_row, 1))
    found = profile(blocks, target.least_rows, int(max(target.least_rows, rows)))
    if blocks.device.type == "cpu":
        # Stand-ins stay in the processor's cache. Real weights come from memory for each piece,
        # and their gradients go there and back.
        read, trained = blocks.weight_bytes()
        fetched = np.stack([read, read, 2 * trained])
        found = replace(found, seconds=found.seconds + _MEMORY_SECONDS_PER_BYTE * fetched)
    speed = measure_speed(blocks, found, sizes, available, work_clock) or 1
    return replace(found, seconds=found.seconds / speed)


def _available_bytes(blocks: Blocks, limit_bytes: float) -> float:
    return limit_bytes - process_memory.held_bytes(blocks.device) - _RUNTIME_BYTES


def _base_bytes(blocks: Blocks) -> float:
    """The memory that the process holds without the parameters, with all buffers on the device."""
    state, device = blocks.state, blocks.device
    here = process_memory.resident_bytes([w for w in state.weights() if w.device == device])
    coming = sum(state[name].nbytes for name in state.buffers if state[name].device != device)
    copies = sum(state[name].nbytes for name in state.buffers)  # kept aside during a step
    return max(0, process_memory.held_bytes(device) - here) + coming + copies + _RUNTIME_BYTES


def _narrow_share(blocks: Blocks) -> float:
    """The share of the trained values that a sparse sum sends as int4."""
    trained = [weight for weight in blocks.state.weights() if weight.requires_grad]
    narrow = sum(weight.numel() for weight in trained if low_rank.is_narrow(weight.shape))
    return narrow / max(1, sum(weight.numel() for weight in trained))


def _costs(
    target: MeasurementTarget, sizes: BlockMemory, measured: Mapping[str, tuple[Timings, float]]
) -> BlockCosts:
    """`measured` has what `with_byte_costs` gave for each kind of device."""
    blocks = target.blocks
    timings = {kind: times for kind, (times, _) in measured.items()}
    state_bytes = max(size for _, size in measured.values())
    ratios = {
        codec or EXACT: [size_ratio(codec, target.dtype, coded) for coded in (False, True)]
        for codec in (None, *get_args(Compression))
    }
    factors = low_rank.USUAL_BYTES_PER_VALUE / target.dtype.itemsize
    narrow = _narrow_share(blocks)
    ratios["sparse"] = [
        (1 - narrow) * (sparse + factors) + narrow * int4
        for sparse, int4 in zip(ratios["sparse"], ratios["int4"], strict=True)
    ]
    return BlockCosts(
        blocks.layer_names,
        blocks.starts,
        blocks.rigid,
        target.norm_values,
        sizes,
        state_bytes,
        timings,
        ratios,
        target.compression,
        blocks.state.channels_last,
        target.restrictions,
    )


def _average_similar(speeds: Sequence[float], kinds: Sequence[str]) -> list[float]:
    """Replaces nearly equal speeds of one kind of device by their mean."""
    groups: list[list[int]] = []
    for rank in sorted(range(len(speeds)), key=lambda rank: (kinds[rank], speeds[rank])):
        first = groups[-1][0] if groups else rank
        if (
            first == rank
            or kinds[first] != kinds[rank]
            or speeds[rank] > _SAME_SPEED * speeds[first]
        ):
            groups.append([])
        groups[-1].append(rank)
    means = {rank: statistics.mean(speeds[r] for r in group) for group in groups for rank in group}
    return [means[rank] for rank in range(len(speeds))]


def measure_cluster(call: Call) -> Cluster:
    """Measures the devices and links, for a cluster file. Every rank calls it and gets the same."""
    members, limits = measure_members(call), call.exchange(process_memory.stated_limit())
    limited = [
        replace(m, memory_bytes=limit or m.memory_bytes)
        for m, limit in zip(members, limits, strict=True)
    ]
    return dedicated_links(limited, *probe_links(call))
