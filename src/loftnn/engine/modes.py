"""What a script can change around a call, for ranks and replays that must do the same."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from loftnn.accelerator import autocast_dtype
from loftnn.graph.state import ModelState
from loftnn.units import dtype_name

Conditions = dict[str, Any]  # JSON


def conditions_of(state: ModelState, device: torch.device) -> Conditions:
    autocast = autocast_dtype(device)
    return {
        "modes": "".join(str(int(module.training)) for module in state.modules.values()),
        "trainable": "".join(str(int(state[name].requires_grad)) for name in state.parameters),
        "autocast": autocast and dtype_name(autocast),
    }


def adopt(
    state: ModelState, device: torch.device, conditions: Conditions
) -> contextlib.AbstractContextManager[Any]:
    """Sets the modes and what is frozen for good, and gives the context for autocast."""
    for module, mode in zip(state.modules.values(), conditions["modes"], strict=True):
        if module.training != (mode == "1"):  # parents first, since train() recurses
            module.train(mode == "1")
    for name, trainable in zip(state.parameters, conditions["trainable"], strict=True):
        state[name].requires_grad_(trainable == "1")
    if conditions["autocast"]:
        return torch.autocast(device.type, getattr(torch, conditions["autocast"]))
    return torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def under(state: ModelState, device: torch.device, conditions: Conditions) -> Iterator[None]:
    before = conditions_of(state, device)
    try:
        with adopt(state, device, conditions):
            yield
    finally:
        adopt(state, device, before)
