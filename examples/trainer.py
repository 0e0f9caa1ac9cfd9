"""The shortest way: LoftNN measures, plans and owns the optimizer.

torchrun --nproc_per_node=3 examples/trainer.py
"""

import torch
from torch import nn

import loftnn

torch.manual_seed(0)  # the same batches on every rank
model = nn.Sequential(
    nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)
)


def batch():
    inputs = torch.randn(128, 32)
    return inputs, inputs[:, :4].argmax(1)


with loftnn.Trainer(
    model, nn.CrossEntropyLoss(), lambda named: torch.optim.AdamW(named, lr=3e-3), sample=batch()
) as trainer:
    for _ in range(60):
        loss = trainer.step(*batch())
    inputs, targets = batch()
    accuracy = (trainer.predict(inputs).argmax(1).cpu() == targets).float().mean()
    if loftnn.ProcessConfiguration.from_env().rank == 0:
        print(trainer.plan)
        print(f"loss {loss:.3f}, accuracy {accuracy:.2f}")
