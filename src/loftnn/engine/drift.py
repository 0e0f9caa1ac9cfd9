"""When to measure the cluster again, and whether another plan repays the move to it."""

import math
from collections import defaultdict

import numpy as np

from loftnn.plan import Plan
from loftnn.planning.cost_model import CostModel
from loftnn.planning.costs import stage_of_each
from loftnn.planning.schedule import COMPUTING, Op
from loftnn.planning.simulator import Simulation, first_blocks

_WARMING_STEPS = 2
_WINDOW_STEPS, _WINDOW_SECONDS = 3, 5.0
_DRIFT = 1.2
_PREDICTABLE_SECONDS = 0.2  # a shorter step is mostly overhead
# Seconds of training for each second of measuring: after a false alarm, and without any alarm.
_FIRST_PAUSE, _LONGEST_PAUSE = 15, 240
_LEAST_GAIN = 0.13  # a core's pace on a shared host swings by about as much
_PASSES = COMPUTING - {Op.SERVE, Op.UPDATE}  # what `Executor.busy_seconds` counts
_BUSIEST = 0.8  # of the highest load
_LEAST_HORIZON_SECONDS, _SWITCH_SECONDS = 120.0, 1.0


class Drift:
    """Watches the step time. Every rank feeds it the same numbers, and gets the same answers."""

    def __init__(self, predicted_seconds: float) -> None:
        self.trained_seconds = self._checked_at = 0.0
        self._check_seconds = 3.0
        self.expect(predicted_seconds)

    def expect(self, predicted_seconds: float) -> None:
        """Starts afresh, for a new plan."""
        self._predicted, self._usual, self._pause = predicted_seconds, math.nan, 0
        self._window: list[tuple[float, float]] = []
        self._warming = _WARMING_STEPS
        self.step_seconds = predicted_seconds  # as last seen, for the sample's rows

    def is_due(self, seconds: float, implied_seconds: float, scale: float) -> bool:
        """Whether to measure after this step. `scale` is the sample's rows over the step's.

        `implied_seconds` is the least that some rank's own pace promises for the step. A rank that
        was measured too slow only waits more, and the step's time does not show that.
        """
        self.trained_seconds += seconds
        if self._warming:
            self._warming -= 1
            return False
        self._window.append((seconds * scale, implied_seconds * scale))
        if len(self._window) < _WINDOW_STEPS or seconds * len(self._window) < _WINDOW_SECONDS:
            return False
        times, implied = zip(*self._window, strict=True)
        now = self.step_seconds = min(times)  # a snapshot or a passing load slows only some
        self._window = []
        if math.isnan(self._usual):
            expected = min(self._predicted, max(implied))
            self._usual = min(now, expected) if now > _PREDICTABLE_SECONDS else now
        drifted = not 1 / _DRIFT < now / self._usual < _DRIFT
        pause = self._pause if drifted else _LONGEST_PAUSE
        if due := self.trained_seconds - self._checked_at >= pause * self._check_seconds:
            self._usual = now
        return due

    def checked(self, seconds: float) -> None:
        """Notes that the cluster has been measured, and how long that took."""
        self._checked_at, self._check_seconds = self.trained_seconds, seconds
        self._pause = min(max(_FIRST_PAUSE, 2 * self._pause), _LONGEST_PAUSE // 2)

    def repays(
        self, now_seconds: float, new_seconds: float, move_seconds: float, measured: bool = False
    ) -> bool:
        """Whether the move pays, if the run lasts as long again (the ski rental problem).

        Unless both times were `measured` in turn, a small gain does not count.
        """
        gain = 1 - new_seconds / now_seconds
        horizon = max(_LEAST_HORIZON_SECONDS, self.trained_seconds)
        return (measured or gain > _LEAST_GAIN) and gain * horizon > move_seconds


def step_over_busy(simulation: Simulation, rank: int) -> float | None:
    """The predicted step's time over that of the rank's passes, if it is among the busiest."""
    busy = defaultdict[int, float](float)
    for span in simulation.spans:
        if span.instruction.op in _PASSES:
            busy[span.rank] += span.seconds
    is_busiest = busy[rank] > _BUSIEST * max(busy.values())
    return simulation.step_seconds / busy[rank] if is_busiest else None


def move_seconds(old: Plan, new: Plan, cost_model: CostModel) -> float:
    """The predicted time for moving the state from one plan to another."""
    sizes, count = cost_model.costs.sizes, len(cost_model.capacities)
    state = sizes.parameters + sizes.trainable * cost_model.costs.optimizer_bytes_per_byte
    traffic = np.zeros((count, count))
    old_stages, new_stages = (stage_of_each(first_blocks(plan, cost_model)) for plan in (old, new))
    for size, before, after in zip(state, old_stages, new_stages, strict=True):
        had, gets = old.stages[before].ranks, new.stages[after].ranks
        traffic[had[0], [rank for rank in gets if rank not in had]] += size
    network = cost_model.network.using(None, [])
    pairs = np.indices(traffic.shape).reshape(2, -1)
    return _SWITCH_SECONDS + network.seconds(pairs[0], pairs[1], traffic.ravel())
