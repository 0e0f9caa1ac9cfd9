"""`DataParallel`, against one process."""

import copy

import models
import pytest
import torch
from models import build
from ranks import on_ranks
from reference import (
    ALGORITHMS,
    TOLERANCE,
    assert_covered,
    assert_same_gradients,
    backward,
    check_training,
)
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import loftnn
from loftnn.errors import InputError

from_env = loftnn.ProcessConfiguration.from_env


def own_backward(task, net, rows):
    task.loss_fn(net(task.inputs[rows]), task.targets[rows]).backward()


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 4, sparse=True, dtype=torch.float64)
        self.narrow, self.wide = nn.Linear(4, 4), nn.Linear(4, 3, dtype=torch.float64)
        self.frozen = nn.Linear(4, 4, dtype=torch.float64).requires_grad_(False)
        self.unused, self.rare = nn.Linear(2, 2), nn.Parameter(torch.ones(3, dtype=torch.float64))

    def forward(self, ids, scale):
        x = self.wide(self.narrow(self.frozen(self.table(ids)).float()).double()) * scale
        if (ids == 0).any():
            x = x + (ids == 0)[:, None] * self.rare
        return {"logits": [x], "count": len(ids), "nothing": None}


def test_each_algorithm_takes_sparse_unused_frozen_and_mixed_parameters_and_unequal_batches():
    @on_ranks(3)
    def results(rank):
        found, ids = [], torch.arange(9)
        for algorithm in ALGORITHMS:
            torch.manual_seed(0)
            twin, model = Assorted(), Assorted()
            model.load_state_dict(twin.state_dict()) if rank == 0 else None
            net = loftnn.DataParallel(model, from_env(), all_reduce=algorithm)
            for sizes in ([6, 2, 1], [6, 2, 1], [1, 1, 2], [3, 0, 3]):
                net.zero_grad(), twin.zero_grad()
                net(ids, scale=1.0) if rank == 1 else None  # no backward follows, so it is no batch
                if rank == 2:  # nor is one whose backward gives no parameter a gradient
                    scale = torch.ones((), requires_grad=True)
                    torch.autograd.grad(net(ids, scale=scale)["logits"][0].sum(), scale)
                own = ids[: sum(sizes)].split(sizes)[rank]
                net(own, scale=2.0)["logits"][0].square().mean().backward()
                twin(ids[: sum(sizes)], 2.0)["logits"][0].square().mean().backward()
                found.append(assert_same_gradients(net.named_parameters(), twin, rtol=0, atol=1e-5))
            assert model.table.weight.grad.is_sparse and model.unused.weight.grad is None
        return found

    for step in zip(*results, strict=True):
        assert_covered(step)


def test_it_works_under_autocast_and_with_the_zero_optimizer():
    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        twin = copy.deepcopy(task.model)
        net = loftnn.DataParallel(task.model, from_env())
        ours = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, lr=0.01)
        theirs = torch.optim.Adam(twin.parameters(), lr=0.01)
        for _ in range(3):
            ours.zero_grad(), theirs.zero_grad()
            own_backward(task, net, slice(rank, None, 2))
            backward(task, twin)
            ours.step(), theirs.step()
        torch.testing.assert_close(net.state_dict(), dict(twin.state_dict()), **TOLERANCE)
        with pytest.raises(InputError, match="cannot run inside join"), net.join():
            ours.step()
        task.inputs, twin = task.inputs.float(), twin.float()
        net = loftnn.DataParallel(copy.deepcopy(twin), from_env())
        net.zero_grad(), twin.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            own_backward(task, net, slice(rank, None, 2))
            backward(task, twin)
        assert_same_gradients(net.named_parameters(), twin, rtol=0.05, atol=0.005)


@pytest.mark.parametrize("algorithm", ["auto", "backend"])
def test_ranks_run_out_of_data_at_different_times_and_stay_one_model(algorithm):
    @on_ranks(3)
    def states(rank):
        task = build(models.mlp, 6)
        twin = copy.deepcopy(task.model)
        net = loftnn.DataParallel(task.model, from_env(), all_reduce=algorithm)
        ours, theirs = (torch.optim.Adam(model.parameters(), 0.01) for model in (net, twin))
        for batches in ([2, 3, 0], [1, 1, 1], [3, 1, 2]):
            with net.join():
                for _ in range(batches[rank]):
                    ours.zero_grad()
                    own_backward(task, net, slice(rank, None, 3))
                    net.clip_grad_norm_(0.1)
                    ours.step()
            for step in range(max(batches)):
                rows = [row for row in range(6) if batches[row % 3] > step]
                theirs.zero_grad()
                backward(task, twin, task.inputs[rows], task.targets[rows])
                nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
                theirs.step()
            torch.testing.assert_close(net.state_dict(), dict(twin.state_dict()), **TOLERANCE)
        return net.state_dict()

    torch.testing.assert_close(states, [states[0]] * 3, rtol=0, atol=0)


def test_join_hands_over_gradients_and_refuses_what_would_part_the_replicas():
    @on_ranks(2)
    def gradients(rank):
        net = loftnn.DataParallel(nn.Linear(1, 1), from_env())
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

        def epoch(batches):
            with net.join():
                for _ in range(batches):
                    net(torch.ones(1, 1)).sum().backward()
                    optimizer.step(), scheduler.step()

        epoch(1 + rank)
        found = net.module.weight.grad.item()
        with pytest.raises(InputError, match="different learning rates"):
            epoch(2)
        with pytest.raises(InputError, match="only one wrapper"), net.join(), net.join():
            pass
        return found

    assert gradients == [2, 2]


def test_replicated_stages_take_each_algorithm():
    @on_ranks(5)
    def results(rank):
        stages = [loftnn.Stage(0, [0, 2, 4], [3, 1, 2]), loftnn.Stage("blocks.1", [3, 1])]
        plans = (loftnn.Plan(stages, 2, algorithm) for algorithm in ALGORITHMS[1:])
        return [check_training(build(models.tied, 12), plan) for plan in plans]

    for found in zip(*results, strict=True):
        assert_covered(found)
    with pytest.raises(loftnn.PlanError, match="'backend' cannot compress"):
        loftnn.Plan([loftnn.Stage(0, [0])], all_reduce="backend", compression="int8")


def test_without_a_configuration_it_takes_the_environment_s():
    net = loftnn.DataParallel(model := torch.nn.Linear(2, 1))
    net(torch.ones(3, 2)).sum().backward()
    net.cleanup()
    assert model.weight.grad.tolist() == [[3, 3]]
