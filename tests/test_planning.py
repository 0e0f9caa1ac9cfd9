import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import chain, prices

from loftnn import Plan, PlanError, PlanOptions, Stage
from loftnn.planning.estimate import Problem
from loftnn.planning.search import find_plan
from loftnn.planning.simulator import Simulator

TWO_STAGES = [Stage(0, [0]), Stage(1, [1])]


def simulate(plan, priced, rows, in_flight=None):
    return Simulator(plan, priced, rows).run(in_flight).step_seconds


def test_the_simulator_agrees_with_pencil_and_paper():
    costs = chain([1, 1], [100], [1000, 1000])
    assert simulate(Plan([Stage(0, [0])]), prices(costs, [0.5]), 4) == pytest.approx(48, abs=0.01)
    # Forward, 1 s on the link and 2 s of delay, forward and inputs, back again, and backward.
    slow = prices(costs, [1, 1], rates=100, delay=2)
    assert simulate(Plan(TWO_STAGES), slow, 1) == pytest.approx(1 + 3 + 2 + 3 + 2, abs=0.01)
    # The last stage is busy from the first forward on. Its deferred weights hide the drain.
    assert simulate(Plan(TWO_STAGES, 8), prices(costs, [1, 1]), 8) == pytest.approx(25, abs=0.01)
    data = Plan([Stage(0, [0, 1])])
    assert simulate(data, prices(costs, [1, 1], rates=100), 2) == pytest.approx(6 + 20, abs=0.01)


def test_enough_in_flight_hides_a_long_link():
    priced, plan = prices(chain([1, 1], [1], [8, 8]), [1, 1], delay=5), Plan(TWO_STAGES, 32)
    assert simulate(plan, priced, 32) < 0.5 * simulate(plan, priced, 32, in_flight=[2, 1])


def plan_for(priced, rows=48, parallelism="hybrid", **options):
    return find_plan(Problem(priced, rows, **options), PlanOptions(parallelism=parallelism))


def test_fast_links_get_replicas_with_shares_by_speed():
    plan = plan_for(prices(chain([0.01] * 6, [1e4] * 5, [1e5] * 6), [1, 3], rates=1e10))
    (stage,) = plan.stages
    assert dict(zip(stage.ranks, stage.shares, strict=True)) == {0: 12, 1: 36}


def test_a_slow_link_gets_the_cut_where_little_crosses_and_replicas_stay_on_one_side():
    costs = chain([0.01] * 8, [1e6, 1e6, 1e6, 1e6, 1e3, 1e6, 1e6], [1e7] * 8)
    site = np.array([0, 1, 0, 1])
    plan = plan_for(prices(costs, [1] * 4, rates=np.where(site[:, None] == site, 1e9, 1e6)))
    assert [stage.start for stage in plan.stages] == [0, 5]
    assert sorted(sorted(stage.ranks) for stage in plan.stages) == [[0, 2], [1, 3]]


def test_a_device_that_would_slow_the_run_is_left_out():
    plan = plan_for(prices(chain([0.01] * 4, [1e6] * 3, [1e7] * 4), [0.2, 1], rates=1e5))
    assert [stage.ranks for stage in plan.stages] == [(1,)]


def test_batch_norm_gets_pieces_that_it_can_learn_from():
    costs = chain([0.01] * 6, [1e3] * 5, [1e8] * 6, norm_values=2)
    plan = plan_for(prices(costs, [1, 1, 1], rates=1e7))
    assert len(plan.stages) == 3 and min(min(stage.shares) for stage in plan.stages) >= 8


def test_more_ranks_than_stages_with_parameters_is_refused_with_the_numbers():
    priced = prices(chain([1] * 4, [1] * 3, [8, 0, 8, 0]), [1, 1, 1])
    with pytest.raises(PlanError, match="3 ranks.*at most 2 stages with parameters"):
        plan_for(priced, parallelism="pipeline", keep_ranks=True)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 5), st.booleans())
def test_plans_are_valid_and_no_slower_than_the_plain_choices(seed, count, keep_ranks):
    draw = np.random.default_rng(seed)
    costs = chain(
        draw.uniform(1e-3, 1e-2, 9), 10 ** draw.uniform(3, 6, 8), 10 ** draw.uniform(4, 7, 9)
    )
    priced = prices(
        costs, draw.uniform(0.2, 1, count), rates=10 ** draw.uniform(6, 9, (count, count))
    )
    plan = plan_for(priced, keep_ranks=keep_ranks)
    assert plan.predicted_step_seconds == pytest.approx(simulate(plan, priced, 48))
    if keep_ranks:
        assert [rank for stage in plan.stages for rank in stage.ranks] == list(range(count))
    for plain in ("data", "pipeline") if keep_ranks else ("none", "data", "pipeline"):
        other = plan_for(priced, parallelism=plain, keep_ranks=keep_ranks)
        assert plan.predicted_step_seconds <= 1.1 * other.predicted_step_seconds
