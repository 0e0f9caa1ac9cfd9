"""What each kind of compression would gain."""

import contextlib
from dataclasses import replace
from typing import get_args

from loftnn.errors import PlanError
from loftnn.plan import Compression, Plan
from loftnn.planning.cost_model import Problem
from loftnn.planning.explain import bottleneck, explained_plan, stages_in_brief
from loftnn.planning.search import seconds_of
from loftnn.planning.simulator import Simulator
from loftnn.units import format_seconds, format_table

_EXACT = "Exact coding"


def compression_table(plan: Plan, problem: Problem) -> str:
    """The best plan under each compression, and its bottleneck. `plan` is the one for `problem`."""
    costs = problem.cost_model
    plain = replace(problem, cost_model=costs.with_costs(size_ratios={}, compression=None))
    problems = {"Plain bytes": plain.with_options(compression=None)}
    for codec in (None, *get_args(Compression)):
        varied = replace(problem, cost_model=costs.with_costs(compression=codec))
        problems[codec or _EXACT] = varied.with_options(compression=codec)
    plans = {plan.compression or _EXACT: plan}
    for name in problems.keys() - plans.keys():
        with contextlib.suppress(PlanError):
            plans[name] = explained_plan(problems[name])
    rows, exact_seconds = [], seconds_of(plans.get(_EXACT))
    for name, varied in problems.items():
        if (found := plans.get(name)) is None:
            rows.append([name, "does not fit", "", "", ""])
            continue
        seconds, stages = seconds_of(found), stages_in_brief(found)
        limit = bottleneck(found, varied, Simulator(found, varied.cost_model, varied.rows).run())
        rows.append(
            [name, format_seconds(seconds), f"{exact_seconds / seconds:.2f}", stages, limit]
        )
    return format_table(["Compression", "A step", "Over exact", "Ranks", "Bottleneck"], rows)
