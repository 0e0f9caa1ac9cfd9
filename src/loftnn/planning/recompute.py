"""Which blocks a stage recomputes under a budget. The planner and the executor both ask here.

A stage recomputes its first blocks and keeps its last, whose activations backward frees first.
Segments follow the square-root rule of Chen et al. (Training Deep Nets with Sublinear Memory
Cost, 2016), and end where little crosses.
"""

import itertools
import math

import numpy as np

from loftnn.planning.costs import BlockMemory, over_each_cut, running_total


class Segments:
    """Divides the model's blocks into segments. A recomputed segment keeps only its input."""

    def __init__(self, sizes: BlockMemory) -> None:
        self._recomputable = np.array(sizes.recomputable, dtype=bool)
        saved, count = sizes.saved[0], len(self._recomputable)
        totals = self._totals = running_total(saved)
        cuts = over_each_cut(sizes.values, count)[0, 0]
        typical = np.quantile(cuts[1:-1], 0.25) if count > 1 else 0.0
        target = math.sqrt(totals[-1] * typical)
        self.starts = [0]
        while totals[-1] - totals[self.starts[-1]] > 1.5 * target and self.starts[-1] < count - 1:
            first = self.starts[-1]
            low, high = np.searchsorted(totals, totals[first] + target * np.array([0.6, 2.0]))
            low = min(max(low, first + 1), count - 1)
            window = np.arange(low, min(max(high, low + 1), count))
            distance = abs(totals[window] - totals[first] - target)
            self.starts.append(int(window[np.lexsort((distance, cuts[window]))[0]]))
        self.own_bytes = np.zeros(count)  # for each row, of the block's whole segment
        self.freed = np.zeros(count)  # the part of the block's activations that recomputing frees
        for first, end in itertools.pairwise([*self.starts, count]):
            size = self.own_bytes[first:end] = totals[end] - totals[first]
            self.freed[first:end] = max(0.0, 1 - cuts[first] / size) if size else 0.0
        self.freed *= self._recomputable

    def budget(self, first: int, recomputed_end: int, end: int) -> float:
        """The fraction of activations kept if the blocks before `recomputed_end` are recomputed."""
        whole = self._totals[end] - self._totals[first]
        return float((self._totals[end] - self._totals[recomputed_end]) / whole) if whole else 1.0

    def recomputed_end(self, first: int, end: int, budget: float) -> int:
        """The inverse of `budget`: the first end of recomputation that keeps no more than that."""
        return next(
            (n for n in range(first, end) if self.budget(first, n, end) <= budget + 1e-9), end
        )

    def runs(self, first: int, end: int, budget: float) -> list[range]:
        """The runs of blocks that a stage recomputes under `budget`, each as one unit."""
        runs: list[range] = []
        for block in range(first, self.recomputed_end(first, end, budget)):
            if self._recomputable[block]:
                joins = runs and runs[-1].stop == block and block not in self.starts
                runs.append(range(runs.pop().start if joins else block, block + 1))
        return runs
