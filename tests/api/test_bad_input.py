"""A bad plan or batch is an error on every rank, which says what would work."""

import copy

import models
import pytest
from models import build
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    plan_of,
    prepare,
    trainer_for,
)
from unbroken import new_trainer

import loftnn
from loftnn import Recovery
from loftnn.errors import InputError
from loftnn.net.link import Link


def test_a_bad_plan_is_an_error_on_every_rank_before_any_transfer():
    @on_ranks(3)
    def results(rank):
        task, sends, send = build(models.gpt), [], Link.send
        twin = copy.deepcopy(task.model)
        config = loftnn.HybridPipelineConfiguration("ecs", 2, task.inputs[:4], task.loss_fn)
        net = loftnn.HybridPipelineParallel(
            task.model, loftnn.ProcessConfiguration.from_env(), config
        )
        Link.send = lambda *args: sends.append(1) or send(*args)
        one_each = [{0: 4}, {1: 4}, {2: 4}]
        for arguments, message in [
            (([5, 25], [1, 2], one_each), "no layer 25.*from 1 to 24"),
            (([9, 5], [1, 2], one_each), "layer 9, layer 5.*rising split points from 1 to 24"),
            (([-1, 5], [1, 2], one_each), "whole number of 0 or more, not -1"),
            ((["block.1", 20], [1, 2], one_each), "no module 'block.1'. Did you mean 'blocks.1'"),
            (([1, 2, 3], [1, 2, 3], one_each), "4 stages.*3 ranks. Give at most 2"),
            (([5], [3], one_each[:2]), "rising ranks from 1 to 2"),
            (([5], [2], one_each[:2]), r"that stage has the ranks \[0, 1\]"),
            (([5], [2], [{0: 4, 1: 0}, {2: 4}]), "Rank 1 has a share of 0.*leave it out"),
            (([5, 9], [1, 2], one_each, [1.0]), "budgets has 1 entries"),
            (([5, 9], [1, 2], one_each, [1.0, 2, 0]), "budget of 2.*from 0 to 1"),
        ]:
            with pytest.raises(loftnn.PlanError, match=message):
                net.prepare_schedule(*arguments)
        with pytest.raises(InputError, match="differ in the plan"):
            prepare(net, [5 + rank], [[1, 1], [1]])
        assert not sends
        prepare(net, [5], [[1, 1], [1]])
        net(task.inputs, task.targets)
        backward(task, twin)
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_bad_batches_and_losses_say_what_would_work():
    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        losses = [task.loss_fn]
        task.loss_fn = lambda outputs, targets: losses[-1](outputs, targets)
        trainer = trainer_for(task, plan_of([2], [[1], [1]], 2))
        for inputs, targets, message in [
            (task.inputs.numpy(), task.targets, "ndarray without a tensor"),
            (task.inputs[:0], task.targets[:0], "batch is empty"),
            (task.inputs, task.targets[:5], "8 rows, but no target tensor has"),
            (task.inputs.clone().requires_grad_(), task.targets, "requires a gradient"),
            (task.inputs[:, :5], task.targets, "cannot be multiplied.*\n.*takes these inputs"),
        ]:
            with pytest.raises(loftnn.LoftError, match=message):
                trainer.step(inputs, targets)
        for loss_fn, message in [
            (lambda o, _: o.mean(1), r"returned shape \[4\]"),
            (lambda o, _: o.mean().detach(), "no trainable parameter"),
            (lambda o, _: o.mean() + task.model[0].weight.sum(), "another stage holds"),
        ]:
            losses.append(loss_fn)
            with pytest.raises(InputError, match=message):
                trainer.step(task.inputs, task.targets)
        assert trainer.steps == 0
        trainer.close()
        with pytest.raises(loftnn.LoftError, match="closed"):
            trainer.step(task.inputs, task.targets)


def test_a_plan_for_more_ranks_than_there_are_is_refused():
    @on_ranks(2)
    def _(rank):
        with pytest.raises(loftnn.PlanError, match="uses rank 2.*ranks 0 to 1"):
            trainer_for(build(models.mlp), plan_of([2, 4], [[1]] * 3, 2))


def test_bad_options_say_what_would_work():
    for make, message in [
        (lambda: Recovery(0), "snapshot_every must be a whole number of 1"),
        (lambda: new_trainer(recovery=True), "must be a loftnn.Recovery"),
    ]:
        with pytest.raises(loftnn.LoftError, match=message):
            make()
