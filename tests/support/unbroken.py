"""A run that nothing disturbs, in plain PyTorch, and the same run under a Trainer."""

import contextlib
from unittest import mock

import models
import torch
from torch.optim import lr_scheduler

import loftnn
from loftnn.measure import links, speed, survey

TOLERANCE = {"rtol": 1e-8, "atol": 1e-9}


def new_model(dropout=0.0):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Dropout(dropout)]
    for _ in range(2):
        layers += [torch.nn.Linear(16, 16), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 5)).double()


CUTS = [3, 5, 7]


def batch(step, rows=12):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(rows, 6, generator=generator, dtype=torch.float64)
    return inputs, inputs[:, :5].argmax(1)


def optimizer(named):
    """Its groups differ from rank to rank: some have only one of the two."""
    named = list(named)
    groups = [
        {"params": [p for name, p in named if name.endswith("bias")], "lr": 0.02},
        {"params": [p for name, p in named if not name.endswith("bias")], "weight_decay": 0.1},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]], lr=0.01, weight_decay=0
    )


def scheduler(built):
    phases = [
        lr_scheduler.LinearLR(built, 0.2, total_iters=3),
        lr_scheduler.CosineAnnealingLR(built, 40),
    ]
    return lr_scheduler.SequentialLR(built, phases, [3])


def by_hand(built, step):
    if step % 5 == 4:
        for group in built.param_groups:
            group["lr"] *= 0.9


def reference(steps, batch=batch, by_hand=lambda *_: None, scheduler=scheduler):
    """The state dict and the losses."""
    model, losses = new_model(), []
    built = optimizer(model.named_parameters())
    schedule = scheduler(built)
    for step in range(steps):
        by_hand(built, step)
        built.zero_grad()
        inputs, targets = batch(step)
        losses.append(loss := torch.nn.functional.cross_entropy(model(inputs), targets))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        built.step()
        schedule.step()
    return dict(model.state_dict()), [loss.item() for loss in losses]


def new_trainer(plan=None, model=None, loss_fn=models.Task.loss_fn, **options):
    options = {"sample": batch(0), "scheduler": scheduler, "max_grad_norm": 0.5, **options}
    with contextlib.ExitStack() as briefly:
        if isinstance(plan, loftnn.Plan):  # any plan will do for the survivors of a fault
            briefly.enter_context(mock.patch.object(links, "_LARGEST_BYTES", 128 << 10))
            briefly.enter_context(mock.patch.object(speed, "_SECONDS", 0.02))
            briefly.enter_context(mock.patch.object(survey, "_SPEED_SECONDS", 0.04))
        return loftnn.Trainer(
            model or new_model(), loss_fn, optimizer, plan=plan, device="cpu", **options
        )


def pipeline(count):
    starts = [0, *CUTS[len(CUTS) + 1 - count :]]
    return loftnn.Plan([loftnn.Stage(start, [rank]) for rank, start in enumerate(starts)], 2)


def train(trainer, steps, before=lambda step: None):
    """The losses, by step."""
    losses = {}
    for step in range(trainer.steps, steps):
        before(step)
        losses[step] = trainer.step(*batch(step))
    return losses


def assert_unbroken(trainer, losses=None, **options):
    state, expected = reference(trainer.steps, **options)
    torch.testing.assert_close(trainer.state_dict(), state, **TOLERANCE)
    for step, loss in (losses or {}).items():
        torch.testing.assert_close(loss, expected[step], **TOLERANCE)
