"""A cut on a slow link sends fewer bytes, and gives the same gradients."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from models import Task, build
from ranks import on_ranks
from reference import assert_covered, check_step, plan_of, trainer_for
from torch import nn


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.pool = nn.Conv2d(3, 64, 1), middle, nn.AdaptiveAvgPool2d(2)
        self.last = nn.Linear(256, 10)

    def forward(self, x):
        return self.last(self.pool(self.middle(self.first(x))).flatten(1))


class Shifted(nn.Module):
    """Half of its channels are zeros that no ReLU has made, and their gradients count."""

    def forward(self, x):
        y = nn.functional.max_pool2d(x.relu(), 1)
        y[:, ::2].sub_(y[:, ::2].detach().clone())
        return y


class Unseen(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            x.relu_()
        return x


# Each with the part of the plain bytes that may cross, in either direction.
MIDDLES = {
    "a ReLU": (nn.ReLU(), 0.6),
    "a ReLU in place and pooling": (nn.Sequential(nn.ReLU(True), nn.MaxPool2d(1)), 0.6),
    "zeros that have gradients": (Shifted(), 1.0),
    "a ReLU that autograd does not see": (Unseen(), 1.0),
}


def task_with(middle):
    def maker(rows):
        inputs = torch.randn(rows, 3, 8, 8, dtype=torch.float64)
        return Task(Around(copy.deepcopy(middle)), inputs, torch.randint(10, (rows,)))

    return build(maker, 12)


@pytest.mark.parametrize("name", MIDDLES)
def test_the_zeros_of_a_relu_and_their_gradients_stay_behind(name):
    @on_ranks(3)
    def results(rank):
        sent, (middle, most) = [], MIDDLES[name]
        for links in ([], list(itertools.permutations(range(3), 2))):
            task = task_with(middle)
            plan = replace(plan_of(["pool"], [[1, 2], [1]], 2), coded_links=links)
            twin = copy.deepcopy(task.model)
            with trainer_for(task, plan) as trainer:
                with trainer.tracing() as trace:
                    found = check_step(task, trainer, twin)
                sent.append(
                    [sum(t.size_bytes for t in trace.transfers if t[n] == 2) for n in (0, 1)]
                )
        assert all(coded < most * plain for plain, coded in zip(*sent, strict=True)), sent
        return found

    assert_covered(results)
