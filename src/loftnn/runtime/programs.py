"""Laying a plan onto the model: which stage owns what, and each rank's code for a batch."""

import bisect
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from loftnn.errors import PlanError
from loftnn.graph.capture import Capture
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.linears import find_linears
from loftnn.graph.nodes import Node
from loftnn.graph.outline import ModelOutline
from loftnn.graph.partition import (
    Partition,
    StageCode,
    check_cuts,
    resolve_starts,
    translate_starts,
)
from loftnn.graph.privacy import raw_layers
from loftnn.graph.state import ModelState
from loftnn.plan import Plan, homes_of, row_shares, shares_of, stages_of
from loftnn.planning.pieces import spans, split, stages_with_data
from loftnn.planning.schedule import Wiring
from loftnn.runtime.ownership import Rows, find_owners
from loftnn.runtime.recompute import RecomputingCode
from loftnn.runtime.tied_weights import Ties, find_ties
from loftnn.runtime.work import Workload
from loftnn.units import format_ranks

# From the name of a weight, to that of its bias and to each rank's output features.
Sharded = Mapping[str, tuple[str | None, Mapping[int, range]]]


@dataclass(frozen=True)
class Program:
    """A plan laid onto one capture of the model. Without a partition, the model runs as it is."""

    plan: Plan
    state: ModelState
    partition: Partition | None = None
    code: Mapping[int, StageCode | RecomputingCode] = field(default_factory=dict)  # of own stages
    ties: Ties = field(default_factory=dict)
    sharded: Sharded = field(default_factory=dict)  # of this rank's stage

    def users(self, name: str) -> list[int]:
        """This rank's stages that use a tensor."""
        if self.partition is None:
            return [0]
        return [stage for stage in self.code if name in self.partition.state_used[stage]]

    @functools.cached_property
    def wiring(self) -> Wiring:
        return Wiring(tuple(self.partition.crossings if self.partition else ()), tuple(self.ties))

    @functools.cached_property
    def scalars_sent(self) -> dict[int, list[Node]]:
        """For each stage, the single numbers that it hands on, such as a term of the loss."""
        found = defaultdict[int, list[Node]](list)
        for (stage, _), nodes in self.partition.crossings.items() if self.partition else ():
            found[stage] += [node for node in nodes if node.shape == ()]
        return found

    @functools.cached_property
    def parameters(self) -> set[Tensor]:
        return set(self.state.weights())


class Programs:
    """Gives this rank's `Program` for each batch. Making one checks the plan against the model.

    `recomputed` has the runs of layers that each of this rank's stages computes again in backward.
    `tied` has the tensors that travel between stages, and `borrowed` those that come to this rank.
    """

    def __init__(
        self, plan: Plan, workload: Workload, rank: int, recomputed: Mapping[int, Sequence[range]]
    ) -> None:
        self.plan, self.workload, self.stages = plan, workload, stages_of(plan, rank)
        self._state, self._recomputed = workload.state, recomputed
        data_ranks, first = list(workload.local_rows), plan.stages[0]
        self._shares = [list(row_shares(stage).values()) for stage in plan.stages]
        self._with_data = stages_with_data(plan, data_ranks)
        for number in self._with_data if len(data_ranks) > 1 else ():
            self._shares[number] = []  # like no other stage's, since they change with each batch
        self._private = bool(data_ranks) and plan.predicted_step_seconds is not None
        if self._private and (first.shard or 0 not in self._with_data):
            raise _leak(f"its first stage is not on exactly {format_ranks(data_ranks)}")
        self._sharded: list[Sharded] = [{} for _ in plan.stages]
        self._programs = weakref.WeakKeyDictionary[Capture, Program]()
        self._whole, used = None, [set(self._state.first_name.values())]
        if len(plan.stages) == 1 and first.budget == 1 and not (first.shard or first.deferred):
            self._whole = Program(plan, self._state)
        if not self._whole or first.start != 0:
            self._base = workload.graph()
            self._starts = resolve_starts(self._base, [stage.start for stage in plan.stages])
            used = Partition(self._base, self._starts).state_used
            self._sharded = [
                self._find_sharded(n, used) if s.shard else {} for n, s in enumerate(plan.stages)
            ]
        self.owners = find_owners(self._state, used)
        self.holders: dict[str, Mapping[int, Rows]] = {
            name: dict.fromkeys(row_shares(plan.stages[n])) for name, n in self.owners.items()
        }
        for sharded in self._sharded:
            for weight, (bias, parts) in sharded.items():
                self.holders.update(dict.fromkeys(filter(None, (weight, bias)), parts))
        self.owned = [name for name, ranks in self.holders.items() if rank in ranks]
        ties = self.for_batch(workload.example)[0].ties
        self.tied = {name for names in ties.values() for name in names}
        self.borrowed = {
            n for (_, user), names in ties.items() if user in self.stages for n in names
        }

    def _find_sharded(self, number: int, used: Sequence[set[str]]) -> Sharded:
        stage, others = self.plan.stages[number], set().union(*used[:number], *used[number + 1 :])
        found = {}
        for weight, (bias, _) in find_linears(self._base).items():
            if weight in used[number] and others.isdisjoint((weight, bias)):
                features = spans(split(len(self._state[weight]), shares_of(stage)))
                found[weight] = bias, dict(zip(stage.ranks, features, strict=True))
        if not found:
            raise PlanError(
                f"Stage {number} has shard=True, but no Linear that can be split: none, or only "
                "those that are tied, have hooks, or lie inside a module that runs whole. Move the "
                "cut, or drop shard=True."
            )
        return found

    def for_batch(self, inputs: Batch) -> tuple[Program, Callable[[], ModelOutline]]:
        """The program, and a function for the outline, which may cost a run of the model."""
        if self._whole:
            return self._whole, lambda: self.workload.captures.outline(inputs)
        capture = self.workload.captures.for_batch(inputs)
        if capture not in self._programs:
            self._programs[capture] = self._lay_out(capture.graph, inputs.rows)
        return self._programs[capture], lambda: capture.outline

    def _lay_out(self, graph: Graph, rows: int) -> Program:
        compiled = not any(self._sharded[stage] for stage in self.stages)  # shards need swaps
        partition = Partition(graph, translate_starts(graph, self._base, self._starts), compiled)
        # One row is one piece, whatever the shares are.
        check_cuts(partition, [shares if rows > 1 else [1] for shares in self._shares])
        for layer in raw_layers(graph) if self._private else ():
            if bisect.bisect_right(partition.starts, layer) - 1 not in self._with_data:
                name = graph.layer_name(layer)
                raise _leak(f"with these inputs, layer {layer} ({name}) reads them")
        linears = find_linears(graph) if any(self._sharded) else {}
        for number, sharded in enumerate(self._sharded):
            for weight in sharded:
                users = [n for n, used in enumerate(partition.state_used) if weight in used]
                if users and (users != [number] or weight not in linears):
                    raise PlanError(
                        f"In this mode the model uses {weight!r} otherwise than in its sharded "
                        "Linear. Keep that layer out of the sharded stage."
                    )
        used = enumerate(partition.state_used)
        borrowed = {name for stage, names in used for name in names if self.owners[name] != stage}
        if written := graph.written_state & borrowed:
            raise PlanError(
                f"In this mode a stage that does not own {min(written)!r} writes to it. Put "
                "the model in the mode that it trains in before you give it to LoftNN."
            )
        code = {stage: self._code(partition, stage) for stage in self.stages}
        ties = find_ties(self.owners, partition.state_used, homes_of(self.plan))
        sharded = self._sharded[self.stages[0]] if self.stages else {}
        return Program(self.plan, self._state, partition, code, ties, sharded)

    def _code(self, partition: Partition, stage: int) -> StageCode | RecomputingCode:
        if not (runs := self._recomputed.get(stage)):
            return partition.code(stage)
        found = (translate_starts(partition.graph, self._base, [0, r.start, r.stop]) for r in runs)
        return RecomputingCode(partition, stage, [range(*run[1:]) for run in found])


def _leak(reason: str) -> PlanError:
    return PlanError(
        f"The planner's plan would move inputs off their device: {reason}. Let this Trainer plan, "
        "with a sample like your batches, or write a Plan by hand, which may move them."
    )
