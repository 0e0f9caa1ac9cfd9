"""What makes a step quicker changes no result."""

import os
from dataclasses import replace

import models
import pytest
import torch
from launching import CLUSTERS
from models import Task, build
from ranks import on_ranks
from reference import assert_covered, check_training, plan_of, trainer_for
from tiers import slow
from torch import nn

import loftnn
from loftnn.host import usable_cores

LAN = loftnn.Cluster.load(CLUSTERS / "lan.toml")


@pytest.mark.parametrize(("maker", "cut"), [(models.unet, "middle"), slow(models.gpt, "blocks.1")])
def test_deferring_every_weight_gradient_in_channels_last_gives_the_same_gradients(maker, cut):
    @on_ranks(3)
    def results(rank):
        task = build(maker, 12)
        if maker is models.unet:
            task.loss_fn = lambda y, t: nn.functional.cross_entropy(
                y.view(len(y), 5, -1), t.flatten(1)
            )
        stages = [replace(stage, deferred=4) for stage in plan_of([cut], [[1], [1, 2]], 4).stages]
        return check_training(task, loftnn.Plan(stages, 4, channels_last=True))

    assert_covered(results)


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Tanh()
        self.prototypes = nn.Parameter(torch.randn(10, 8))

    def forward(self, x):
        hidden, weight = self.first(x), nn.functional.normalize(self.prototypes)
        return nn.functional.linear(self.second(hidden), weight)


def test_a_weight_that_an_earlier_stage_computed_gets_its_gradient_at_once():
    @on_ranks(2)
    def results(rank):
        task = build(lambda rows: replace(models.mlp(rows), model=Prototypes()))
        return check_training(task, plan_of([1], [[1], [1]], 2))

    assert_covered(results)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 3), nn.Linear(144, 10)

    def forward(self, x):
        return self.head(self.convolution(x).view(x.shape[0], -1))


def test_channels_last_is_planned_only_where_model_and_optimizer_allow_it():
    class Own(torch.optim.SGD):
        pass

    def planned(model, optimizer=None):
        sample = (torch.randn(4, 3, 8, 8), torch.zeros(4))
        return loftnn.make_plan(model, sample, LAN, optimizer=optimizer).channels_last

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    assert planned(model) and model[0].weight.is_contiguous()
    assert not planned(model, Own) and not planned(Viewing())
    task = build(lambda rows: Task(Viewing(), *models.images(rows, 8)))
    with pytest.raises(loftnn.PlanError, match="channels-last.*reshape"):
        trainer_for(task, loftnn.Plan([loftnn.Stage(0, [0])], channels_last=True))


def test_ranks_that_share_a_host_share_its_cores():
    @on_ranks(2)
    def threads(rank):
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(len(usable_cores()))
        loftnn.DataParallel(nn.Linear(1, 1), loftnn.ProcessConfiguration.from_env())
        return torch.get_num_threads()

    assert threads == [max(1, len(usable_cores()) // 2)] * 2


@pytest.mark.parametrize("deferred", [0, 3])
def test_gradients_that_are_added_in_place_reach_replicas_and_leave_out_padding(deferred):
    @on_ranks(3)
    def results(rank):
        torch.manual_seed(0)
        table, wide = nn.Embedding(50, 400, padding_idx=3), nn.Linear(400, 400)
        head = nn.Linear(400, 50, bias=False)
        head.weight = nn.init.normal_(table.weight, std=0.05)
        model = nn.Sequential(table, wide, nn.Tanh(), nn.Linear(400, 400), wide, nn.Tanh(), head)
        task = models.Task(model.double(), *models.tokens(12), models.next_character_loss)
        assert (task.inputs == 3).any()
        stages = [
            loftnn.Stage(start, ranks, deferred=deferred)
            for start, ranks in [(0, [0, 1]), (3, [2]), (4, [0, 1])]
        ]
        return check_training(task, loftnn.Plan(stages, 3))

    assert_covered(results)
