"""What sparse sums hold back is never lost to a checkpoint or to a failed step."""

import copy

import pytest
import torch
from models import Task, build
from ranks import on_ranks
from reference import backward, plan_of, trainer_for
from torch import nn

import loftnn
from loftnn.engine import residuals, training_state
from loftnn.state.transfer import parts_of


def wide(rows):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 64))
    return Task(model, torch.randn(rows, 256, dtype=torch.float64), torch.randint(64, (rows,)))


def sparse_trainer(task, replicas):
    return trainer_for(task, plan_of([], [[1] * replicas], 1), compression="sparse")


def total_held_back(trainer, name):
    own = residuals.by_name(trainer._engine).get(name, torch.zeros(()))
    with trainer._engine.job.call("adding up") as call:
        return sum(
            torch.tensor(found, dtype=torch.float64) for found in call.exchange(own.tolist())
        )


def test_a_resumed_run_is_the_unbroken_one_and_fewer_replicas_get_all_that_is_held_back(tmp_path):
    @on_ranks(3)
    def _(rank):
        task = build(wide, 120)
        twin = copy.deepcopy(task.model)
        backward(task, twin)
        with sparse_trainer(task, 3) as trainer:
            trainer.step(task.inputs, task.targets)
            sent, held = task.model[0].weight.grad, total_held_back(trainer, "0.weight")
            assert held.norm() > 0.3 * sent.norm()
            torch.testing.assert_close(sent + held, twin[0].weight.grad)
            trainer.save(tmp_path)
            losses = [trainer.step(task.inputs, task.targets) for _ in range(3)]
        with sparse_trainer(task := build(wide, 120), 3) as trainer:
            trainer.step(task.inputs * 2, task.targets)
            trainer.load(tmp_path)
            assert [trainer.step(task.inputs, task.targets) for _ in range(3)] == losses
        with sparse_trainer(build(wide, 120), 2) as trainer:
            trainer.load(tmp_path)
            torch.testing.assert_close(total_held_back(trainer, "0.weight"), held)
        with trainer_for(build(wide, 120), plan_of([], [[1, 1]], 1)) as trainer:
            with pytest.warns(match="had held back. They are dropped"):
                trainer.load(tmp_path)
            assert trainer.step(task.inputs, task.targets) == pytest.approx(losses[0])
        assert loftnn.read_weights(tmp_path).keys() == twin.state_dict().keys()


def test_a_failed_step_changes_no_residual_and_a_new_plan_keeps_them():
    @on_ranks(2)
    def _(rank):
        with sparse_trainer(task := build(wide, 120), 2) as trainer:
            trainer.step(task.inputs, task.targets)
            held = total_held_back(trainer, "0.weight")
            with pytest.raises((IndexError, loftnn.errors.RankFailedError)):
                trainer.step(task.inputs, task.targets.index_fill(0, torch.tensor(119), 99))
            assert torch.equal(total_held_back(trainer, "0.weight"), held)
            engine = trainer._engine
            training_state.copy_into(
                snapshot := training_state.Snapshot(engine.budget.store()), engine
            )
            plan, parts = plan_of([], [[1, 2]], 2), parts_of(engine.model.holders)
            training_state.restore(engine, plan, snapshot.store, parts, snapshot.header)
            assert held.any() and torch.equal(total_held_back(trainer, "0.weight"), held)
