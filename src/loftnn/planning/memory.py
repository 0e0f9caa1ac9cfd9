"""A rank's peak memory, and the least recomputation that keeps it under a limit.

This is the arithmetic of AMBP, the activation memory budget planner. Block numbers may be
arrays, so that a search can ask about many stages at once.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from loftnn.cluster import Array
from loftnn.planning.costs import ModelCosts, over_each_cut, running_total
from loftnn.planning.recompute import Segments

_BUCKET_BYTES = 4 << 20
_COPIES_WHILE_REDUCING = 8  # a few buckets at once, each with a message out and one in


class Load(NamedTuple):
    """What is asked of one rank."""

    rows: int  # of a piece
    held: int  # the pieces whose activations are alive at once
    replicated: bool
    on_gpu: bool
    output_rows: int = 0  # that the last stage hands back to the caller


class Memory:
    def __init__(self, costs: ModelCosts) -> None:
        sizes, count = costs.sizes, len(costs.starts)
        self.segments = Segments(sizes)
        self._count, self._output_per_row = count, sizes.output_per_row
        self._trainable = running_total(sizes.trainable)
        self._state = running_total(sizes.parameters)
        self._state += self._trainable * (1 + costs.optimizer_bytes_per_byte)
        self._saved = running_total(sizes.saved)
        self._freed = running_total(sizes.saved * self.segments.freed)
        self._cuts = over_each_cut(sizes.values, count)[0]
        self._sizes = sizes

    @functools.cached_property
    def _largest(self) -> Array:
        """Over each run of blocks, indexed [quantity, first, end]."""
        sizes, count = self._sizes, self._count
        values = np.stack([*sizes.working, sizes.largest_trainable, self.segments.own_bytes])
        largest = np.zeros((len(values), count + 1, count + 1))
        for first in range(count):
            largest[:, first, first + 1 :] = np.maximum.accumulate(values[:, first:], 1)
        return largest

    @functools.cached_property
    def _tied(self) -> Array:
        """The copies and messages for tied parameters, indexed [first, end]."""
        firsts, ends = np.ogrid[: self._count + 1, : self._count + 1]
        total = np.zeros((self._count + 1, self._count + 1))
        for tie in self._sizes.ties:
            owns = (firsts <= tie.source) & (tie.source < ends)
            uses = [(firsts <= user) & (user < ends) for user in tie.users]
            borrows, lends = ~owns & np.any(uses, 0), owns & ~np.all(uses, 0)
            total += tie.fixed_bytes * (2 * lends + 3 * borrows)
        return total

    def peak_bytes(self, load: Load, first: Any, recomputed_end: Any, end: Any) -> Array:
        """Above what the process holds without the model."""
        lasting, passing, piece, spike, stepping = self._parts(load, first, end)
        saved, freed = _for_rows(self._saved, load.rows), _for_rows(self._freed, load.rows)
        kept = piece - (freed[recomputed_end] - freed[first])
        spike = np.minimum(spike, saved[recomputed_end] - saved[first])
        spike = np.maximum(0, spike - (saved[end] - saved[recomputed_end]))
        return np.asarray(lasting + np.maximum(load.held * kept + spike + passing, stepping))

    def least_recomputation(
        self, load: Load, room_bytes: float, first: Any, end: Any, allowed: bool
    ) -> tuple[Any, Any]:
        """The block at which recomputation can end, and whether the stage fits then."""
        ends = first + 0 * end
        if allowed:
            lasting, passing, piece, spike, _ = self._parts(load, first, end)
            saved, freed = _for_rows(self._saved, load.rows), _for_rows(self._freed, load.rows)
            excess = lasting + passing + load.held * piece - room_bytes
            needed = np.searchsorted(freed, freed[first] + excess / load.held)
            if load.held > 1:  # a segment is recomputed beside the other pieces' activations
                gain = np.maximum.accumulate(load.held * freed - saved)
                short = excess + spike - (saved[end] - saved[first])
                needed = np.maximum(needed, np.searchsorted(gain, gain[first] + short))
            ends = np.where(excess > 0, np.clip(needed, first, end), ends)
        return ends, self.peak_bytes(load, first, ends, end) <= room_bytes

    def _parts(self, load: Load, first: Any, end: Any) -> tuple[Array, Array, Array, Array, Array]:
        """What lasts, what backward needs, one piece, one segment, and the optimizer's step."""
        saved, cuts = _for_rows(self._saved, load.rows), _for_rows(self._cuts, load.rows)
        per_row, fixed, parameter, segment = self._largest[:, first, end]
        trainable = self._trainable[end] - self._trainable[first]
        lasting = self._state[end] - self._state[first] + self._tied[first, end]
        lasting = lasting + (end == self._count) * (2 * load.output_rows * self._output_per_row)
        edges = cuts[first] + cuts[end]
        passing = per_row * load.rows + fixed + parameter + 2 * edges
        if load.replicated:
            bucket = np.maximum(parameter, _BUCKET_BYTES)
            passing = passing + np.minimum(2 * trainable, _COPIES_WHILE_REDUCING * bucket)
        # On a GPU torch's optimizers work on all parameters at once, and on a CPU on one.
        stepping = trainable if load.on_gpu else 2 * parameter
        return lasting, passing, saved[end] - saved[first] + edges, segment * load.rows, stepping


def _for_rows(sizes: Array, rows: int) -> Array:
    return np.asarray(sizes[0] * rows + sizes[1])
