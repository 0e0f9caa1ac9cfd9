"""Laying a plan onto the model: which stage owns what, and each rank's code for a batch."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from loftnn.errors import PlanError
from loftnn.graph.capture import Capture, Captures, Outline
from loftnn.graph.cutting import Cutting, StageCode, check_cuts, resolve_starts, starts_in
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.plan import Plan, shares_of, stage_of
from loftnn.runtime.loans import find_loans
from loftnn.runtime.placement import find_owners
from loftnn.runtime.recompute import RecomputingCode
from loftnn.runtime.step import Program

# From a graph, a stage's layers and its budget, to the runs of layers that it recomputes.
SegmentChoice = Callable[[Graph, range, float], Sequence[range]]


class Programs:
    """Checks `plan` against the model when it is made, without talking to any rank."""

    def __init__(
        self,
        plan: Plan,
        captures: Captures,
        model: Callable[..., Any],
        sample: Batch,
        rank: int,
        choose_segments: SegmentChoice,
    ) -> None:
        self.plan, self.state, self.stage = plan, captures.state, stage_of(plan, rank)
        self._captures, self._model = captures, model
        self._programs = weakref.WeakKeyDictionary[Capture, Program]()
        self._segments: Sequence[range] = ()
        first, used = plan.stages[0], [set(self.state.first_name.values())]
        self._whole = len(plan.stages) == 1 and first.budget == 1
        if not self._whole or first.start != 0:
            self._base = captures.for_batch(sample).graph
            self._starts = resolve_starts(self._base, [stage.start for stage in plan.stages])
            used = Cutting(self._base, self._starts).state_used
            if self.stage is not None and (budget := plan.stages[self.stage].budget) < 1:
                layers = range(
                    *[*self._starts, len(self._base.layers)][self.stage : self.stage + 2]
                )
                self._segments = choose_segments(self._base, layers, budget)
        self.owners = find_owners(self.state, used)
        self.for_batch(sample)

    def for_batch(self, inputs: Batch) -> tuple[Program, Callable[[], Outline]]:
        if self._whole:
            whole = Program(self.plan, self._model, None, None, {})
            return whole, lambda: self._captures.outline(inputs)
        capture = self._captures.for_batch(inputs)
        if capture not in self._programs:
            self._programs[capture] = self._lay_out(capture.graph, inputs.rows)
        return self._programs[capture], lambda: capture.outline

    def _lay_out(self, graph: Graph, rows: int) -> Program:
        cutting = Cutting(graph, starts_in(graph, self._base, self._starts))
        # One row is one piece, whatever the shares are.
        check_cuts(cutting, [shares_of(stage) if rows > 1 else [1] for stage in self.plan.stages])
        loans = find_loans(self.owners, cutting.state_used)
        if written := graph.written_state & {name for names in loans.values() for name in names}:
            raise PlanError(
                f"In this mode a stage that does not own {min(written)!r} writes to it. Put "
                "the model in the mode that it trains in before you give it to LoftNN."
            )
        if graph.mixes_rows_at is not None:
            warnings.warn(
                f"The model mixes the samples of a batch after layer {graph.mixes_rows_at} "
                f"({graph.layer_name(graph.mixes_rows_at)}). Like BatchNorm, that code sees "
                "one piece of the batch at a time.",
                stacklevel=2,
            )
        code: StageCode | RecomputingCode | None = None
        if self.stage is not None:
            code = cutting.code(self.stage)
            if self._segments:
                runs = (
                    starts_in(graph, self._base, [0, run.start, run.stop]) for run in self._segments
                )
                code = RecomputingCode(cutting, self.stage, [range(*run[1:]) for run in runs])
        return Program(self.plan, self._model, cutting, code, loans)
