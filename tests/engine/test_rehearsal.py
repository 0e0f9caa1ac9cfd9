"""Trying a plan beside one device, when the prediction is too close to call."""

import copy
import time

import models
import pytest
import torch
from ranks import on_ranks
from reference import TOLERANCE, backward, sgd, trainer_for

import loftnn
from loftnn.engine import planner, rehearsal
from loftnn.planning.cost_model import Problem
from loftnn.runtime.executor import Executor


@pytest.mark.parametrize("ranks_used", [1, 2])
def test_the_plan_that_is_measured_to_be_quicker_wins_and_the_trial_leaves_no_trace(ranks_used):
    @on_ranks(2)
    def _(rank):
        solve, run, losses = planner.solve, Executor.run, []

        def on_both_ranks(problem: Problem, state):
            kind = {"hybrid": "pipeline"}.get(problem.options.parallelism, "none")
            return solve(problem.with_options(parallelism=kind), state)

        def slow_unless_wanted(executor, work):
            time.sleep(0.4 * (len(executor.plan.stages) != ranks_used))
            return run(executor, work)

        planner.solve, Executor.run, rehearsal._CLOSE = on_both_ranks, slow_unless_wanted, 1e9
        task = models.build(models.tied)
        twin, loss_fn, generator = copy.deepcopy(task.model), task.loss_fn, torch.get_rng_state()
        expected = backward(task, twin)
        sgd(twin.parameters()).step()
        task.loss_fn = lambda *values: losses.append(1) or loss_fn(*values)
        with trainer_for(task, loftnn.PlanOptions()) as trainer:
            assert len(trainer.plan.stages) == ranks_used
            assert "Measured on stand-in weights" in trainer.plan.explanation
            assert not losses and torch.equal(generator, torch.get_rng_state())
            assert trainer.step(task.inputs, task.targets) == pytest.approx(expected, rel=1e-9)
            torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()), **TOLERANCE)
