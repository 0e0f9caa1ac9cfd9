"""Training under a memory limit."""

import copy

import models
import pytest
import torch
from models import build
from ranks import on_ranks
from reference import check_step, plan_of, trainer_for
from torch import nn

import loftnn
from loftnn.process_memory import held_bytes


@pytest.mark.slow
def test_a_memory_limit_leads_to_recomputation_or_to_a_refusal():
    @on_ranks(1)
    def _(rank):
        layers = [nn.Linear(6, 256), *(nn.Tanh() for _ in range(60)), nn.Linear(256, 10)]
        task = models.Task(nn.Sequential(*layers), torch.randn(8192, 6), torch.randint(10, (8192,)))
        twin, limit = copy.deepcopy(task.model), held_bytes(torch.device("cpu")) + (400 << 20)
        with pytest.raises(loftnn.PlanError, match=r"No plan fits.*\nAllow recomputation"):
            trainer_for(task, loftnn.PlanOptions("ecs", 1, limit, use_ambp=False))
        trainer = trainer_for(task, loftnn.PlanOptions("ecs", 1, f"{limit >> 20} MiB"))
        assert trainer.plan.stages[0].budget < 1 and trainer.plan.predicted_peak_bytes[0] <= limit
        check_step(task, trainer, twin, rtol=1e-4, atol=1e-6)


def test_a_rank_that_is_over_its_limit_under_a_hand_written_plan_says_so():
    @on_ranks(1, LOFTNN_MEMORY_LIMIT="10 MiB")
    def _(rank):
        with pytest.warns(UserWarning, match="over its limit of 10 MiB"):
            trainer_for(build(models.mlp), plan_of([], [[1]], 1))
