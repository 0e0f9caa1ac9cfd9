"""Plans whose last stage returns to the ranks of the first.

Tied weights then never travel, and neither do local targets. To find such plans, the model's last
blocks, its tail, are folded into its first block. Any planner can cut the shorter model that
results, and the tail is then unfolded as one more stage.
"""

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

_HANDOVERS = 6  # the places that are tried for handing on the end of a tail


def tails(problem: Problem, memory_is_tight: bool) -> list[int]:
    """The first block of each tail that is worth a search. Each begins at a thin cut."""
    cost_model, sizes = problem.cost_model, problem.cost_model.costs.sizes
    if len(problem.ranks) == 1 or cost_model.blocks < 3 or problem.own_loop:
        return []
    needed = set()
    if costly := [tie for tie in sizes.ties if tie.has_gradient or memory_is_tight]:
        users = max(costly, key=lambda tie: tie.fixed_bytes).users
        needed |= {min(users), max(users)}
    if problem.local_rows:
        resumed = (
            n for n in range(1, cost_model.blocks) if sizes.private[n] > sizes.private[n - 1]
        )
        needed |= {cost_model.blocks - 1, *itertools.islice(resumed, 1)}
    thin = _thin_cuts(cost_model)
    found = {max((cut for cut in thin if 1 < cut <= block), default=block) for block in needed}
    return sorted(found - {1}, reverse=True)


def _thin_cuts(cost_model: CostModel) -> list[int]:
    """The cuts that carry no more than most do, and that need no equal shares, unless all do."""
    cuts, sizes = list(range(1, cost_model.blocks)), cost_model.value_bytes[0, 0]
    cuts = [cut for cut in cuts if not cost_model.costs.rigid[cut]] or cuts
    usual = np.median(sizes[cuts])
    return [cut for cut in cuts if sizes[cut] <= usual]


def folded(problem: Problem, tail: int) -> Problem:
    """The problem for the blocks before `tail`, of which the first also has the tail's costs."""
    model = problem.cost_model
    return replace(
        problem,
        cost_model=CostModel(_folded_costs(model.costs, tail), model.cluster, model.capacities),
    )


def _folded_costs(costs: BlockCosts, tail: int) -> BlockCosts:
    def fold(values: Array, combine: Any = np.add) -> Array:
        kept = values[..., :tail].copy()
        kept[..., 0] = combine(kept[..., 0], combine.reduce(values[..., tail:], -1))
        return kept

    def moved(crossings: Sequence[Crossing], to: int) -> Iterator[Crossing]:
        for crossing in crossings:
            source, *users = sorted(
                {n if n < tail else to for n in (crossing.source, *crossing.users)}
            )
            if users:
                yield crossing._replace(source=source, users=users)

    sizes = costs.sizes
    working = fold(sizes.working, np.maximum)
    working[:, 0] += sizes.saved[:, tail:].sum(1)  # a last stage holds one microbatch at a time
    sizes = replace(
        sizes,
        parameters=fold(sizes.parameters),
        trainable=fold(sizes.trainable),
        largest_trainable=fold(sizes.largest_trainable, np.maximum),
        saved=sizes.saved[:, :tail],
        working=working,
        values=list(moved(sizes.values, tail - 1)),
        ties=list(moved(sizes.ties, 0)),
        recomputable=sizes.recomputable[:tail],
        shardable=sizes.shardable[:tail],
        linear_values=sizes.linear_values[:, :tail],
        private=sizes.private[:tail],
    )
    timings = {kind: replace(t, seconds=fold(t.seconds)) for kind, t in costs.timings.items()}
    return replace(
        costs, starts=costs.starts[:tail], rigid=costs.rigid[:tail], sizes=sizes, timings=timings
    )


def unfolded(plan: Plan, problem: Problem, tail: int) -> Plan | None:
    """A plan for the folded problem as one for `problem`, or None if that is not allowed."""
    first, start = plan.stages[0], problem.cost_model.costs.starts[tail]
    if len(plan.stages) == 1 or first.shard:
        return None if plan.stages[1:] else plan
    plan = replace(plan, stages=[*plan.stages, replace(first, start=start)])
    return plan if is_allowed(plan, problem) else None


def returns(plan: Plan) -> bool:
    """Whether some ranks hold several stages."""
    return len(set(homes_of(plan))) < len(plan.stages)


def is_allowed(plan: Plan, problem: Problem) -> bool:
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


def handovers(plan: Plan, problem: Problem) -> Iterator[Plan]:
    """Yields a returning plan with the end of its tail handed on to the stage before it again.

    That evens out a tail which is too long, as a decoder is that shares the encoder's embedding.
    """
    *_, before, last = stages = [
        Stage(s.start, s.ranks, s.shares, shard=s.shard) for s in plan.stages
    ]
    if problem.local_rows or before.shard or set(last.ranks) != set(stages[0].ranks):
        return
    starts = problem.cost_model.costs.starts
    later = [starts[cut] for cut in _thin_cuts(problem.cost_model) if starts[cut] > int(last.start)]
    for start in later[:: -max(1, len(later) // _HANDOVERS)]:
        yield Plan([*stages, replace(before, start=start)], plan.num_microbatches)


def moves_targets(plan: Plan, problem: Problem) -> bool:
    """Whether the loss is computed elsewhere than on the ranks with local data."""
    with_data = stages_with_data(plan, problem.local_rows)
    return bool(problem.local_rows) and len(plan.stages) - 1 not in with_data
