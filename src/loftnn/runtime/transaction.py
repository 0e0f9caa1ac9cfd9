"""Keeping a step's effects apart until it commits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from loftnn.graph.state import ModelState


class BufferWatch:
    """Remembers the values of buffers."""

    def __init__(self, state: ModelState, names: Sequence[str]) -> None:
        self._state = state
        self.before = {name: state[name].detach().clone() for name in names}

    def changed(self) -> dict[str, Tensor]:
        now = {name: self._state[name] for name in self.before}
        return {name: t for name, t in now.items() if not torch.equal(t, self.before[name])}

    def restore(self) -> None:
        self.write({name: self.before[name] for name in self.changed()})

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._state.write(name, value)


class Transaction:
    """Sets the earlier gradients aside, so that `.grad` holds this step's alone."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._earlier: dict[Tensor, Tensor | None] = {}
        for parameter in parameters:
            self.include(parameter)

    def include(self, parameter: Tensor) -> None:
        if parameter not in self._earlier:
            self._earlier[parameter], parameter.grad = parameter.grad, None

    def abandon(self) -> None:
        for parameter, earlier in self._earlier.items():
            parameter.grad = earlier

    @torch.no_grad()
    def commit(self, factor: float) -> None:
        for parameter, earlier in self._earlier.items():
            new = parameter.grad
            if new is not None and factor != 1.0:
                new.mul_(factor)
            if new is None:
                parameter.grad = earlier
            elif earlier is not None:
                parameter.grad = new.add_(earlier) if earlier.is_sparse else earlier.add_(new)


def squared_norm(parameters: Sequence[Tensor]) -> float:
    """Of the gradients."""
    found = [p.grad for p in parameters if p.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in found]
    norms = [
        torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32))
        for g in dense
    ]
    return torch.stack([norm.double() for norm in norms]).square().sum().item() if norms else 0.0


@torch.no_grad()
def clip(parameters: Sequence[Tensor], norm: float, max_norm: float) -> None:
    """As `torch.nn.utils.clip_grad_norm_` does, given the norm over all stages."""
    factor = max_norm / (norm + 1e-6)
    if not factor >= 1:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
