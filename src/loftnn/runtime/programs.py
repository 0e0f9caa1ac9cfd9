"""Laying a plan onto the model: which stage owns what, and each rank's code for a batch."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loftnn.errors import PlanError
from loftnn.graph.capture import Capture, Captures, Outline
from loftnn.graph.cutting import Cutting, StageCode, check_cuts, resolve_starts, starts_in
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.linears import find_linears
from loftnn.graph.privacy import last_raw_layer
from loftnn.plan import Plan, row_shares, shares_of, stage_of
from loftnn.planning.pieces import spans, split, stays_in_place
from loftnn.runtime.recompute import RecomputingCode
from loftnn.runtime.shards import Sharded
from loftnn.runtime.stage_runner import Program
from loftnn.runtime.tied_weights import find_loans
from loftnn.state.placement import find_owners
from loftnn.state.transfer import Holders
from loftnn.units import format_ranks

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
        data_ranks: Sequence[int] = (),
    ) -> None:
        self._shares = [list(row_shares(stage).values()) for stage in plan.stages]
        if len(data_ranks) > 1 and stays_in_place(plan, data_ranks):
            self._shares[0] = []  # like no other stage's, since they change with each batch
        self._private = bool(data_ranks) and plan.predicted_step_seconds is not None
        if self._private and (plan.stages[0].shard or not stays_in_place(plan, data_ranks)):
            raise _leak(f"its first stage is not on exactly {format_ranks(data_ranks)}")
        self.sharded: list[Sharded] = [{} for _ in plan.stages]
        self.plan, self.state, self.stage = plan, captures.state, stage_of(plan, rank)
        self._captures, self._model = captures, model
        self._programs = weakref.WeakKeyDictionary[Capture, Program]()
        self._segments: Sequence[range] = ()
        first, used = plan.stages[0], [set(self.state.first_name.values())]
        self._whole = (
            len(plan.stages) == 1 and first.budget == 1 and not (first.shard or first.deferred)
        )
        if not self._whole or first.start != 0:
            self._base = captures.for_batch(sample).graph
            self._starts = resolve_starts(self._base, [stage.start for stage in plan.stages])
            used = Cutting(self._base, self._starts).state_used
            if self.stage is not None and (budget := plan.stages[self.stage].budget) < 1:
                layers = range(
                    *[*self._starts, len(self._base.layers)][self.stage : self.stage + 2]
                )
                self._segments = choose_segments(self._base, layers, budget)
                if not self._segments:
                    warnings.warn(
                        f"Stage {self.stage} has a budget of {budget:g}, but recomputes nothing: "
                        "its layers keep no activations, or have hooks or Python state.",
                        stacklevel=2,
                    )
            self.sharded = [
                self._find_sharded(n, used) if s.shard else {} for n, s in enumerate(plan.stages)
            ]
        self.owners = find_owners(self.state, used)
        self.for_batch(sample)

    def holders(self) -> Holders:
        found: dict[str, Mapping[int, range | None]] = {
            name: dict.fromkeys(row_shares(self.plan.stages[stage]))
            for name, stage in self.owners.items()
        }
        for sharded in self.sharded:
            for weight, (bias, parts) in sharded.items():
                found.update(dict.fromkeys(filter(None, (weight, bias)), parts))
        return found

    def _find_sharded(self, number: int, used: Sequence[set[str]]) -> Sharded:
        stage, others = self.plan.stages[number], set().union(*used[:number], *used[number + 1 :])
        found = {
            weight: (
                bias,
                dict(
                    zip(
                        stage.ranks,
                        spans(split(len(self.state[weight]), shares_of(stage))),
                        strict=True,
                    )
                ),
            )
            for weight, (bias, _) in find_linears(self._base).items()
            if weight in used[number] and others.isdisjoint((weight, bias))
        }
        if not found:
            raise PlanError(
                f"Stage {number} has shard=True, but no Linear that can be split: none, or only "
                "those that are tied, have hooks, or lie inside a module that runs whole. Move the "
                "cut, or drop shard=True."
            )
        return found

    def for_batch(self, inputs: Batch) -> tuple[Program, Callable[[], Outline]]:
        if self._whole:
            whole = Program(self.plan, self._model, None, None, {}, {})
            return whole, lambda: self._captures.outline(inputs)
        capture = self._captures.for_batch(inputs)
        if capture not in self._programs:
            self._programs[capture] = self._lay_out(capture.graph, inputs.rows)
        return self._programs[capture], lambda: capture.outline

    def _lay_out(self, graph: Graph, rows: int) -> Program:
        cutting = Cutting(graph, starts_in(graph, self._base, self._starts))
        # One row is one piece, whatever the shares are.
        check_cuts(cutting, [shares if rows > 1 else [1] for shares in self._shares])
        if (
            self._private
            and len(cutting.starts) > 1
            and (last := last_raw_layer(graph)) >= cutting.starts[1]
        ):
            raise _leak(f"with these inputs, layer {last} ({graph.layer_name(last)}) reads them")
        linears = find_linears(graph) if any(self.sharded) else {}
        for number, sharded in enumerate(self.sharded):
            for weight in sharded:
                users = [n for n, used in enumerate(cutting.state_used) if weight in used]
                if users and (users != [number] or weight not in linears):
                    raise PlanError(
                        f"In this mode the model uses {weight!r} otherwise than in its sharded "
                        "Linear. Keep that layer out of the sharded stage."
                    )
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
        return Program(
            self.plan,
            self._model,
            cutting,
            code,
            loans,
            {} if self.stage is None else self.sharded[self.stage],
        )


def _leak(reason: str) -> PlanError:
    return PlanError(
        f"The planner's plan would move inputs off their device: {reason}. Let this Trainer plan, "
        "with a sample like your batches, or write a Plan by hand, which may move them."
    )
