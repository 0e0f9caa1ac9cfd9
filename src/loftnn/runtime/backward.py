"""Running code when a backward pass through a model ends."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def after_this_backward(action: Callable[[], object]) -> None:
    """Called from a hook, this runs `action` when the backward pass that is under way ends.

    torch has no public way; its own DDP and FSDP use this one.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(action)


def after_each_backward(model: nn.Module, action: Callable[[], object]) -> None:
    """Runs `action` once after every backward pass that reaches a parameter of `model`."""
    queued = False

    def finish() -> None:
        nonlocal queued
        if queued:
            queued = False
            action()

    def on_gradient(_: Any) -> None:
        nonlocal queued
        queued = True  # queued each time, so that a pass that failed leaves nothing behind
        after_this_backward(finish)

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(on_gradient)


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A hook that calls a bound method, but does not keep its object alive."""
    reference = weakref.WeakMethod(method)

    def hook(*args: Any) -> None:
        if alive := reference():
            alive(*args)

    return hook
