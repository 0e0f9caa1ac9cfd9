"""The planners keep to what the split check has found, and price a gathered loss."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import chain, cost_model_of, random_prices

from loftnn.plan import Plan, PlanOptions, Stage
from loftnn.planning.ambp import MemoryFitter
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.explain import explained_plan
from loftnn.planning.restrictions import Restrictions, Splits
from loftnn.planning.search import find_plan
from loftnn.planning.simulator import simulated_seconds

COUPLED = Restrictions(coupled="It is computed once.")


def restricted(model, known, output_bytes=0.0):
    sizes = replace(model.costs.sizes, output_per_row=output_bytes)
    costs = replace(model.costs, restrictions=known, sizes=sizes)
    return CostModel(costs, model.cluster, model.capacities)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("planner", ["exact", "ecs"])
def test_no_plan_splits_what_must_stay_whole(seed, planner):
    names = [("microbatches",), ("replicas",), ("microbatches", "replicas"), ("coupled",)][seed % 4]
    known = Restrictions(**dict.fromkeys(names, "It would differ."))
    model = restricted(random_prices(seed, 3, 6), known)
    plan = explained_plan(Problem(model, 12, PlanOptions(planner)))
    assert not known.objections(Splits.of(plan))
    assert known.coupled or "It would differ.\nIf the batch could be split" in plan.explanation


def test_a_gathered_loss_costs_a_forward_pass_unless_all_microbatches_are_in_flight():
    free = cost_model_of(chain([0.01] * 4, [0.0] * 3, [0.0] * 4), [1.0])
    plain, coupled = (Problem(model, 8) for model in (free, restricted(free, COUPLED)))
    twice, once = (Plan([Stage(0, [0], in_flight=count)], 4) for count in (1, 4))
    assert simulated_seconds(once, coupled) == pytest.approx(simulated_seconds(once, plain))
    ratio = simulated_seconds(twice, coupled) / simulated_seconds(twice, plain)
    assert ratio == pytest.approx(4 / 3, abs=0.01)


def test_gathered_outputs_cost_their_bytes_on_the_link_and_in_memory():
    free = cost_model_of(chain([0.01] * 4, [0.0] * 3, [0.0] * 4), [1.0, 1.0], rates=1e6)
    plan = Plan([Stage(0, [0, 1])])
    plain, coupled = (Problem(restricted(free, r, 1e5), 8) for r in (Restrictions(), COUPLED))
    extra = simulated_seconds(plan, coupled) - simulated_seconds(plan, plain)
    assert extra == pytest.approx(2 * 4 * 1e5 / 1e6)
    peaks = [MemoryFitter(plan, problem).peak_bytes()[0] for problem in (plain, coupled)]
    assert peaks[1] - peaks[0] == 4 * 8 * 1e5


@pytest.mark.parametrize(("memory", "second_pass"), [(np.inf, False), (3e7, True)])
def test_the_planner_takes_a_second_pass_only_for_want_of_memory(memory, second_pass):
    costs = chain([0.01] * 4, [10.0] * 3, [1e6] * 4, saved_bytes=1e6)
    model = restricted(cost_model_of(costs, [1.0, 1.0], rates=1e6, memory=memory), COUPLED)
    problem = Problem(model, 32, PlanOptions(num_microbatches=8, use_ambp=False))
    assert find_plan(problem) is not None
    assert (
        "That takes a second forward pass" in explained_plan(problem).explanation
    ) == second_pass
