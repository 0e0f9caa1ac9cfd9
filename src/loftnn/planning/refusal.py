"""When no plan fits: what is short, and what would help."""

import math
from dataclasses import replace

from loftnn.plan import Plan, ranks_of, stages_of
from loftnn.planning.ambp import MemoryFitter
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.search import find_plan
from loftnn.units import format_bytes


def why_nothing_fits(problem: Problem) -> str:
    """The error message for a problem without a plan: what is short, and what would help."""
    if not find_plan(_with_more_memory(problem, math.inf), quick=True):
        return _too_many_ranks(problem)
    # The least memory that all would have to gain shows which stage is short.
    too_little, enough = 0.0, float(1 << 24)
    while not (plan := find_plan(_with_more_memory(problem, enough), quick=True)):
        too_little, enough = enough, 4 * enough
    for _ in range(5):
        middle = (too_little + enough) / 2
        if smaller := find_plan(_with_more_memory(problem, middle), quick=True):
            plan, enough = smaller, middle
        else:
            too_little = middle
    return f"{_shortage(plan, problem)}\n{_remedies(problem, enough)}"


def _with_more_memory(problem: Problem, extra_bytes: float) -> Problem:
    cost_model = problem.cost_model
    capacities = [
        replace(c, limit_bytes=c.limit_bytes + extra_bytes) for c in cost_model.capacities
    ]
    return replace(problem, cost_model=CostModel(cost_model.costs, cost_model.cluster, capacities))


def _shortage(plan: Plan, problem: Problem) -> str:
    peaks, capacities = MemoryFitter(plan, problem).peak_bytes(), problem.cost_model.capacities
    rank = max(ranks_of(plan), key=lambda rank: peaks[rank] / capacities[rank].limit_bytes)
    capacity = capacities[rank]
    name = problem.cost_model.cluster.members[rank].name
    stages = " and ".join(f"stage {number}" for number in stages_of(plan, rank))
    verb = "need" if " and " in stages else "needs"
    can_recompute = problem.options.use_ambp and any(problem.cost_model.costs.sizes.recomputable)
    return (
        f"No plan fits in memory. In the smallest, {stages} {verb} "
        f"{format_bytes(peaks[rank])} and a margin of 4% on {name} "
        f"(rank {rank}), which has {format_bytes(capacity.limit_bytes)}"
        f"{', even with recomputation' if can_recompute else ''}. "
        f"The process itself takes {format_bytes(capacity.base_bytes)} of that."
    )


def _remedies(problem: Problem, extra_bytes: float) -> str:
    options, remedies = problem.options, []

    def helps(**changes: object) -> bool:
        return find_plan(problem.with_options(**changes), quick=True) is not None

    if not options.use_ambp and helps(use_ambp=True):
        remedies.append("allow recomputation (use_ambp=True)")
    if options.parallelism != "hybrid" and helps(parallelism="hybrid"):
        remedies.append("allow hybrid plans")
    if given := options.num_microbatches:
        counts = (
            min(given << doublings, problem.rows)
            for doublings in range(1, problem.rows.bit_length() + 1)
        )
        if count := next(
            (n for n in dict.fromkeys(counts) if n > given and helps(num_microbatches=n)), None
        ):
            remedies.append(f"use {count} microbatches")
    remedies.append(f"give each device {format_bytes(extra_bytes)} more")
    text = ", ".join(remedies)
    if problem.local_rows:
        costs = problem.cost_model.costs
        layers = [*costs.starts, len(costs.layer_names)][costs.sizes.first_private_cut]
        text += f" (with data='local', each rank with data keeps the first {layers} layers)"
    capacities = problem.cost_model.capacities
    if all(capacities[rank].available_bytes > 0 for rank in problem.first_stage_ranks):
        text += ", or add a device"  # which cannot help if the process alone is too large
    return f"{text[0].upper()}{text[1:]}."


def _too_many_ranks(problem: Problem) -> str:
    costs, options = problem.cost_model.costs, problem.options
    rows = -(-problem.rows // (options.num_microbatches or 1))
    stages = f"{len(costs.starts)} stages"
    if problem.own_loop:
        stages = f"{int((costs.sizes.trainable > 0).sum())} stages with parameters"
    facts = (
        f"the model can be cut into at most {stages}, a microbatch has {rows} samples, and each "
        f"rank of a stage needs {costs.least_rows}"
    )
    remedies = "Use fewer ranks or larger microbatches"
    if problem.row_limits:
        facts += f", within the batch_size_limits {list(problem.row_limits)}"
        remedies += ", or raise the limits so that those of a stage add up to a microbatch"
    if problem.local_rows:
        facts += f"; with data='local' the samples have {dict(problem.local_rows)} rows by rank"
        remedies = "Use no more microbatches than the smallest sample has rows, and a hybrid plan"
    elif len(problem.first_stage_ranks) < len(problem.ranks):
        facts += "; the first stage must be on the devices marked data"
        remedies += ", or allow hybrid plans"
    return f"No {options.parallelism} plan fits {len(problem.ranks)} ranks: {facts}. {remedies}."
