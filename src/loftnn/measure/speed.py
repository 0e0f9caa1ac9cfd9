"""Measuring how fast a device runs the model, relative to the sum of its blocks' times.

A block that is timed alone finds its data in the processor's cache, and a matrix product hardly
notices a busy neighbour. So this runs the first blocks in one go, as a stage would.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loftnn.graph.deferred import add_in_place
from loftnn.graph.sandbox import StandIns
from loftnn.measure.blocks import Blocks, Values
from loftnn.planning.costs import BlockMemory, Timings

_PASS_SECONDS = 0.2
_SECONDS = 0.4
_MOST_BYTES = 256 << 20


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
    rows, seconds = profile.rows[place], profile.seconds[place].sum(0).cumsum()
    held = (sizes.parameters + sizes.trainable + rows * sizes.saved[0] + sizes.saved[1]).cumsum()
    held += np.maximum.accumulate(2 * sizes.largest_trainable + rows * sizes.working[0])
    quick = seconds <= max(_PASS_SECONDS, min(seconds[-1] / 4, _SECONDS))
    count = int((quick & (held <= min(available_bytes / 2, _MOST_BYTES))).sum())
    if not count or seconds[count - 1] < min(seconds[-1], _PASS_SECONDS) / 4:
        ready()
        return None
    with StandIns(blocks.state, blocks.device).installed(keep_frozen=True):
        for name in set(blocks.state.parameters) & set().union(*blocks.state_used[:count]):
            stand_in = blocks.state[name]  # they share their memory
            stand_in.data = stand_in.data.clone()
        _run(blocks, count, rows)
        ready()
        start, passes = clock(blocks.device), 0
        wanted = min(_SECONDS, 100 * seconds[count - 1])
        while (elapsed := clock(blocks.device) - start) < wanted:
            _run(blocks, count, rows)
            passes += 1
    return float(passes * seconds[count - 1] / elapsed)


def _run(blocks: Blocks, count: int, rows: int) -> None:
    live: Values = {}
    for block in range(count):
        produced, _, ends = blocks.forward(block, rows, live, add_in_place)()
        live = {**blocks.still_needed(live, block), **produced}
    if roots := [x for x in (*ends, *live.values()) if isinstance(x, Tensor) and x.requires_grad]:
        with torch.autocast(blocks.device.type, enabled=False):
            torch.autograd.backward(roots, [torch.full_like(root, 1e-3) for root in roots])
