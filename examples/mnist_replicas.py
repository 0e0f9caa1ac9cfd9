"""The classic MNIST network as replicas, beside one process that takes the same batches whole.

torchrun --nproc_per_node=4 examples/mnist_replicas.py [--data FOLDER] [--all-reduce ring]
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.distributed as dist
from digits import load_digits
from torch import nn

import loftnn


def network(dropout: bool):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25 * dropout),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5 * dropout),
        nn.Linear(128, 10),
        nn.LogSoftmax(1),
    )


class Learner:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.Adadelta(model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.7)

    def step(self, images, labels):
        self.optimizer.zero_grad()
        loss = nn.functional.nll_loss(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--all-reduce", default="auto", choices=["auto", "ring", "star", "backend"])
    parser.add_argument("--no-dropout", action="store_true", help="the two losses are then equal")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    process = loftnn.ProcessConfiguration.from_env()
    (images, labels), _ = load_digits(options.data)
    torch.manual_seed(0)
    model, shuffling = network(not options.no_dropout), torch.Generator().manual_seed(0)
    reference = Learner(copy.deepcopy(model))
    replica = Learner(loftnn.DataParallel(model, process, all_reduce=options.all_reduce))

    for _ in range(options.epochs):
        for step, rows in enumerate(torch.randperm(len(labels), generator=shuffling).split(64)):
            own = rows[process.rank :: process.world_size]
            loss = replica.step(images[own], labels[own]).nan_to_num() * len(own) / len(rows)
            dist.all_reduce(loss)
            expected = reference.step(images[rows], labels[rows]) if process.rank == 0 else None
            if expected is not None and step % 10 == 0:
                print(f"loss {loss:.4f} on {process.world_size} replicas, {expected:.4f} alone")
        for learner in (replica, reference)[: 1 + (process.rank == 0)]:
            learner.scheduler.step()
