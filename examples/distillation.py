"""Distillation (Hinton et al., 2015). The teacher is a frozen part of the module, and is cut too.

torchrun --nproc_per_node=3 examples/distillation.py
"""

import torch
from torch import nn
from torch.nn import functional

import loftnn


def network(width):
    return nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 10))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = network(512).requires_grad_(False), network(64)

    def forward(self, x):
        return 8 * self.teacher(x), self.student(x)


def loss_fn(outputs, _targets):
    wanted, got = (logits.log_softmax(1) for logits in outputs)
    return functional.kl_div(got, wanted, reduction="batchmean", log_target=True)


def adamw(named):
    return torch.optim.AdamW(named, lr=1e-2)


torch.manual_seed(0)  # the same batches on every rank
model = Pair()

with loftnn.Trainer(model, loss_fn, adamw, sample=(torch.randn(128, 32), None)) as trainer:
    for _ in range(60):
        loss = trainer.step(torch.randn(128, 32))
    weights = trainer.state_dict()  # the student's are those that begin with "student."
    if loftnn.ProcessConfiguration.from_env().rank == 0:
        print(f"loss {loss:.3f}")
