"""Watching the optimizers and the `GradScaler` of a script that has its own loop."""

import gc
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from loftnn.engine.param_groups import description_of
from loftnn.runtime.backward import weakly
from loftnn.state.distributed_model import DistributedModel


class OwnLoop:
    """Finds them among the live objects at the first batch, and later optimizers when they step."""

    def __init__(self, model: DistributedModel) -> None:
        self._model, self._has_searched = model, False
        self._seen = weakref.WeakKeyDictionary[Optimizer, bool]()  # true if it steps the model
        self._scalers = weakref.WeakSet[Any]()
        hook = register_optimizer_step_pre_hook(weakly(self._note))
        self.close: Callable[[], Any] = weakref.finalize(self, hook.remove)

    def optimizers(self) -> list[Optimizer]:
        """Those that have stepped this rank's parameters, or else those that are about to."""
        if not self._has_searched:
            self._has_searched = True
            for found in _instances_of(Optimizer, torch.amp.GradScaler):
                if isinstance(found, Optimizer):
                    self._seen.setdefault(found, False)
                elif found.is_enabled():
                    self._scalers.add(found)
                    found.scale(torch.zeros((), device=self._model.job.device))  # sets it up
        own = set(self._model.named_parameters().values()) if self._seen else set()
        ours = [
            optimizer
            for optimizer in self._seen
            if any(p in own for group in optimizer.param_groups for p in group["params"])
        ]
        return [optimizer for optimizer in ours if self._seen[optimizer]] or ours[:1] * (
            len(ours) == 1
        )

    def description(self) -> dict[str, str]:
        """What the replicas of a stage must agree on."""
        found = sorted(map(description_of, self.optimizers()), key=str)
        return {
            f"{key}{f' ({n})' * (n > 0)}": v
            for n, one in enumerate(found)
            for key, v in one.items()
        }

    @property
    def scales(self) -> bool:
        return bool(self._scalers)

    def spread_overflow(self, gradient_norm: float) -> None:
        """Has this rank's scaler skip the step if a gradient of any stage is not finite."""
        if self.scales and not math.isfinite(gradient_norm):
            for parameter in self._model.named_parameters().values():
                if parameter.grad is not None:
                    parameter.grad.mul_(math.nan)

    def _note(self, optimizer: Optimizer, *_: Any) -> None:
        self._seen[optimizer] = True


def _instances_of(*bases: type) -> list[Any]:
    kinds = list(bases)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
