"""The strategies that need nothing but torch."""

import inspect

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from loftnn.api.data_parallel import DataParallel
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.strategies.base import Options, TorchDistributedStrategy, Wrapped


class NonDistributedStrategy(TorchDistributedStrategy):
    """Trains in one process, and refuses to run as one of several."""

    name, _needs_group = "none", False

    def _check(self) -> None:
        if (size := ProcessConfiguration.from_env().world_size) > 1:
            raise InputError(
                f"This process is one of {size}, and without a strategy each would train alone and "
                "write the same files. Start one process, or choose a strategy such as ddp."
            )

    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        return model, optimizer


class TorchDDPStrategy(TorchDistributedStrategy):
    """Trains with torch's `DistributedDataParallel`, whose options it takes."""

    name, _options = "ddp", list(inspect.signature(DistributedDataParallel).parameters)[1:]

    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        return DistributedDataParallel(model, **options), optimizer


class LoftStrategy(TorchDistributedStrategy):
    """Trains with `loftnn.DataParallel`. Its engine options are `all_reduce` and `compression`."""

    name, _options, _needs_group = "loft", ("all_reduce", "compression"), False

    def _start(self) -> None:
        self._wrappers: list[DataParallel] = []

    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        self._wrappers.append(DataParallel(model, self._process, self.device(), **options))
        return self._wrappers[-1], optimizer

    def clean_up(self) -> None:
        while getattr(self, "_wrappers", None):
            self._wrappers.pop().cleanup()
        super().clean_up()
