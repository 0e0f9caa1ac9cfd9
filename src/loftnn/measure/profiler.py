"""Timing a model block by block, on stand-in weights."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.deferred import DeferredGradients
from loftnn.graph.sandbox import StandIns
from loftnn.measure.blocks import Blocks, Values, detached, writable
from loftnn.measure.devices import gflops, work_clock
from loftnn.planning.costs import Timings

_BUDGET_SECONDS = 5.0
_ROW_FACTOR = 3
_RUNS = 3  # of each size: to warm up, alone, and in turn with the others


def profile(blocks: Blocks, least_rows: int, most_rows: int) -> Timings:
    """Times each block at growing numbers of rows, for as long as that is quick.

    It then times all those sizes again in turn, so that they can be compared.
    """
    rows, apart, rates = [least_rows], [], [gflops(blocks.device, work_clock)]
    measured = [block for block in range(len(blocks)) if block not in blocks.twins]
    with StandIns(blocks.state, blocks.device).installed(keep_frozen=True):
        spent = 0.0
        while True:
            apart.append(_time_blocks(blocks, rows[-1:])[0])
            rates.append(gflops(blocks.device, work_clock))
            seconds_run = _RUNS * apart[-1][:, measured].sum()
            spent += seconds_run
            larger = min(most_rows, _ROW_FACTOR * rows[-1])
            expected = seconds_run * larger / rows[-1]
            if larger <= rows[-1] or (len(rows) > 1 and spent + expected > _BUDGET_SECONDS):
                break
            rows.append(larger)
        in_turn = _time_blocks(blocks, rows)
    seconds = np.stack(list(map(_rescaled_to, np.minimum(apart, in_turn), in_turn)))
    return Timings(rows, seconds, gflops=float(np.median(rates)))


def _rescaled_to(least: Array, in_turn: Array) -> Array:
    """Scales the best times of one size to the level of those that were timed in turn.

    A device's speed changes within seconds, so only sizes that were timed in turn compare.
    """
    totals = least.sum(0)
    large = (totals >= min(totals.mean(), totals.max())) & (totals > 0)
    return least * (np.median(in_turn.sum(0)[large] / totals[large]) if large.any() else 1.0)


def _time_blocks(blocks: Blocks, sizes: Sequence[int]) -> Array:
    seconds = np.zeros((len(sizes), 3, len(blocks)))
    for turns in zip(*(blocks.walk() for _ in sizes), strict=True):
        block, first_received, _ = turns[0]
        if block in blocks.twins:
            continue
        _run_block(blocks, block, sizes[0], first_received)  # warms up
        for place, (_, received, produced) in enumerate(turns):
            seconds[place, :, block], results = _run_block(blocks, block, sizes[place], received)
            produced.update(results)
        for name in blocks.state_used[block]:
            blocks.state[name].grad = None
    for group in blocks.alike:  # a passing load slows some of them, and would tilt the cuts
        measured = [block for block in group if block not in blocks.twins]
        seconds[..., group] = np.median(seconds[..., measured], -1, keepdims=True)
    return seconds


def _run_block(blocks: Blocks, block: int, rows: int, live: Values) -> tuple[list[float], Values]:
    deferred, device = DeferredGradients(), blocks.device
    received = {node: writable(live[node]) for node in blocks.received(block)}
    forward = blocks.forward(block, rows, received, deferred.swap)
    start = work_clock(device)
    produced, _, ends = forward()
    forward_end = work_clock(device)
    roots = [x for x in (*ends, *produced.values()) if isinstance(x, Tensor) and x.requires_grad]
    gradients = [torch.full_like(root, 1 / math.sqrt(root.numel() or 1)) for root in roots]
    with torch.autocast(device.type, enabled=False):
        backward_start = work_clock(device)
        if roots:
            torch.autograd.backward(roots, gradients)
        inputs_end = work_clock(device)
        deferred.run()
    times = [forward_end - start, inputs_end - backward_start, work_clock(device) - inputs_end]
    return times, {node: detached(value) for node, value in produced.items()}
