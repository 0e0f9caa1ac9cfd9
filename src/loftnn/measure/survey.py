"""Measuring a model and a cluster: on the ranks of a job, or here for a cluster file."""

import math
import socket
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from loftnn.cluster import Cluster, Member, unshared
from loftnn.comm.transport import Call
from loftnn.measure import cache, process_memory
from loftnn.measure.blocks import Blocks
from loftnn.measure.devices import gflops, kind_of, one_thread, wall_clock, work_clock
from loftnn.measure.footprints import measure_footprints
from loftnn.measure.links import probe_links
from loftnn.measure.optimizers import OptimizerFactory, measure_optimizer
from loftnn.measure.profiler import Profile, profile
from loftnn.planning.costs import Footprints, ModelCosts, Timings, over_each_cut
from loftnn.planning.pieces import rows_for_norm
from loftnn.planning.prices import Capacity, Prices
from loftnn.worker_utils import free_memory

_SPEED_SECONDS = 0.4
_SAME_SPEED = 1.15  # a short measurement cannot tell closer speeds apart
# Kernels' code and scratch space, and the links' buffers, which the first steps still bring in.
_RUNTIME_BYTES = 48 << 20
_FRESH_PROCESS_BYTES = 720 << 20  # more than this is the planning process's own affair


@dataclass(frozen=True)
class Subject:
    """What is measured. `most_rows` is the largest piece that a plan can have."""

    blocks: Blocks
    norm_values: float
    most_rows: int
    optimizer: OptimizerFactory | None
    limit_bytes: int | None  # this process's

    @property
    def least_rows(self) -> int:
        return rows_for_norm(self.norm_values)


def measure_members(call: Call) -> list[Member]:
    """Every rank calls this at once, so that ranks which share a processor see that."""
    device = call.transport.device
    kinds = call.exchange(kind_of(device))
    place = (socket.gethostname(), str(device))
    rate = gflops(device, wall_clock, _SPEED_SECONDS)
    own = [*place, rate, process_memory.held_bytes(device), free_memory(device)]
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
        for rank, (host, rate) in enumerate(zip(hosts, _evened(rates, kinds), strict=True))
    ]


def survey(call: Call, subject: Subject, given: Cluster | None) -> Prices:
    """Every rank calls this. One rank of each kind times the model, unless one has it cached."""
    device, blocks = call.transport.device, subject.blocks
    sizes = measure_footprints(blocks)
    members = measure_members(call)
    in_file = given.members[call.rank].memory_bytes if given else None
    limit = min(
        filter(None, [subject.limit_bytes, in_file]),
        default=None,
    )
    file = cache.cache_file(blocks, subject.least_rows, subject.most_rows)
    found = cache.load(file, len(blocks))
    kinds, cached = zip(*call.exchange([kind_of(device), found is not None]), strict=True)
    alike = [rank for rank, kind in enumerate(kinds) if kind == kinds[call.rank]]
    own: dict[str, Any] = {}
    if call.rank == max(alike, key=lambda rank: (cached[rank], members[rank].gflops, -rank)):
        found = found or _profile_within(subject, sizes, limit or members[call.rank].memory_bytes)
        own = {
            "profile": cache.as_json(found),
            "optimizer": measure_optimizer(subject.optimizer, blocks.state, device),
        }
    if given and call.rank == 0:
        with one_thread():
            own["core"] = gflops(torch.device("cpu"), work_clock)
    reports = call.exchange(own)
    profiles = {kinds[r]: report for r, report in enumerate(reports) if "profile" in report}
    measured = {
        kind: cache.from_json(report["profile"], len(blocks)) for kind, report in profiles.items()
    }
    if not cached[call.rank] and (mine := measured[kinds[call.rank]]):
        cache.store(file, mine)
    cluster = given or unshared(members, *probe_links(call))
    memory = [
        limit or members[call.rank].memory_bytes,
        _base_bytes(blocks),
        process_memory.peak_bytes(device),
    ]
    capacities = []
    for member, kind, (*amounts, on_gpu) in zip(
        cluster.members, kinds, call.exchange([*memory, device.type == "cuda"]), strict=True
    ):
        rate = member.gflops or (member.speed or 1.0) * reports[0]["core"]
        limit_bytes, base_bytes, peak_bytes = amounts
        capacities.append(
            Capacity(
                kind,
                rate / profiles[kind]["profile"]["gflops"],
                limit_bytes,
                base_bytes,
                peak_bytes,
                on_gpu,
            )
        )
    optimizers = {kind: report["optimizer"] for kind, report in profiles.items()}
    return Prices(_costs(subject, sizes, measured, optimizers), cluster, capacities)


def survey_here(subject: Subject, cluster: Cluster) -> Prices:
    """One core of this machine stands in for all devices. The limit is for each of them."""
    blocks = subject.blocks
    sizes = measure_footprints(blocks)
    with one_thread():
        kind, file = (
            kind_of(blocks.device),
            cache.cache_file(blocks, subject.least_rows, subject.most_rows),
        )
        if not (found := cache.load(file, len(blocks))):
            found = _profile_within(
                subject, sizes, process_memory.held_bytes(blocks.device) + free_memory("cpu")
            )
            cache.store(file, found)
        optimizer = measure_optimizer(subject.optimizer, blocks.state, blocks.device)
    base = min(_base_bytes(blocks), _FRESH_PROCESS_BYTES)
    capacities = [
        Capacity(
            kind,
            member.speed or (member.gflops or 0.0) / found.gflops,
            min(member.memory_bytes or math.inf, subject.limit_bytes or math.inf),
            base,
        )
        for member in cluster.members
    ]
    return Prices(_costs(subject, sizes, {kind: found}, {kind: optimizer}), cluster, capacities)


def _profile_within(subject: Subject, sizes: Footprints, limit_bytes: int | None) -> Profile:
    """With no more rows than its hungriest block can take inside the limit."""
    blocks = subject.blocks
    live = over_each_cut(sizes.values, len(blocks))[0, 0, :-1]
    per_row = (sizes.saved[0] + 2 * sizes.working[0] + live).max()
    fixed = (sizes.saved[1] + 4 * sizes.largest_trainable + sizes.trainable).max()
    room = (
        (limit_bytes or math.inf)
        - process_memory.held_bytes(blocks.device)
        - _RUNTIME_BYTES
        - fixed
    )
    rows = int(max(subject.least_rows, min(subject.most_rows, 0.5 * room / max(per_row, 1))))
    return profile(blocks, subject.least_rows, rows)


def _base_bytes(blocks: Blocks) -> float:
    """What the process holds without the parameters, and with all buffers on the device."""
    state, device = blocks.state, blocks.device
    here = sum(state[name].nbytes for name in state.parameters if state[name].device == device)
    coming = sum(state[name].nbytes for name in state.buffers if state[name].device != device)
    copies = sum(state[name].nbytes for name in state.buffers)  # kept aside during a step
    return max(0, process_memory.held_bytes(device) - here) + coming + copies + _RUNTIME_BYTES


def _costs(
    subject: Subject,
    sizes: Footprints,
    profiles: Mapping[str, Profile | None],
    optimizers: Mapping[str, Sequence[float]],
) -> ModelCosts:
    blocks = subject.blocks
    timings = {
        kind: Timings(p.rows, p.seconds, optimizers[kind][0]) for kind, p in profiles.items() if p
    }
    state_bytes = max(size for _, size in optimizers.values())
    return ModelCosts(
        blocks.layer_names,
        blocks.starts,
        blocks.rigid,
        subject.norm_values,
        sizes,
        state_bytes,
        timings,
    )


def _evened(speeds: Sequence[float], kinds: Sequence[str]) -> list[float]:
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


def measure_cluster(call: Call) -> Cluster:
    """Every rank calls this, and gets the same."""
    members, limits = measure_members(call), call.exchange(process_memory.stated_limit())
    limited = [
        replace(m, memory_bytes=limit or m.memory_bytes)
        for m, limit in zip(members, limits, strict=True)
    ]
    return unshared(limited, *probe_links(call))
