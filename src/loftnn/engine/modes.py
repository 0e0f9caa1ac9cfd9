"""What a script can switch around a call, for the ranks and the replays that must do the same."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from loftnn.accelerator import autocast_dtype
from loftnn.graph.state import ModelState
from loftnn.units import dtype_name


class Modes(NamedTuple):
    """Which modules are in train mode, which parameters train, and autocast. It is JSON."""

    training: str  # a digit for each module
    trainable: str  # a digit for each parameter
    autocast: str | None

    @classmethod
    def of(cls, state: ModelState, device: torch.device) -> "Modes":
        autocast = autocast_dtype(device)
        return cls(
            "".join(str(int(module.training)) for module in state.modules.values()),
            "".join(str(int(state[name].requires_grad)) for name in state.parameters),
            dtype_name(autocast) if autocast else None,
        )

    def adopt(
        self, state: ModelState, device: torch.device
    ) -> contextlib.AbstractContextManager[Any]:
        """Sets the modules and the parameters for good, and gives the context for autocast."""
        _set_training(zip(state.modules.values(), (d == "1" for d in self.training), strict=True))
        for name, digit in zip(state.parameters, self.trainable, strict=True):
            state[name].requires_grad_(digit == "1")
        if self.autocast:
            return torch.autocast(device.type, getattr(torch, self.autocast))
        return torch.autocast(device.type, enabled=False)

    @contextlib.contextmanager
    def applied(self, state: ModelState, device: torch.device) -> Iterator[None]:
        """Sets these modes for the block, and puts the earlier ones back afterwards."""
        before = Modes.of(state, device)
        try:
            with self.adopt(state, device):
                yield
        finally:
            before.adopt(state, device)


@contextlib.contextmanager
def evaluating(state: ModelState) -> Iterator[None]:
    """Puts the model in eval mode for the block, and each module back in its own afterwards."""
    before = {module: module.training for module in state.given.modules()}
    state.given.eval()
    try:
        yield
    finally:
        _set_training(before.items())


def _set_training(modes: Iterable[tuple[torch.nn.Module, bool]]) -> None:
    for module, training in modes:
        if module.training != training:  # parents first, since train() recurses
            module.train(training)
