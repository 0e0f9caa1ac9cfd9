"""From costs to the plan: a planner proposes, and the simulator decides."""

from dataclasses import replace

import numpy as np

from loftnn.errors import PlanError
from loftnn.plan import Plan, PlanOptions
from loftnn.planning.ecs import Layout, plan_ecs, plan_layouts
from loftnn.planning.estimate import Estimator, Problem
from loftnn.planning.pieces import rows_for_norm
from loftnn.planning.simulator import Simulator

_MICROBATCH_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# BatchNorm runs on two values for each channel, but learns little from so few.
_GOOD_NORM_VALUES = 16
_SLACKS = (1.0, 1.5, 2.0, 3.0)


def find_plan(problem: Problem, options: PlanOptions) -> Plan:
    costs, count = problem.prices.costs, len(problem.prices.cluster.members)
    fixed: dict[str, Layout] = {
        "none": ((0,),),
        "data": (tuple(range(count)),),
        "pipeline": tuple((rank,) for rank in range(count)),
    }
    good_rows = rows_for_norm(costs.norm_values, _GOOD_NORM_VALUES)
    for least_rows in dict.fromkeys((good_rows, costs.least_rows)):
        most = max(1, problem.rows // least_rows)
        counts = [n for n in _MICROBATCH_COUNTS if n <= most]
        if problem.num_microbatches:
            counts = [problem.num_microbatches]
        cuts = np.arange(1, problem.prices.blocks)
        estimators = [Estimator(problem, n, least_rows, cuts) for n in counts]
        if options.parallelism in fixed:
            finalists = plan_layouts([fixed[options.parallelism]], estimators)
        else:
            finalists = plan_ecs(problem, estimators)
        if finalists:
            priced = (_priced(plan, problem) for plan in finalists)
            return min(priced, key=lambda plan: plan.predicted_step_seconds or 0.0)
    raise PlanError(_why_not(problem, options))


def _priced(plan: Plan, problem: Problem) -> Plan:
    """With its step time, and the fewest in flight that come within 1% of the best time."""
    simulator = Simulator(plan, problem.prices, problem.rows)
    choices = dict.fromkeys(tuple(simulator.in_flight(slack)) for slack in _SLACKS)
    seconds = {choice: simulator.run(choice).step_seconds for choice in choices}
    chosen = next(choice for choice in choices if seconds[choice] <= 1.01 * min(seconds.values()))
    stages = [replace(s, in_flight=count) for s, count in zip(plan.stages, chosen, strict=True)]
    return Plan(stages, plan.num_microbatches, predicted_step_seconds=seconds[chosen])


def _why_not(problem: Problem, options: PlanOptions) -> str:
    costs, count = problem.prices.costs, len(problem.prices.cluster.members)
    rows = -(-problem.rows // (problem.num_microbatches or 1))
    holders = (
        sum(size > 0 for size in costs.trainable_bytes) if problem.keep_ranks else len(costs.starts)
    )
    facts = f"the model can be cut into at most {holders} stages"
    facts += " with parameters" if problem.keep_ranks else ""
    facts += f", a microbatch has {rows} samples, and each rank of a stage needs {costs.least_rows}"
    remedies = "Use fewer ranks or larger microbatches"
    if problem.row_limits:
        facts += f", within the batch_size_limits {list(problem.row_limits)}"
        remedies += ", or raise the limits so that those of a stage add up to a microbatch"
    return f"No {options.parallelism} plan fits {count} ranks: {facts}. {remedies}."
