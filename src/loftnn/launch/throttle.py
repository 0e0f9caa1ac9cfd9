"""Giving each emulated device its part of the cores, by stopping it for the rest of each cycle."""

import contextlib
import math
import os
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_CYCLE_SECONDS = 0.02


@dataclass(frozen=True)
class CpuShare:
    """A device's processor time: on `cores`, the fraction `duty` of each cycle, from `phase` on."""

    cores: Sequence[int]
    phase: float
    duty: float


def assign_cores(
    speeds: Sequence[float], cores: Sequence[int]
) -> tuple[list[CpuShare], dict[int, float]]:
    """Gives each speed its share of the cores. Devices that share a core take turns.

    Also returns each core's load, which may exceed 1.
    """
    loads, found = dict.fromkeys(cores, 0.0), {}
    for rank in sorted(range(len(speeds)), key=lambda rank: -speeds[rank]):
        chosen = sorted(cores, key=loads.__getitem__)[: math.ceil(speeds[rank])]
        phase, duty = max(loads[core] for core in chosen), speeds[rank] / len(chosen)
        loads.update(dict.fromkeys(chosen, phase + duty))
        found[rank] = CpuShare(chosen, phase % 1, min(duty, 1.0))
    return [found[rank] for rank in range(len(speeds))], loads


class Throttle:
    """Holds one device to its share, by stopping and continuing its process `groups`."""

    def __init__(self, share: CpuShare) -> None:
        self._share = share
        self._stopped: Collection[int] = ()
        self.groups: Collection[int] = ()
        self.slowdown = 1.0

    def act(self, now: float) -> float:
        """Stops or continues the device, and returns the time at which to call this again."""
        duty = self._share.duty / self.slowdown
        if duty >= 1 and not self._stopped:
            return math.inf
        place = (now / _CYCLE_SECONDS - self._share.phase) % 1
        if place < duty:
            _signal(self._stopped, signal.SIGCONT)
            self._stopped = ()
        elif not self._stopped:
            self._stopped = self.groups
            _signal(self._stopped, signal.SIGSTOP)
        return now + ((duty if place < duty else 1) - place) * _CYCLE_SECONDS


def _signal(groups: Collection[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
