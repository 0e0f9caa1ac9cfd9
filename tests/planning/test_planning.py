import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import chain, cost_model_of, random_prices

import loftnn
from loftnn import Plan, PlanError, PlanOptions, Stage
from loftnn.comm.codecs import size_ratio
from loftnn.planning import exact
from loftnn.planning.cost_model import Problem
from loftnn.planning.costs import Crossing
from loftnn.planning.estimate import Cuts, Estimator
from loftnn.planning.explain import explained_plan
from loftnn.planning.gains import compression_table
from loftnn.planning.search import find_plan
from loftnn.planning.simulator import Simulator
from loftnn.units import format_seconds

TWO_STAGES = [Stage(0, [0]), Stage(1, [1])]
RATIOS = {
    codec or "exact": [size_ratio(codec, torch.float32, coded) for coded in (False, True)]
    for codec in (None, "bf16", "int8", "int4", "sparse")
}


def simulate(plan, priced, rows, in_flight=None):
    return Simulator(plan, priced, rows).run(in_flight).step_seconds


def test_the_simulator_agrees_with_pencil_and_paper():
    costs = chain([1, 1], [100], [1000, 1000])
    assert simulate(Plan([Stage(0, [0])]), cost_model_of(costs, [0.5]), 4) == pytest.approx(
        48, abs=0.01
    )
    # Forward, 1 s on the link and 2 s of delay, forward and inputs, back again, and backward.
    # The second stage hears of the step's end while the next forward is under way.
    slow = cost_model_of(costs, [1, 1], rates=100, delay=2)
    assert simulate(Plan(TWO_STAGES), slow, 1) == pytest.approx(1 + 3 + 2 + 3 + 2, abs=0.01)
    # The last stage is busy from the first forward on. Its deferred weights hide the drain.
    assert simulate(Plan(TWO_STAGES, 8), cost_model_of(costs, [1, 1]), 8) == pytest.approx(
        25, abs=0.01
    )
    data = Plan([Stage(0, [0, 1])])
    assert simulate(data, cost_model_of(costs, [1, 1], rates=100), 2) == pytest.approx(
        6 + 20, abs=0.01
    )


def test_enough_in_flight_hides_a_long_link():
    priced, plan = cost_model_of(chain([1, 1], [1], [8, 8]), [1, 1], delay=5), Plan(TWO_STAGES, 32)
    assert simulate(plan, priced, 32) < 0.5 * simulate(plan, priced, 32, in_flight=[2, 1])


@pytest.fixture(params=["exact", "ecs"])
def plan_for(request):
    def plan(priced, rows=48, own_loop=False, row_limits=(), **options):
        chosen = PlanOptions(request.param, **options)
        return explained_plan(Problem(priced, rows, chosen, own_loop, row_limits))

    return plan


def test_fast_links_get_replicas_with_shares_by_speed(plan_for):
    plan = plan_for(cost_model_of(chain([0.01] * 6, [1e4] * 5, [1e5] * 6), [1, 3], rates=1e10))
    (stage,) = plan.stages
    assert dict(zip(stage.ranks, stage.shares, strict=True)) == {0: 12, 1: 36}


def test_a_slow_link_gets_the_cut_where_little_crosses_and_replicas_stay_on_one_side(plan_for):
    costs = chain([0.01] * 8, [1e6, 1e6, 1e6, 1e6, 1e3, 1e6, 1e6], [1e7] * 8)
    site = np.array([0, 1, 0, 1])
    plan = plan_for(cost_model_of(costs, [1] * 4, rates=np.where(site[:, None] == site, 1e9, 1e6)))
    assert [stage.start for stage in plan.stages] == [0, 5]
    assert sorted(sorted(stage.ranks) for stage in plan.stages) == [[0, 2], [1, 3]]


def test_a_device_that_would_slow_the_run_is_left_out(plan_for):
    plan = plan_for(cost_model_of(chain([0.01] * 4, [1e6] * 3, [1e7] * 4), [0.2, 1], rates=1e5))
    assert [stage.ranks for stage in plan.stages] == [(1,)]
    assert "Left out: rank 0 (speed 0.2, link 800 kbit/s); with it" in plan.explanation


def test_batch_norm_gets_pieces_that_it_can_learn_from(plan_for):
    costs = chain([0.01] * 6, [1e3] * 5, [1e8] * 6, norm_values=2)
    plan = plan_for(cost_model_of(costs, [1, 1, 1], rates=1e7))
    assert len(plan.stages) == 3 and min(min(stage.shares) for stage in plan.stages) >= 8


def test_more_ranks_than_stages_with_parameters_is_refused_with_the_numbers(plan_for):
    priced = cost_model_of(chain([1] * 4, [1] * 3, [8, 0, 8, 0]), [1, 1, 1])
    with pytest.raises(PlanError, match="3 ranks.*at most 2 stages with parameters"):
        plan_for(priced, parallelism="pipeline", own_loop=True)


def test_the_first_stage_stays_with_the_data_and_the_order_is_explained(plan_for):
    costs = chain([0.01] * 6, [1e3] * 5, [1e7] * 6)
    plan = plan_for(cost_model_of(costs, [1, 1, 0.3], rates=1e6, data=[2]))
    assert plan.stages[0].ranks == (2,) and len(plan.stages) == 3
    for words in (
        "stays with the data",
        "reordered",
        "Bottleneck: computing",
        "One device (rank 2) takes",
        "Data parallelism would move the data",
    ):
        assert words in plan.explanation


def test_limits_on_rows_are_kept(plan_for):
    priced = cost_model_of(chain([0.01] * 6, [1e4] * 5, [1e5] * 6), [1, 3], rates=1e10)
    (stage,) = plan_for(priced, own_loop=True, row_limits=[48, 30], num_microbatches=1).stages
    assert stage.shares == (18, 30)


def test_pairs_on_a_shared_link_take_turns():
    priced = cost_model_of(chain([0.001] * 2, [1e6], [8, 8]), [1] * 4, rates=1e6)
    plan = Plan([Stage(0, [0, 1]), Stage(1, [2, 3])], 4)
    alone = simulate(plan, priced, 8)
    priced.cluster.media[:] = 0
    assert (alone, simulate(plan, priced, 8)) == pytest.approx((5, 16), abs=0.1)


HUNGRY = chain([0.01] * 24, [1e5] * 23, [1e5] * 24, saved_bytes=1e6)


def test_memory_is_met_by_microbatches_if_it_can_be_and_else_by_the_least_recomputation(plan_for):
    def plan(memory, **options):
        found = plan_for(cost_model_of(HUNGRY, [1], memory=memory), **options)
        assert found.predicted_peak_bytes[0] <= memory
        return found

    assert plan(3e8).stages[0].budget == 1 and plan(3e8).num_microbatches >= 6
    tight, looser = (plan(memory, num_microbatches=1) for memory in (4e8, 8e8))
    assert 0 < tight.stages[0].budget < looser.stages[0].budget < 1
    assert looser.predicted_peak_bytes[0] > 0.85 * 8e8
    assert looser.predicted_step_seconds < tight.predicted_step_seconds


def test_the_search_moves_the_cut_to_spare_a_small_device_recomputation(plan_for):
    def cut(memory):
        priced = cost_model_of(HUNGRY, [1, 1], memory=[memory, np.inf])
        return (
            plan_for(priced, own_loop=True, parallelism="pipeline", num_microbatches=4)
            .stages[1]
            .start
        )

    assert cut(1.5e8) < cut(np.inf)


def test_when_nothing_fits_the_error_says_what_is_short_and_what_would_help(plan_for):
    message = r"stage 0 needs [\d.]+ GiB.*device-0.*has 381 MiB.*\nAllow rec.*use 4 microbatches"
    with pytest.raises(PlanError, match=message):
        plan_for(cost_model_of(HUNGRY, [1], memory=4e8), num_microbatches=1, use_ambp=False)
    with pytest.raises(PlanError, match="even with recomputation.*\nGive each device .* more"):
        plan_for(cost_model_of(HUNGRY, [1, 1], memory=4e6))


def test_exact_refuses_a_large_cluster_and_points_to_ecs():
    with pytest.raises(PlanError, match="up to 10 devices.*there are 11.*'ecs'"):
        exact.check_size(11)


def compositions(total, parts):
    for marks in itertools.combinations(range(1, total), parts - 1):
        yield [b - a for a, b in itertools.pairwise((0, *marks, total))]


def every_plan(problem, estimator):
    ranks, blocks = list(problem.ranks), problem.cost_model.blocks
    sizes = range(1, len(ranks) + 1)
    orders = (
        [ranks]
        if problem.own_loop
        else [o for n in sizes for o in itertools.permutations(ranks, n)]
    )
    for order, stages in itertools.product(orders, sizes):
        for widths, lengths in itertools.product(
            compositions(len(order), stages), compositions(blocks, stages)
        ):
            groups = np.split(order, np.cumsum(widths)[:-1])
            for shares in itertools.product(*(compositions(estimator.rows, n) for n in widths)):
                starts = np.cumsum([0, *lengths])
                yield Plan(list(map(Stage, starts, groups, shares)), estimator.microbatches)


@pytest.mark.slow
def test_exact_equals_brute_force_over_cuts_groups_orders_and_shares():
    solvable = 0
    for seed in range(240):
        draw = np.random.default_rng(seed)
        own_loop, rows = bool(seed % 2), int(draw.integers(2, 5))
        priced = random_prices(
            seed, draw.integers(2, 4 + own_loop), draw.integers(2, 6), seed % 3 == 0
        )
        microbatches = int(draw.integers(1, 7))
        problem = Problem(priced, rows * microbatches, own_loop=own_loop)
        estimator = Estimator(problem, Cuts(problem), microbatches, 1, len(problem.ranks))
        best = min(
            map(estimator.estimate_seconds, every_plan(problem, estimator)), default=math.inf
        )
        found = exact.plan_exact(problem, [estimator], hints=[])
        assert (estimator.estimate_seconds(found[0]) if found else math.inf) == pytest.approx(
            best
        ), seed
        solvable += bool(found)
    assert solvable >= 200


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 5), st.booleans(), st.booleans())
@pytest.mark.slow
def test_plans_fit_and_ecs_is_near_exact(seed, count, own_loop, tight):
    priced, seconds = random_prices(seed, count, 9, tight), []
    for planner in ("exact", "ecs"):
        try:
            plan = explained_plan(Problem(priced, 48, PlanOptions(planner), own_loop))
        except PlanError as error:
            assert tight and "No plan fits in memory" in str(error)
            return
        assert plan.predicted_step_seconds == pytest.approx(simulate(plan, priced, 48))
        limits = [capacity.limit_bytes for capacity in priced.capacities]
        assert all(plan.predicted_peak_bytes[rank] <= limits[rank] for rank in range(count))
        if own_loop:
            assert [rank for stage in plan.stages for rank in stage.ranks] == list(range(count))
        seconds.append(plan.predicted_step_seconds)
    assert seconds[1] <= 1.15 * seconds[0]


def test_exact_coding_is_used_only_where_it_shortens_the_step():
    rates = np.array([[1, 1e9, 1e6], [1e9, 1, 1e6], [1e6, 1e6, 1]])

    def planned(codec_seconds):
        costs = chain(
            [0.01] * 6, [1e5] * 5, [1e9] * 6, size_ratios=RATIOS, codec_seconds=codec_seconds
        )
        options = loftnn.PlanOptions(parallelism="pipeline")
        return explained_plan(Problem(cost_model_of(costs, [1, 1, 1], rates), 48, options))

    coded, plain = planned(1e-9), planned(1e-7)
    assert coded.coded_links == ((1, 2), (2, 1)) and plain.coded_links == ()
    assert "Exact coding is used from rank 1 to 2, 2 to 1" in coded.explanation
    assert coded.predicted_step_seconds < 0.9 * plain.predicted_step_seconds


def test_the_table_of_gains_has_each_codec_with_what_limits_it():
    costs = chain([0.01] * 6, [1.5e5] * 5, [1e7] * 6, size_ratios=RATIOS, codec_seconds=1e-9)
    problem = Problem(cost_model_of(costs, [1, 1], 1e6), 48)
    rows = [
        re.split("  +", line)
        for line in compression_table(explained_plan(problem), problem).splitlines()
    ]
    speeds = {row[0]: float(row[2]) for row in rows[1:]}
    assert speeds["Plain bytes"] < speeds["Exact coding"] == 1 < speeds["bf16"] < speeds["int8"]
    assert speeds["int4"] >= speeds["int8"] and speeds["sparse"] > 1.3  # by replicas
    assert rows[2][4].startswith("the link") and rows[5][4].startswith("computing")
    assert rows[2][3] == "0 > 1" and rows[6][3] == "0, 1"
    asked = replace(problem, cost_model=problem.cost_model.with_costs(compression="int8"))
    seconds = explained_plan(asked.with_options(compression="int8")).predicted_step_seconds
    assert rows[4][1] == format_seconds(seconds)


def test_the_planner_compresses_the_slow_link_and_leaves_the_fast_one():
    costs = chain(
        [0.01] * 6, [1e5] * 5, [1e9] * 6, size_ratios=RATIOS, compression="int8", codec_seconds=1e-9
    )
    rates = np.array([[1, 1e9, 1e6], [1e9, 1, 1e6], [1e6, 1e6, 1]])
    options = loftnn.PlanOptions(parallelism="pipeline", compression="int8")
    plan = explained_plan(Problem(cost_model_of(costs, [1, 1, 1], rates), 48, options))
    assert plan.compression == "int8" and plan.compressed_links == ((1, 2), (2, 1))
    assert "int8 compresses from rank 1 to 2, 2 to 1" in plan.explanation
    exact = loftnn.PlanOptions(parallelism="pipeline")
    plain = cost_model_of(chain([0.01] * 6, [1e5] * 5, [1e9] * 6), [1, 1, 1], rates)
    slower = explained_plan(Problem(plain, 48, exact)).predicted_step_seconds
    assert plan.predicted_step_seconds < 0.7 * slower


@pytest.mark.parametrize("planner", ["exact", "ecs"])
def test_the_first_stage_is_the_ranks_with_data_with_their_own_rows(planner):
    costs = chain([0.01] * 6, [1e3] * 5, [1e5] * 6, first_private_cut=3)
    priced = cost_model_of(costs, [10, 0.1, 10, 0.5], rates=1e7)
    plan = explained_plan(
        Problem(priced, 32, loftnn.PlanOptions(planner), local_rows={1: 24, 3: 8})
    )
    shares = dict(zip(plan.stages[0].ranks, plan.stages[0].shares, strict=True))
    assert sorted(shares) == [1, 3] and plan.stages[1].start == 3
    assert abs(shares[3] - sum(shares.values()) / 4) <= 0.5  # in whole rows of a microbatch


@pytest.mark.parametrize("planner", ["exact", "ecs"])
def test_the_planners_shard_a_layer_that_fits_no_device_and_only_then(planner):
    costs = chain([0.01] * 4, [1e3] * 3, [1e6, 1e6, 1e6, 1e8], shardable=True)

    def plan(memory):
        priced = cost_model_of(costs, [1, 1, 1], rates=1e8, memory=memory)
        return explained_plan(Problem(priced, 8, loftnn.PlanOptions(planner)))

    tight = plan(3e8)
    assert tight.stages[-1].shard and len(tight.stages[-1].ranks) == 3
    assert max(tight.predicted_peak_bytes.values()) < 3e8 and "of the features" in tight.explanation
    assert not any(stage.shard for stage in plan(1e9).stages)


def language_model(trainable=True, **options):
    """Its first block has a large table, which its last uses again."""
    tie = Crossing(0, [9], 0, 1e8, trainable)
    return chain([0.001, *[0.01] * 8, 0.02], [1e4] * 9, [1e8, *[1e7] * 8, 0], ties=[tie], **options)


@pytest.mark.parametrize("planner", ["exact", "ecs"])
def test_a_plan_returns_to_its_first_ranks_so_that_a_tied_weight_stays(planner):
    problem = Problem(cost_model_of(language_model(), [1, 1], 1.25e7), 12, PlanOptions(planner))
    plan, alone = explained_plan(problem), find_plan(problem.with_options(parallelism="none"))
    first, middle, last = (stage.ranks for stage in plan.stages)
    assert first == last != middle
    assert plan.predicted_step_seconds < alone.predicted_step_seconds / 1.7
    assert "so that tied weights need not travel" in plan.explanation


@pytest.mark.parametrize("planner", ["exact", "ecs"])
def test_a_decoder_s_embedding_returns_alone_where_the_decoder_cannot(planner):
    seconds, weights = [0.001, *[0.01] * 10, 0.0001, 0.02, 0.02], [1e8, *[1e7] * 10, 0, 6e7, 6e7]
    costs = chain(seconds, [1e3] * 13, weights, ties=[Crossing(0, [11], 0, 1e8, True)])
    cost_model = cost_model_of(costs, [1, 1, 1], 1.25e7, memory=1e9)
    first, *_, lookup, decoder = find_plan(Problem(cost_model, 24, PlanOptions(planner))).stages
    assert (lookup.start, decoder.start) == (11, 12)
    assert lookup.ranks == first.ranks != decoder.ranks


def test_a_frozen_tied_weight_is_no_reason_to_return():
    plan = find_plan(Problem(cost_model_of(language_model(False), [1, 1], 1.25e7), 12))
    assert len(plan.stages) == 2


@pytest.mark.parametrize("limit", [6.5e8, 7e8, 8e8, 1e9])
def test_the_stages_of_a_rank_fit_its_memory_together(limit):
    costs = language_model(saved_bytes=5e6)
    plan = explained_plan(Problem(cost_model_of(costs, [1, 1], 1.25e7, memory=[limit, 1e9]), 12))
    assert plan.predicted_peak_bytes[0] <= limit and plan.predicted_peak_bytes[1] <= 1e9
    assert max(plan.predicted_peak_bytes.values()) > 5e8  # the table, its gradients and its state


def test_local_targets_stay_even_where_moving_them_is_quicker():
    costs = chain([0.01] * 6, [1e3] * 5, [1e5] * 6)
    problem = Problem(cost_model_of(costs, [0.1, 0.1, 1]), 12, local_rows={0: 6, 1: 6})
    assert [set(stage.ranks) for stage in find_plan(problem).stages] == [{0, 1}, {2}, {0, 1}]
