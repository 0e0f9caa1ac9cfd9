"""The optimizer that a Trainer builds."""

import copy

import models
import torch
from models import build
from reference import trainer_for

import loftnn


def test_adam_is_fused_with_the_same_weights_and_the_model_comes_back_contiguous():
    task = build(models.unet)
    twin = copy.deepcopy(task.model)
    reference = torch.optim.AdamW(twin.parameters())
    plan = loftnn.Plan([loftnn.Stage(0, [0])], 2, channels_last=True)
    with trainer_for(task, plan, torch.optim.AdamW) as trainer:
        assert trainer.optimizer.param_groups[0]["fused"]
        assert not task.model.middle[0].weight.is_contiguous()
        for _ in range(3):
            saved = copy.deepcopy(reference.state_dict()["state"])  # its tensors are contiguous
            trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": saved})
            trainer.step(task.inputs, task.targets)
            reference.zero_grad()
            task.loss_fn(twin(task.inputs), task.targets).backward()
            reference.step()
        state = trainer.state_dict()
    torch.testing.assert_close(state, dict(twin.state_dict()), check_stride=True)
    assert all(parameter.is_contiguous() for parameter in task.model.parameters())
    with trainer_for(task, None, lambda named: torch.optim.AdamW(named, foreach=False)) as trainer:
        assert not trainer.optimizer.param_groups[0]["fused"]
