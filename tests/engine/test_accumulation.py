"""What a fine-tuning script does around a step: accumulating, norms and schedules."""

import copy
import os
import signal

import models
import pytest
import torch
import unbroken
from ranks import on_ranks
from reference import (
    TOLERANCE,
    assert_covered,
    assert_same_gradients,
    check_training,
    owned,
    plan_of,
    sgd,
    trainer_for,
)
from tiers import slow
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau

import loftnn
from loftnn.errors import InputError


def ragged_batches(seed):
    """Of other lengths and rows, and with unlike numbers of targets that count."""
    torch.manual_seed(seed)
    batches = [models.tokens(rows, length) for rows, length in ((5, 8), (1, 3), (4, 6))]
    for _, targets in batches:
        targets[torch.rand(targets.shape) < 0.3] = -100
    return batches


def as_one_batch(twin, batches, reduction="mean"):
    twin.zero_grad()
    logits = torch.cat([twin(inputs).flatten(0, 1) for inputs, _ in batches])
    targets = torch.cat([targets.flatten() for _, targets in batches])
    (loss := functional.cross_entropy(logits, targets, reduction=reduction)).backward()
    return loss.item(), torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()]).item()


@pytest.mark.parametrize(
    ("plan", "reduction"),
    [
        (plan_of([2], [[2, 1], [1]], 2), "mean"),
        slow(plan_of([2], [[1], [1, 2]], 1), "sum"),
        slow(plan_of([], [[1]], 1), "mean"),
    ],
)
def test_accumulated_batches_of_any_shape_count_as_one(plan, reduction):
    @on_ranks(3)
    def results(rank):
        task = models.build(models.tied)
        twin = copy.deepcopy(task.model)
        task.loss_fn = lambda x, y: functional.cross_entropy(x.mT, y, reduction=reduction)
        trainer = trainer_for(task, plan)
        assert trainer.grad_norm is None
        for step in range(2):
            *earlier, last = batches = ragged_batches(step)
            expected = as_one_batch(twin, batches, reduction)
            for inputs, targets in earlier:
                trainer.accumulate(inputs, targets)
                inputs.zero_()  # as a loader may
                trainer.evaluate(*last)
            found = trainer.step(*last), trainer.grad_norm
            torch.testing.assert_close(found, expected, **TOLERANCE)
            result = assert_same_gradients(owned(trainer), twin)
            sgd(twin.parameters()).step()
        assert trainer.steps == 2
        return result

    assert_covered(results)


def test_ranks_with_local_data_may_accumulate_unlike_numbers_of_batches():
    @on_ranks(3)
    def _(rank):
        task, (first, second, _) = models.build(models.tied), ragged_batches(0)
        twin, other = copy.deepcopy(task.model), tuple(x[:2] for x in ragged_batches(1)[0])
        trainer = loftnn.Trainer(
            task.model,
            task.loss_fn,
            sgd,
            sample=[first, other, None][rank],
            plan=plan_of([2], [[1, 1], [1]], 2),
            data="local",
            max_grad_norm=0.01,
        )
        if rank == 2:
            return trainer.follow()
        if rank == 0:
            trainer.accumulate(*first)
        found = trainer.step(*[second, other][rank]), trainer.grad_norm
        torch.testing.assert_close(found, as_one_batch(twin, [first, second, other]), **TOLERANCE)


def test_a_step_that_fails_in_a_later_batch_leaves_no_trace():
    task = models.build(models.mlp)
    task.model.insert(1, torch.nn.BatchNorm1d(8).double())
    with trainer_for(task, None) as trainer:
        before = trainer.state_dict()
        trainer.accumulate(task.inputs, task.targets)
        with pytest.raises(IndexError):
            trainer.step(task.inputs, task.targets + 10)
        torch.testing.assert_close(trainer.state_dict(), before, rtol=0, atol=0)
        trainer.step(task.inputs, task.targets)
        assert trainer.state_dict()["1.num_batches_tracked"] == 1


@pytest.mark.parametrize("count", [torch.tensor(21), slow(21)], ids=["tensor", "number"])
def test_a_hugging_face_loss_is_divided_once_by_the_items_that_it_is_given(count):
    @on_ranks(3)
    def results(rank):
        task = models.build(models.llama)
        task.inputs |= {"labels": task.targets, "num_items_in_batch": count}
        task.loss_fn = lambda outputs, _: outputs.loss
        twin = copy.deepcopy(task.model)
        (expected := twin(**task.inputs).loss).backward()
        trainer = trainer_for(task, plan_of([14], [[1], [1, 3]], 2))
        assert trainer.step(task.inputs, task.targets) == pytest.approx(expected.item(), 1e-5)
        return assert_same_gradients(owned(trainer), twin, rtol=1e-4, atol=1e-6)

    assert_covered(results)


def test_a_divisor_of_whole_weights_times_the_rows_still_counts_samples():
    task = models.build(models.mlp)
    task.targets = torch.randn(8, 10).double(), torch.rand(10).double()
    task.loss_fn = lambda x, y: ((x - y[0]) ** 2 * y[1]).sum() / (y[1].sum() * len(x))
    check_training(task, plan_of([], [[1]], 2))


def test_ranks_that_accumulate_unlike_numbers_of_shared_batches_are_told():
    @on_ranks(2)
    def _(rank):
        trainer = trainer_for(task := models.build(models.mlp), plan_of([], [[1, 1]], 1))
        if rank:
            trainer.accumulate(task.inputs, task.targets)
        with pytest.raises(InputError, match="with those accumulated"):
            trainer.step(task.inputs, task.targets)


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, patience=1, factor=0.5)


METRICS = [3.0, 2.0, 2.5, 2.4, 2.3, 1.0, 1.5, 1.2]


def plain_rates():
    built = unbroken.optimizer(unbroken.new_model().named_parameters())
    schedule = plateau(built)
    return [schedule.step(metric) or built.param_groups[0]["lr"] for metric in METRICS]


@pytest.mark.faults
def test_the_validation_loss_drives_a_plateau_across_a_checkpoint_and_a_kill(tmp_path):
    @on_ranks(3, dying=[1])
    def _(rank):
        options = {"scheduler": plateau, "scheduler_interval": "manual"}
        trainer = unbroken.new_trainer(unbroken.pipeline(3), recovery=loftnn.Recovery(), **options)
        rates, scheduler = [], trainer.scheduler
        for step, metric in enumerate(METRICS):
            if (rank, step) == (1, 7):
                os.kill(os.getpid(), signal.SIGKILL)
            trainer.accumulate(*unbroken.batch(step))
            trainer.step(*unbroken.batch(step))
            if step == 3:
                trainer.save(tmp_path)
                trainer.step_scheduler(-1.0)
                trainer.load(tmp_path)
            trainer.step_scheduler(metric)
            rates.append(trainer.optimizer.param_groups[0]["lr"])
        assert trainer.ranks == [0, 2] and trainer.scheduler is scheduler and scheduler.best == 1
        assert rates == plain_rates() and len(set(rates)) == 3


def test_a_scheduler_that_the_script_cannot_drive_is_named():
    task = models.build(models.mlp)
    with (
        trainer_for(task, None, scheduler=plateau) as trainer,
        pytest.raises(InputError, match="scheduler_interval"),
    ):
        trainer.step_scheduler(1.0)
    with (
        trainer_for(task, None, scheduler=plateau, scheduler_interval="manual") as trainer,
        pytest.raises(InputError, match="validation loss"),
    ):
        trainer.step_scheduler()
    with pytest.raises(InputError, match="needs scheduler="):
        trainer_for(task, None, scheduler_interval="manual")
