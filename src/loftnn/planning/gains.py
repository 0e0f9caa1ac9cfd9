"""What each kind of compression would gain."""

from dataclasses import replace
from typing import get_args

from loftnn.plan import Compression, Plan
from loftnn.planning.ambp import MemoryFitter
from loftnn.planning.compression import with_compression
from loftnn.planning.cost_model import Problem
from loftnn.planning.explain import bottleneck
from loftnn.planning.search import find_plan, preference, seconds_of
from loftnn.planning.simulator import Simulator
from loftnn.units import format_seconds, format_table


def compression_table(plan: Plan, problem: Problem) -> str:
    """A step's time and its bottleneck under each compression. `plan` is the one for `problem`."""
    costs = problem.cost_model
    plain = replace(problem, cost_model=costs.with_costs(size_ratios={}, compression=None))
    problems = {"Plain bytes": plain.with_options(compression=None)}
    for codec in (None, *get_args(Compression)):
        varied = replace(problem, cost_model=costs.with_costs(compression=codec))
        problems[codec or "Exact coding"] = varied.with_options(compression=codec)
    plans = {
        name: plan if name == (plan.compression or "Exact coding") else _best(plan, varied)
        for name, varied in problems.items()
    }
    rows, exact_seconds = [], seconds_of(plans["Exact coding"])
    for name, found in plans.items():
        if found is None:
            rows.append([name, "does not fit", "", ""])
            continue
        varied, seconds = problems[name], seconds_of(found)
        limit = bottleneck(found, varied, Simulator(found, varied.cost_model, varied.rows).run())
        rows.append([name, format_seconds(seconds), f"{exact_seconds / seconds:.2f}", limit])
    return format_table(["Compression", "A step", "Speed", "Bottleneck"], rows)


def _best(known: Plan, problem: Problem) -> Plan | None:
    """The better of a quick search and the stages that a thorough one has found before."""
    stages = [replace(stage, in_flight=None, deferred=None, budget=1.0) for stage in known.stages]
    fitter = MemoryFitter(Plan(stages, known.num_microbatches), problem)
    found = (fitter.best(), find_plan(problem, quick=True))
    plans = (MemoryFitter(plan, problem).tuned(plan) for plan in found if plan)
    return min((with_compression(p, problem) for p in plans), key=preference(problem), default=None)
