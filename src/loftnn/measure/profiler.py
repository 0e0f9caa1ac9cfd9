"""Timing a model block by block, on stand-in weights."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.deferred import Deferred
from loftnn.graph.sandbox import StandIns
from loftnn.measure.blocks import Blocks, Values
from loftnn.measure.devices import gflops, work_clock
from loftnn.measure.progress import progress

_BUDGET_SECONDS = 5.0
_ROW_FACTOR = 3
_REPEATS = 3  # the first warms up


@dataclass(frozen=True, eq=False)
class Profile:
    """`seconds` is indexed [place in rows, pass, block], and holds for a device of `gflops`."""

    rows: list[int]
    seconds: Array
    gflops: float


def profile(blocks: Blocks, least_rows: int, most_rows: int) -> Profile:
    """At growing numbers of rows, for as long as that is quick."""
    rows, seconds, rates = [least_rows], [], [gflops(blocks.device, work_clock)]
    with StandIns(blocks.state, blocks.device).installed(keep_frozen=True), progress() as show:
        spent = 0.0
        while True:
            label = f"Timing the layers on {rows[-1]} samples"
            seconds.append(_time_blocks(blocks, rows[-1], functools.partial(show, label)))
            rates.append(gflops(blocks.device, work_clock))
            spent += _REPEATS * seconds[-1].sum()
            larger = min(most_rows, _ROW_FACTOR * rows[-1])
            expected = _REPEATS * seconds[-1].sum() * larger / rows[-1]
            if larger <= rows[-1] or (len(rows) > 1 and spent + expected > _BUDGET_SECONDS):
                return Profile(rows, np.stack(seconds), float(np.median(rates)))
            rows.append(larger)


def _time_blocks(blocks: Blocks, rows: int, show: Callable[[float], None]) -> Array:
    live: Values = {}
    seconds = np.zeros((3, len(blocks)))
    for block in range(len(blocks)):
        show(block / len(blocks))
        runs = []
        for _ in range(_REPEATS):
            produced: Values = {}  # lets go of the last run's
            times, produced = _run_block(blocks, block, rows, live)
            runs.append(times)
        seconds[:, block] = np.min(runs[1:], 0)
        for name in blocks.state_used[block]:
            blocks.state[name].grad = None
        live = {**blocks.still_needed(live, block), **produced}
    return seconds


def _run_block(blocks: Blocks, block: int, rows: int, live: Values) -> tuple[list[float], Values]:
    deferred, device = Deferred(), blocks.device
    received = {node: _fresh(live[node]) for node in blocks.needs(block)}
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


class _Source(torch.autograd.Function):
    """A tensor that needs a gradient and may be written to, and whose gradient costs nothing."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


def _fresh(value: Any) -> Any:
    return _Source.apply(value) if isinstance(value, Tensor) else value
