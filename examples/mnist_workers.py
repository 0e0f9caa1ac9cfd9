"""One driver with the data, and four workers with the model. Two of them share the first layer.

torchrun --nproc_per_node=5 examples/mnist_workers.py [--data FOLDER]
"""

import argparse
from pathlib import Path

import torch
from digits import load_digits
from torch import nn

import loftnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path)
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
)
plan = loftnn.Plan(
    [loftnn.Stage(0, [1, 2], shard=True), loftnn.Stage(3, [3]), loftnn.Stage(5, [4])],
    num_microbatches=2,
)
sample = None
if loftnn.ProcessConfiguration.from_env().rank == 0:
    (images, labels), (held_out_images, held_out_labels) = load_digits(options.data)
    sample = images[:64], labels[:64]

with loftnn.Trainer(
    model,
    nn.CrossEntropyLoss(),
    lambda named: torch.optim.Adam(named, lr=3e-3),
    sample=sample,
    plan=plan,
    data="local",
    device="cpu",
) as trainer:
    if sample is None:
        trainer.follow()
    else:
        for _ in range(options.epochs):
            batches = torch.randperm(len(labels)).split(64)
            losses = [trainer.step(images[rows], labels[rows]) for rows in batches]
            right = trainer.predict(held_out_images).argmax(1) == held_out_labels
            print(f"loss {sum(losses) / len(losses):.3f}, accuracy {right.float().mean():.1%}")
