"""`DataParallel`: a replica on each rank, with forward and backward left to the caller."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from loftnn.accelerator import DeviceLike
from loftnn.api.context import ParallelContext
from loftnn.api.wrapper import Wrapper, distribute
from loftnn.configuration import ProcessConfiguration
from loftnn.engine.gradient_sync import GradientSync
from loftnn.plan import positive_norm
from loftnn.runtime.clipping import squared_norm
from loftnn.types import Device


class DataParallel(Wrapper):
    """Each rank passes its own data, and `loss.backward()` leaves the mean of all in `.grad`.

    The ranks count by their samples: dimension 0 of the first tensor that forward got.
    """

    def __init__(
        self,
        model: nn.Module,
        process_config: ProcessConfiguration | ParallelContext | None = None,
        device: DeviceLike = Device.cpu,
        *,
        all_reduce: str = "auto",
        compression: str | None = None,
    ) -> None:
        ranks = None
        if isinstance(process_config, ParallelContext):
            ranks, process_config = process_config.data.ranks, process_config.process
        super().__init__(distribute(model, process_config, device, ranks))
        with self._model.starting():
            self._sync = GradientSync(self._model, all_reduce, compression)
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._sync.forward(args, kwargs, self.require_backward_grad_sync)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in here stay local until the next one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(self) -> contextlib.AbstractContextManager[None]:
        """Every rank enters this, and may take any number of steps inside.

        A rank that is done serves the others' sums. At the end it gets their weights and
        optimizer state.
        """
        return self._sync.join()

    def cleanup(self) -> None:
        self._sync.close()
        super().cleanup()

    def _gradient_norm(self, max_norm: float) -> float:
        """Every replica has the whole gradient, so no other rank is asked."""
        positive_norm(max_norm, "max_norm")
        return math.sqrt(squared_norm(self._model.named_parameters().values()))
