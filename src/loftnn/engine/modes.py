"""What a script can switch around a call, for the ranks and the replays that must do the same."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from loftnn.accelerator import autocast_dtype
from loftnn.graph.state import ModelState
from loftnn.state.distributed_model import DistributedModel
from loftnn.units import dtype_name


class Modes(NamedTuple):
    """Which modules are in train mode, which parameters train, and autocast. It is JSON."""

    training: str  # a digit for each module
    trainable: str  # a digit for each parameter
    autocast: str | None

    @classmethod
    def of(cls, model: DistributedModel) -> "Modes":
        state, autocast = model.state, autocast_dtype(model.job.device)
        return cls(
            "".join(str(int(mode)) for mode in state.train_modes()),
            "".join(str(int(weight.requires_grad)) for weight in state.weights()),
            dtype_name(autocast) if autocast else None,
        )

    def adopt(self, model: DistributedModel) -> contextlib.AbstractContextManager[Any]:
        """Sets the modules and the parameters for good, and gives the context for autocast."""
        state, device = model.state, model.job.device
        _set_training(zip(state.modules.values(), (d == "1" for d in self.training), strict=True))
        for weight, digit in zip(state.weights(), self.trainable, strict=True):
            weight.requires_grad_(digit == "1")
        dtype = getattr(torch, self.autocast) if self.autocast else None
        return torch.autocast(device.type, dtype, enabled=dtype is not None)

    @contextlib.contextmanager
    def applied(self, model: DistributedModel) -> Iterator[None]:
        """Sets these modes for the block, and puts the earlier ones back afterwards."""
        before = Modes.of(model)
        try:
            with self.adopt(model):
                yield
        finally:
            before.adopt(model)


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
