"""Budgets change what is kept, and nothing else."""

import copy
import itertools
import warnings

import models
import pytest
import torch
from models import Task, build
from oddities import BODIES, WHOLE, Three, plain
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_training,
    owned,
    plan_of,
    trainer_for,
    wrapper_for,
)
from tiers import slow
from torch import nn

from loftnn import Plan, Stage
from loftnn.measure import blocks


def noisy_gpt2(rows):
    task = models.gpt2(rows)
    for module in task.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    return task


def around(body, middle=lambda: None):
    def maker(rows):
        task = models.mlp(rows)
        task.model = Three(body, middle())
        return task

    return maker


def counts_in_place(model, x):
    model.b.num_batches_tracked.add_(1)
    return model.c(model.b(model.a(x) * model.b.num_batches_tracked.double()).sin())


MAKERS = {
    "dropout and ties": noisy_gpt2,
    "batch norm": models.narrow_resnet,
    "skips": models.unet,
    "a counting buffer": around(counts_in_place, lambda: nn.BatchNorm1d(6)),
    "Python state": around(plain, WHOLE["Python state"]),
    "a branch on data": around(plain, WHOLE["a data-dependent branch"]),
    "a write to the input": around(BODIES["a write to the input"]),
    "a write between two readers": around(BODIES["a write between two readers"]),
}
LARGE = ("dropout and ties", "batch norm", "skips")


@pytest.mark.parametrize("name", [slow(name) if name in LARGE else name for name in MAKERS])
def test_recomputation_gives_the_same_gradients_and_buffers(name):
    @on_ranks(2)
    def _(rank):
        def train(budget):
            task = build(MAKERS[name])
            starts = ["c"] if isinstance(task.model, Three) else [13]
            with trainer_for(task, plan_of(starts, [[1], [1]], 2, budget)) as trainer:
                loss = trainer.step(task.inputs, task.targets)
                return loss, {name: p.grad for name, p in owned(trainer)}, trainer.state_dict()

        expected = train(1.0)
        for budget in (0.5, 0.0) if name != "batch norm" else (0.2,):
            torch.testing.assert_close(train(budget), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("width", [384, 512])  # a square weight's transpose has its shape
def test_replicas_that_recompute_large_matrices_get_one_process_s_gradients(width):
    def large(rows):
        sizes = itertools.pairwise([8, 384, width, 384, width, 384, 10])
        model = nn.Sequential(*(m for pair in sizes for m in (nn.Linear(*pair), nn.Tanh())))
        return Task(model, torch.randn(rows, 8, dtype=torch.float64), torch.randint(10, (rows,)))

    @on_ranks(3)
    def results(rank):
        check_training(build(large, 12), plan_of([], [[1, 1, 1]], 2, budget=0.0))
        return check_training(build(large, 12), plan_of([2], [[1], [1, 1]], 3, budget=0.0))

    assert_covered(results)


def test_batch_norm_is_updated_once_for_each_piece_and_alike_on_replicas():
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.Tanh(), nn.Linear(1, 2)).double()
        inputs = torch.tensor([[-1.0], [1], [9], [11]] * 2, dtype=torch.float64)
        task = Task(model, inputs, torch.arange(8) % 2)
        trainer = trainer_for(task, plan_of([], [[1, 1]], 2, budget=0.0))
        trainer.step(task.inputs, task.targets)
        state = trainer.state_dict()
        assert state["0.num_batches_tracked"] == 2
        assert state["0.running_mean"].item() == model[0].running_mean.item() == (0 + 7.5) / 2


def test_a_stage_inside_one_block_is_told_why_it_recomputes_nothing():
    @on_ranks(2)
    def _(rank):
        blocks.MOST_BLOCKS = 2
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))).double()
        task = Task(model, torch.randn(8, 4, dtype=torch.float64), torch.arange(8) % 4)
        stages = [Stage(0, [0]), Stage(1, [1], budget=0), Stage(2, [0])]
        with warnings.catch_warnings(record=True) as caught:
            trainer_for(task, Plan(stages)).close()
        told = [str(w.message) for w in caught if "recomputes nothing" in str(w.message)]
        assert len(told) == rank and all("inside one block" in text for text in told)


def test_a_lower_budget_keeps_fewer_activations():
    @on_ranks(2)
    def results(rank):
        task, kept = build(models.gpt), []
        twin, net = copy.deepcopy(task.model), wrapper_for(task, [], [[1, 1]], 1)
        for budget in (1.0, 0.6, 0.0):
            net.prepare_schedule([], [], [{0: 4, 1: 4}], [budget])
            net.zero_grad()
            sizes = []
            count = lambda tensor, sizes=sizes: sizes.append(tensor.nbytes) or tensor  # noqa: E731
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                net(task.inputs, task.targets)
            kept.append(sum(sizes))
        assert kept[2] < 0.25 * kept[0] < kept[1] < 0.75 * kept[0]
        backward(task, twin)
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)
