"""Plans that return to the ranks of their first stage.

Tied weights then never travel, and neither do local targets. To find such plans, the later blocks
that belong on those ranks are folded into the model's first block. Any planner can cut the shorter
model that results, and each run of folded blocks is then unfolded as one more stage.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loftnn.cluster import Array
from loftnn.plan import Plan, Stage, homes_of
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.costs import BlockCosts, Crossing
from loftnn.planning.pieces import stages_with_data
from loftnn.planning.simulator import first_blocks

Fold = frozenset[int]  # the later blocks that run on the ranks of the first


def folds(problem: Problem, memory_is_tight: bool) -> list[Fold]:
    """The folds that are worth a search.

    One has only the runs between thin cuts that must return, and one all from the first such run.
    """
    cost_model, sizes = problem.cost_model, problem.cost_model.costs.sizes
    if len(problem.ranks) == 1 or (count := cost_model.blocks) < 3 or problem.own_loop:
        return []
    needed = set[int]()
    if costly := [tie for tie in sizes.ties if tie.has_gradient or memory_is_tight]:
        needed |= set(max(costly, key=lambda tie: tie.fixed_bytes).users)
    if problem.local_rows:
        private = itertools.dropwhile(sizes.private.__getitem__, range(1, count))
        needed |= {count - 1, *filter(sizes.private.__getitem__, private)}
    thin, blocks = _thin_cuts(cost_model), set[int]()
    for block in needed - {1}:
        first = max((cut for cut in thin if 1 < cut <= block), default=block)
        blocks |= set(range(first, min((cut for cut in thin if cut > block), default=count)))
    found = [frozenset(blocks), frozenset(range(min(blocks, default=count), count))]
    return list(filter(None, dict.fromkeys(found)))


def _thin_cuts(cost_model: CostModel) -> list[int]:
    """The cuts that carry no more than most do, and that need no equal shares, unless all do."""
    cuts, sizes = list(range(1, cost_model.blocks)), cost_model.value_bytes[0, 0]
    cuts = [cut for cut in cuts if not cost_model.costs.rigid[cut]] or cuts
    usual = np.median(sizes[cuts])
    return [cut for cut in cuts if sizes[cut] <= usual]


def folded(problem: Problem, fold: Fold) -> Problem:
    """The problem for the other blocks, of which the first also has the costs of the fold."""
    model = problem.cost_model
    return replace(
        problem,
        cost_model=CostModel(_folded_costs(model.costs, fold), model.cluster, model.capacities),
    )


def _folded_costs(costs: BlockCosts, fold: Fold) -> BlockCosts:
    kept, gone = [n for n in range(len(costs.starts)) if n not in fold], sorted(fold)

    def joined(values: Array, combine: Any = np.add) -> Array:
        found = values[..., kept]
        found[..., 0] = combine(found[..., 0], combine.reduce(values[..., gone], -1))
        return found

    def moved(crossings: Sequence[Crossing], to_first: bool) -> Iterator[Crossing]:
        """An end in the fold moves to the first block, or else to the last kept one before it."""
        for crossing in crossings:
            ends = (0 if to_first and n in fold else n for n in (crossing.source, *crossing.users))
            source, *users = sorted({bisect.bisect_right(kept, n) - 1 for n in ends})
            if users:
                yield crossing._replace(source=source, users=users)

    sizes = costs.sizes
    working = joined(sizes.working, np.maximum)
    working[:, 0] += sizes.saved[:, gone].sum(1)  # a last stage holds one microbatch at a time
    sizes = replace(
        sizes,
        parameters=joined(sizes.parameters),
        trainable=joined(sizes.trainable),
        largest_trainable=joined(sizes.largest_trainable, np.maximum),
        saved=sizes.saved[:, kept],
        working=working,
        values=list(moved(sizes.values, False)),
        ties=list(moved(sizes.ties, True)),
        recomputable=[sizes.recomputable[n] for n in kept],
        shardable=sizes.shardable[kept],
        linear_values=sizes.linear_values[:, kept],
        private=[sizes.private[n] for n in kept],
    )
    timings = {kind: replace(t, seconds=joined(t.seconds)) for kind, t in costs.timings.items()}
    starts, rigid = [costs.starts[n] for n in kept], [costs.rigid[n] for n in kept]
    return replace(costs, starts=starts, rigid=rigid, sizes=sizes, timings=timings)


def unfolded(plan: Plan, problem: Problem, fold: Fold) -> Plan | None:
    """A plan for the folded problem as one for `problem`, or None if that is not allowed."""
    firsts, starts = first_blocks(plan, problem.cost_model), problem.cost_model.costs.starts
    stages = list[Stage]()
    runs = itertools.groupby(
        range(len(starts)), lambda n: 0 if n in fold else bisect.bisect_right(firsts, n) - 1
    )
    for number, blocks in runs:
        if (stage := plan.stages[number]).shard and any(s.ranks == stage.ranks for s in stages):
            return None
        stages.append(replace(stage, start=starts[next(blocks)]))
    plan = replace(plan, stages=stages)
    return plan if _is_allowed(plan, problem) else None


def returns(plan: Plan) -> bool:
    """Whether some ranks hold several stages."""
    return len(set(homes_of(plan))) < len(plan.stages)


def _is_allowed(plan: Plan, problem: Problem) -> bool:
    """Whether the cuts suit the shares, and all that reads local data stays on its ranks."""
    costs, firsts = problem.cost_model.costs, first_blocks(plan, problem.cost_model)
    with_data = stages_with_data(plan, problem.local_rows)
    changing = with_data if len(problem.local_rows) > 1 else []  # their shares follow each batch
    for number, (before, stage) in enumerate(itertools.pairwise(plan.stages), 1):
        rows = [(1,) if s.shard or len(s.ranks) == 1 else s.shares for s in (before, stage)]
        alike = rows[0] == rows[1] and number - 1 not in changing and number not in changing
        if costs.rigid[firsts[number]] and not alike:
            return False
        private = any(costs.sizes.private[firsts[number] : firsts[number + 1]])
        if private and problem.local_rows and number not in with_data:
            return False
    return True


def moves_targets(plan: Plan, problem: Problem) -> bool:
    """Whether the loss is computed elsewhere than on the ranks with local data."""
    with_data = stages_with_data(plan, problem.local_rows)
    return bool(problem.local_rows) and len(plan.stages) - 1 not in with_data
