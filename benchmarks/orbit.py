"""Fashion-MNIST on a satellite and its ground station, which are in contact a tenth of the time.

venv/bin/python benchmarks/orbit.py [random] [classes] [resnet]

`random` splits the images at random, and compares with one process on as many samples. `classes`
gives each site five classes, and compares with each site alone. `resnet` times the sparse merges
of ResNet-18.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from torch import nn

import loftnn
from loftnn.engine.hooks import StepHook
from loftnn.recipes.images import read_images
from loftnn.recipes.vision import DEBIAN_FASHION_MNIST

CLUSTER = Path(__file__).parent / "clusters" / "orbit.toml"
ORBITS, ORBIT_SECONDS, ROWS = 3, 60, 64


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def data():
    for part in read_images(DEBIAN_FASHION_MNIST, None)[:2]:
        images, labels = part.batch(torch.arange(len(part)))
        yield images[:, :1].clone(), labels


def batches(training, split, site):
    images, labels = training
    owners = labels // 5 if split == "classes" else torch.arange(len(labels)) % 2
    own = torch.arange(len(labels)) if site is None else (owners == site).nonzero()[:, 0]
    generator = torch.Generator().manual_seed(site or 0)
    while True:
        for places in own[torch.randperm(len(own), generator=generator)].split(ROWS)[:-1]:
            yield images[places], labels[places]


def accuracy(model, test):
    with torch.no_grad():
        answers = torch.cat([model(images).argmax(1) for images in test[0].split(250)])
    return 100 * (answers == test[1]).double().mean().item()


class ComputingTime(StepHook):
    """Adds up the time of the steps, without the merging between them."""

    seconds = 0.0

    def after_step(self, rows, seconds):
        self.seconds += seconds


def resnet_merges(began):
    """Tells when the ground station pushes, and when it has taken in each reply."""
    torch.manual_seed(0)
    model, handler = torchvision.models.resnet18(num_classes=10), logging.Handler()
    batch = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    sites, merges = loftnn.Sites([[0], [1]], compression="sparse"), []
    handler.emit = lambda record: "has merged" in record.msg and merges.append(time.monotonic())
    logging.getLogger("loftnn").addHandler(handler)
    logging.getLogger("loftnn").setLevel(logging.INFO)
    trainer = loftnn.Trainer(
        model, nn.functional.cross_entropy, torch.optim.Adam, sample=batch, sites=sites
    )
    while time.monotonic() < float(began) + 2 * ORBIT_SECONDS + 10:
        trainer.step(*batch)
    seconds = ", ".join(f"{moment - float(began):.1f}" for moment in merges)
    print(f"It has merged after {seconds} s. A pass begins about every {ORBIT_SECONDS} s.")
    trainer.close()


def on_device(split, folder, began):
    if split == "resnet":
        return resnet_merges(began)
    (training, test), site, model = data(), int(os.environ["RANK"]), network()
    stream, sites = batches(training, split, site), loftnn.Sites([[0], [1]])
    with loftnn.Trainer(
        model, nn.functional.cross_entropy, torch.optim.Adam, sample=next(stream), sites=sites
    ) as trainer:
        trainer._engine.hooks.append(computing := ComputingTime())
        start = time.monotonic()
        while time.monotonic() < float(began) + ORBITS * ORBIT_SECONDS + 5:  # into the last pass
            trainer.step(*next(stream))
        part = computing.seconds / (time.monotonic() - start)
        merged = trainer.merge(2 * ORBIT_SECONDS)
    print(f"{trainer.steps} steps, computing {part:.1%} of the time. Merged at the end: {merged}.")
    torch.save([trainer.steps, accuracy(model, test)], Path(folder) / f"{site}.pt")


def alone(split, site, steps):
    (training, test), model = data(), network()
    optimizer, stream = (
        torch.optim.Adam(model.parameters(), fused=True),
        batches(training, split, site),
    )
    for _, (images, labels) in zip(range(steps), stream, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return accuracy(model, test)


if __name__ == "__main__":
    if loftnn.is_available():
        sys.exit(on_device(*sys.argv[1:]))
    for split in sys.argv[1:] or ("random", "classes", "resnet"):
        with tempfile.TemporaryDirectory() as name:
            emulate = [sys.executable, "-m", "loftnn", "emulate", CLUSTER, "--", sys.executable]
            subprocess.run([*emulate, __file__, split, name, str(time.monotonic())], check=True)
            if split == "resnet":
                continue
            steps, merged = zip(
                *(torch.load(f"{name}/{site}.pt") for site in range(2)), strict=True
            )
        print(f"{split}: the merged model gets {merged[0]:.1f}% right", flush=True)
        if split == "random":
            print(f"  one process, in {sum(steps)} steps: {alone(split, None, sum(steps)):.1f}%")
        for site in range(2) if split == "classes" else ():
            print(f"  site {site} alone: {alone(split, site, steps[site]):.1f}%")
