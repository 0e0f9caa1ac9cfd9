"""Clipping gradients by a norm to which several ranks contribute."""

from collections.abc import Iterable

import torch
from torch import Tensor


def squared_norm(parameters: Iterable[Tensor]) -> float:
    """The sum of the squares of all entries of the parameters' gradients."""
    found = [p.grad for p in parameters if p.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in found]
    norms = [
        torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)).double()
        for g in dense
    ]
    return torch.stack(norms).square().sum().item() if norms else 0.0


@torch.no_grad()
def clip(parameters: Iterable[Tensor], norm: float, max_norm: float) -> None:
    """Clips as `torch.nn.utils.clip_grad_norm_` does, given the norm over all stages."""
    factor = max_norm / (norm + 1e-6)
    if not factor >= 1:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
