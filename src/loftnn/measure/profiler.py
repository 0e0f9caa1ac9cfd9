"""Timing a model block by block, on stand-in weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.deferred import DeferredGradients
from loftnn.graph.sandbox import StandIns
from loftnn.measure.blocks import Blocks, Values
from loftnn.measure.devices import gflops, work_clock
from loftnn.measure.progress_bar import progress
from loftnn.planning.costs import Timings

_BUDGET_SECONDS = 5.0
_ROW_FACTOR = 3
_RUNS = 3  # of each size: to warm up, alone, and in turn with the others


def profile(blocks: Blocks, least_rows: int, most_rows: int) -> Timings:
    """Times each block at growing numbers of rows, for as long as that is quick.

    It then times all those sizes again in turn, so that they can be compared.
    """
    rows, apart, rates = [least_rows], [], [gflops(blocks.device, work_clock)]
    with StandIns(blocks.state, blocks.device).installed(keep_frozen=True), progress() as show:
        spent = 0.0
        while True:
            label = f"Timing the layers on {rows[-1]} samples"
            apart.append(_time_blocks(blocks, rows[-1:], functools.partial(show, label))[0])
            rates.append(gflops(blocks.device, work_clock))
            spent += _RUNS * apart[-1].sum()
            larger = min(most_rows, _ROW_FACTOR * rows[-1])
            expected = _RUNS * apart[-1].sum() * larger / rows[-1]
            if larger <= rows[-1] or (len(rows) > 1 and spent + expected > _BUDGET_SECONDS):
                break
            rows.append(larger)
        in_turn = _time_blocks(blocks, rows, functools.partial(show, "Comparing batch sizes"))
    seconds = np.stack(list(map(_rescaled_to, np.minimum(apart, in_turn), in_turn)))
    return Timings(rows, seconds, gflops=float(np.median(rates)))


def _rescaled_to(least: Array, in_turn: Array) -> Array:
    """Scales the best times of one size to the level of those that were timed in turn.

    A device's speed changes within seconds, so only sizes that were timed in turn compare.
    """
    totals = least.sum(0)
    large = (totals >= min(totals.mean(), totals.max())) & (totals > 0)
    return least * (np.median(in_turn.sum(0)[large] / totals[large]) if large.any() else 1.0)


def _time_blocks(blocks: Blocks, sizes: Sequence[int], show: Callable[[float], None]) -> Array:
    live: list[Values] = [{} for _ in sizes]
    seconds, alike = np.zeros((len(sizes), 3, len(blocks))), defaultdict(list)
    for block in range(len(blocks)):
        show(block / len(blocks))
        alike[blocks.timing_key(block, live[0])].append(block)
        _run_block(blocks, block, sizes[0], live[0])  # warms up
        for place, rows in enumerate(sizes):
            seconds[place, :, block], produced = _run_block(blocks, block, rows, live[place])
            live[place] = {**blocks.still_needed(live[place], block), **produced}
        for name in blocks.state_used[block]:
            blocks.state[name].grad = None
    for group in alike.values():  # a passing load slows some of them, and would tilt the cuts
        seconds[..., group] = np.median(seconds[..., group], -1, keepdims=True)
    return seconds


def _run_block(blocks: Blocks, block: int, rows: int, live: Values) -> tuple[list[float], Values]:
    deferred, device = DeferredGradients(), blocks.device
    received = {node: _writable(live[node]) for node in blocks.received(block)}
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
    return times, {node: _detached(value) for node, value in produced.items()}


def _detached(value: Any) -> Any:
    return (
        value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
    )


class _WritableInput(torch.autograd.Function):
    """Copies a tensor into one that needs a gradient and may be written to. Backward is free."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


def _writable(value: Any) -> Any:
    return _WritableInput.apply(value) if isinstance(value, Tensor) else value
