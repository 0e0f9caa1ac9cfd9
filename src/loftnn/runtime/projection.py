"""Keeping a few numbers of each gradient as backward makes it, so that a probe holds none."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from loftnn.graph.trial import backward_nodes

_DIRECTIONS = 4

_Add = Callable[[str, Tensor | None], None]


class Projection:
    """Adds each weight's gradient to `sums`, over `factor` and projected onto fixed directions.

    No hook refers to a weight, since that would keep the stand-ins' pools until a collection.
    """

    def __init__(self, names: Mapping[Tensor, str], factor: float, sums: dict[str, Tensor]) -> None:
        self.names, self.factor = names, factor
        self._add = functools.partial(_add, sums, factor)
        for weight in filter(torch.numel, names):
            hook = functools.partial(_from_weight, self._add, names[weight])
            weight.register_post_accumulate_grad_hook(hook)

    def follow_uses(self, root: Tensor) -> None:
        """Takes the gradient of each use of a weight under `root`, unless the weight has a hook.

        Autograd holds it until the last use, which with several pieces means all gradients at once.
        """
        plain = (w for w in self.names if w.numel() and not w._backward_hooks)
        ends = {torch.autograd.graph.get_gradient_edge(w).node: self.names[w] for w in plain}
        for node in backward_nodes([root]):
            sources = [source for source, _ in node.next_functions]
            if uses := {place: ends[x] for place, x in enumerate(sources) if x in ends}:
                node.register_hook(functools.partial(_from_node, self._add, uses))


def _from_weight(add: _Add, name: str, weight: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        gradient, weight.grad = weight.grad, None
    add(name, gradient)


def _from_node(add: _Add, uses: dict[int, str], gradients: Any, _: Any) -> Any:
    for place, name in uses.items():
        add(name, gradients[place])
    return tuple(None if place in uses else x for place, x in enumerate(gradients))


def _add(sums: dict[str, Tensor], factor: float, name: str, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    with torch._C.DisableTorchFunction():
        rows = gradient.to_dense().reshape(len(gradient) if gradient.dim() else 1, -1)
        rows = rows @ pattern(rows.shape[1], 0, rows)
        directions = pattern(_DIRECTIONS * len(rows), 1, rows).view(_DIRECTIONS, -1)
        sums[name] = sums.get(name, 0) + directions @ rows / factor


def pattern(size: int, seed: int, like: Tensor) -> Tensor:
    """Random numbers that are the same in every run."""
    values = torch.randn(
        min(size, 8191) or 1, generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return values.to(like).repeat(-(-size // len(values)))[:size]
