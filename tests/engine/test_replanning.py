"""A plan follows the speed of the ranks."""

import time

import pytest
import unbroken
from ranks import on_ranks
from unbroken import assert_unbroken, by_hand, new_trainer, train

import loftnn
from loftnn.engine import drift
from loftnn.engine.planner import Planner


def shares(trainer):
    (stage,) = trainer.plan.stages
    return dict(zip(stage.ranks, stage.shares, strict=True))


def slowable_trainer(slowness):
    def work(_module, _inputs, outputs):
        end = time.thread_time() + slowness[0] * 1e-3 * len(outputs)
        while time.thread_time() < end:
            pass

    drift._WINDOW_SECONDS, drift._FIRST_PAUSE = 0.2, 0
    model = unbroken.new_model()
    for layer in (model[1], model[4], model[6]):
        layer.register_forward_hook(work)
    return new_trainer(loftnn.PlanOptions(parallelism="data", num_microbatches=1), model)


@pytest.mark.slow
def test_a_load_that_passes_with_the_measuring_changes_no_plan():
    @on_ranks(2)
    def _(rank):
        slowness, readings, measure = [1], [], Planner.measure_again

        def first_under_load(planner):
            slowness[0] = 8 if rank and not readings else 1
            readings.append(measure(planner))
            return readings[-1]

        Planner.measure_again, drift._LONGEST_PAUSE = first_under_load, 0
        with slowable_trainer(slowness) as trainer:
            before = shares(trainer)
            while not readings and trainer.steps < 300:
                train(trainer, trainer.steps + 1)
            assert readings[0] and shares(trainer) == before


@pytest.mark.slow
def test_a_rank_that_was_measured_too_slow_gets_its_share_though_the_step_is_as_predicted():
    @on_ranks(2)
    def _(rank):
        drift._PREDICTABLE_SECONDS, drift._LONGEST_PAUSE = 0, 10**6
        with slowable_trainer(slowness := [30 if rank else 6]) as trainer:
            assert shares(trainer)[1] <= 3
            slowness[0] = 6
            train(trainer, 12)
            assert shares(trainer)[1] > 3


@pytest.mark.slow
def test_a_slowed_rank_leads_to_a_new_plan_and_the_same_weights():
    @on_ranks(2)
    def _(rank):
        with slowable_trainer(slowness := [1]) as trainer:
            optimizer = trainer.optimizer
            losses = train(trainer, 20, lambda step: by_hand(optimizer, step))
            slow = max((0, 1), key=lambda rank: shares(trainer)[rank])
            slowness[0] = 6 if rank == slow else 1
            while shares(trainer)[slow] > 4 and trainer.steps < 300:
                losses |= train(trainer, trainer.steps + 1, lambda step: by_hand(optimizer, step))
            assert shares(trainer)[slow] <= 4 and trainer.optimizer is optimizer
            losses |= train(trainer, trainer.steps + 2, lambda step: by_hand(optimizer, step))
            assert_unbroken(trainer, losses, by_hand=by_hand)
