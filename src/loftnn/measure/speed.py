"""Measuring how fast a device runs the model, relative to the sum of its blocks' times.

A block that is timed alone finds its data in the processor's cache, and a matrix product hardly
notices a busy neighbour. So this runs the first blocks in one go, as a stage would.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.deferred import add_in_place
from loftnn.graph.sandbox import StandIns
from loftnn.measure.blocks import Blocks, Values, detached, writable
from loftnn.planning.costs import BlockMemory, Timings

_PASS_SECONDS = 0.2
_SECONDS = 0.4
_MOST_BYTES = 256 << 20
_MOST_SKIPPED = 4


def measure_speed(
    blocks: Blocks,
    profile: Timings,
    sizes: BlockMemory,
    available_bytes: float,
    clock: Callable[[torch.device], float],
    ready: Callable[[], object] = lambda: None,
) -> float | None:
    """The device's speed, where 1 is as fast as `profile` says.

    It is None if too little of the model fits the time and `available_bytes`. `ready` is called
    once in any case, just before the timing.
    """
    place = min(1, len(profile.rows) - 1)
    rows, seconds = profile.rows[place], profile.seconds[place].sum(0)
    room = min(available_bytes / 2, _MOST_BYTES)
    if not (run := _quick_run(seconds, sizes, rows, room)):
        ready()
        return None
    expected = seconds[run.start : run.stop].sum()
    with StandIns(blocks.state, blocks.device).installed(keep_frozen=True):
        given = _inputs_of(blocks, run.start, rows)
        used = set[str]().union(*blocks.state_used[run.start : run.stop])
        for name in used.intersection(blocks.state.parameters):
            stand_in = blocks.state[name]  # they share their memory
            stand_in.data = stand_in.data.clone()
        _run(blocks, run, rows, given)
        ready()
        start, passes = clock(blocks.device), 0
        while (elapsed := clock(blocks.device) - start) < min(_SECONDS, 100 * expected):
            _run(blocks, run, rows, given)
            passes += 1
    return float(passes * expected / elapsed)


def _quick_run(seconds: Array, sizes: BlockMemory, rows: int, room_bytes: float) -> range | None:
    """Early blocks that fit the time and the room. It starts after a table that is too large."""
    total = seconds.sum()
    kept = sizes.parameters + sizes.trainable + rows * sizes.saved[0] + sizes.saved[1]
    working = 2 * sizes.largest_trainable + rows * sizes.working[0]
    for first in range(min(len(seconds), _MOST_SKIPPED + 1)):
        spent = seconds[first:].cumsum()
        held = kept[first:].cumsum() + np.maximum.accumulate(working[first:])
        quick = spent <= max(_PASS_SECONDS, min(total / 4, _SECONDS))
        count = int((quick & (held <= room_bytes)).sum())
        if count and spent[count - 1] >= min(total, _PASS_SECONDS) / 4:
            return range(first, first + count)
        if spent[0] > _PASS_SECONDS or rows * sizes.working[0, first] > room_bytes:
            break  # even its forward pass would be too much
    return None


def _inputs_of(blocks: Blocks, first: int, rows: int) -> Values:
    live: Values = {}
    for block in range(first):
        produced, _, _ = blocks.forward(block, rows, _writable(live))()
        live = {**blocks.still_needed(live, block), **{n: detached(v) for n, v in produced.items()}}
    return live


def _writable(values: Values) -> Values:
    return {node: writable(value) for node, value in values.items()}


def _run(blocks: Blocks, run: range, rows: int, given: Values) -> None:
    live = _writable(given)
    for block in run:
        produced, _, ends = blocks.forward(block, rows, live, add_in_place)()
        live = {**blocks.still_needed(live, block), **produced}
    if roots := [x for x in (*ends, *live.values()) if isinstance(x, Tensor) and x.requires_grad]:
        with torch.autocast(blocks.device.type, enabled=False):
            torch.autograd.backward(roots, [torch.full_like(root, 1e-3) for root in roots])
