"""A rank's peak memory, and the least recomputation that keeps it under a limit.

This is the arithmetic of AMBP, the activation memory budget planner. Block numbers may be
arrays, so that a search can ask about many stages at once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loftnn.cluster import Array
from loftnn.plan import BUCKET_BYTES
from loftnn.planning.costs import BlockCosts, Crossing, over_each_cut, running_total
from loftnn.planning.recompute import Segments

_COPIES_WHILE_REDUCING = 12  # a few chunks at once, each with a message out and one in


class Load(NamedTuple):
    """What one rank of a stage has to hold."""

    rows: int  # of a piece
    held: int  # the pieces whose activations are alive at once
    replicated: bool
    on_gpu: bool
    output_rows: int = 0  # that the last stage hands back to the caller
    part: float = 1.0  # of the shardable parameters
    serving: bool = False  # it only computes shards for the stage's first rank


class MemoryModel:
    """Tables of a model's memory needs, from which a `StageMemory` is made."""

    def __init__(self, costs: BlockCosts) -> None:
        sizes, count = costs.sizes, len(costs.starts)
        self.segments = Segments(sizes)
        self.sizes, self.count = sizes, count
        self.trainable = running_total(sizes.trainable)
        self.state = running_total(sizes.parameters)
        self.state += self.trainable * (1 + costs.optimizer_bytes_per_byte)
        trainable_part = np.divide(sizes.trainable, sizes.parameters.clip(1))
        self.shardable = running_total(
            sizes.shardable * (1 + trainable_part * (1 + costs.optimizer_bytes_per_byte))
        )
        self.linear_values = running_total(sizes.linear_values)
        self.saved = running_total(sizes.saved)
        self.freed = running_total(sizes.saved * self.segments.freed)
        self.cuts = over_each_cut(sizes.values, count)[0]
        # A sum that compresses keeps a residual, and a sparse one also the last step's.
        self.residuals = 2 if costs.compression == "sparse" else int(bool(costs.compression))

    @functools.cached_property
    def largest(self) -> Array:
        """The maxima of several sizes over each run of blocks, indexed [quantity, first, end]."""
        sizes, count = self.sizes, self.count
        parameters = [sizes.largest_trainable, sizes.largest_trainable * (sizes.shardable == 0)]
        values = np.stack(
            [*sizes.working, *parameters, self.segments.own_bytes, sizes.linear_values.sum(0)]
        )
        largest = np.zeros((len(values), count + 1, count + 1))
        for first in range(count):
            largest[:, first, first + 1 :] = np.maximum.accumulate(values[:, first:], 1)
        return largest

    @functools.cached_property
    def tied(self) -> Array:
        """The bytes of copies and messages for tied parameters, indexed [first, end]."""
        firsts, ends = np.ogrid[: self.count + 1, : self.count + 1]
        total = np.zeros((self.count + 1, self.count + 1))
        for tie in self.sizes.ties:
            owns = (firsts <= tie.source) & (tie.source < ends)
            uses = [(firsts <= user) & (user < ends) for user in tie.users]
            receives, sends = ~owns & np.any(uses, 0), owns & ~np.all(uses, 0)
            total += tie.fixed_bytes * (2 * sends + 3 * receives)
        return total


def tied_bytes(ties: Sequence[Crossing], stage_of: Sequence[int], homes: Sequence[int]) -> Array:
    """What `MemoryModel.tied` is for each stage of a plan, in which stages may share a home.

    `stage_of` has the stage of each block. At a home, a further user only keeps a gradient.
    """
    total = np.zeros(len(homes))
    for tie in ties:
        owner, *users = sorted({stage_of[block] for block in (tie.source, *tie.users)})
        reached = {homes[owner]}
        for user in users:
            total[user] += tie.fixed_bytes * (tie.has_gradient if homes[user] in reached else 3)
            reached.add(homes[user])
        total[owner] += tie.fixed_bytes * 2 * (len(reached) > 1)
    return total


class StageMemory:
    """The bytes that the stage, or array of stages, from block `first` to before `end` needs.

    Each pair is (bytes for each row, fixed bytes). `tied` is for its tied parameters' copies.
    """

    def __init__(self, model: MemoryModel, first: Any, end: Any, tied: float | None = None) -> None:
        def within(totals: Array) -> Array:
            return totals[..., end] - totals[..., first]

        self.first, self.end, self.saved, self.freed = first, end, model.saved, model.freed
        # Parameters, gradients and the optimizer's state, and what shards would divide of them.
        self.persistent = within(model.state) + (model.tied[first, end] if tied is None else tied)
        self.shardable = within(model.shardable)
        self.trainable, self.residuals = within(model.trainable), model.residuals
        self.output_per_row = (end == model.count) * 2 * model.sizes.output_per_row
        self.linear_per_row = within(model.linear_values)  # those layers' inputs and outputs
        per_row, fixed, *largest = model.largest[:, first, end]
        self.largest_parameter, self.largest_unshardable = largest[:2]
        self.segment_per_row, self.largest_linear_per_row = largest[2:]
        edges = model.cuts[:, first] + model.cuts[:, end]
        self.piece = within(model.saved) + edges  # its activations, if all are kept
        # What backward and the messages need on top.
        self.transient = [per_row + 2 * edges[0], fixed + 2 * edges[1]]

    def peak_bytes(self, load: Load, recomputed_end: Any) -> Array:
        """A rank's peak if it recomputes the blocks before `recomputed_end`.

        It leaves out what the process holds without the model.
        """
        if load.serving:
            kept = load.held * (self.linear_per_row[0] + load.part * self.linear_per_row[1])
            working = load.rows * (kept + 3 * self.largest_linear_per_row)
            return np.asarray(load.part * (self.shardable + 2 * self.largest_parameter) + working)
        saved, freed = _for_rows(self.saved, load.rows), _for_rows(self.freed, load.rows)
        kept = _for_rows(self.piece, load.rows) - (freed[recomputed_end] - freed[self.first])
        before = saved[recomputed_end]
        spike = np.minimum(self.segment_per_row * load.rows, before - saved[self.first])
        spike = np.maximum(0, spike - (saved[self.end] - before))
        # On a GPU torch's optimizers work on all parameters at once, and on a CPU on one.
        stepping = self.trainable if load.on_gpu else 2 * self._largest_parameter(load)
        working = load.held * kept + spike + self._transient(load)
        return np.asarray(self._persistent(load) + np.maximum(working, stepping))

    def least_recomputation(
        self, load: Load, available_bytes: float, allowed: bool
    ) -> tuple[Any, Any]:
        """The first block at which recomputation can end, and whether the stage then fits."""
        first, end = self.first, self.end
        ends = first + 0 * end
        if allowed and not load.serving:
            saved, freed = _for_rows(self.saved, load.rows), _for_rows(self.freed, load.rows)
            excess = self._persistent(load) + self._transient(load) - available_bytes
            excess = excess + load.held * _for_rows(self.piece, load.rows)
            needed = np.searchsorted(freed, freed[first] + excess / load.held)
            if load.held > 1:  # a segment is recomputed beside the other pieces' activations
                gain = np.maximum.accumulate(load.held * freed - saved)
                short = excess + self.segment_per_row * load.rows - (saved[end] - saved[first])
                needed = np.maximum(needed, np.searchsorted(gain, gain[first] + short))
            ends = np.where(excess > 0, np.minimum(np.maximum(needed, first), end), ends)
        return ends, self.peak_bytes(load, ends) <= available_bytes

    def _persistent(self, load: Load) -> Array:
        residuals = self.trainable * load.replicated * self.residuals
        elsewhere = (1 - load.part) * self.shardable
        return np.asarray(
            self.persistent - elsewhere + load.output_rows * self.output_per_row + residuals
        )

    def _largest_parameter(self, load: Load) -> Array:
        return np.asarray(np.maximum(self.largest_unshardable, load.part * self.largest_parameter))

    def _transient(self, load: Load) -> Array:
        transient = _for_rows(self.transient, load.rows) + self._largest_parameter(load)
        if load.part < 1:
            transient = transient + 2 * load.rows * self.largest_linear_per_row
        if load.replicated:
            messages = np.minimum(2 * self.trainable, _COPIES_WHILE_REDUCING * BUCKET_BYTES)
            transient = transient + self.largest_parameter + messages
        return transient


def _for_rows(sizes: Array | Sequence[Array], rows: int) -> Array:
    return np.asarray(sizes[0] * rows + sizes[1])
