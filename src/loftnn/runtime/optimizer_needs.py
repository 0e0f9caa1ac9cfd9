"""Whether an optimizer needs whole matrices or all parameters, found by trying it on tiny ones."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loftnn.graph import randomness
from loftnn.graph.state import ModelState
from loftnn.planning.restrictions import Restrictions

OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], Any]

_SIDE, _STEPS = 6, 8


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def factory_like(optimizer: Optimizer) -> OptimizerFactory:
    """Builds optimizers of the class and with the options of one that a script has built."""
    kind = type(optimizer)
    taken = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in taken}
    return lambda named: kind([parameter for _, parameter in named], **options)  # type: ignore[call-arg]


def restrictions_for(factory: OptimizerFactory, state: ModelState) -> Restrictions:
    """Compares the updates of some parameters together, apart, and by halves of their rows."""
    names = [name for name in state.parameters if state[name].requires_grad]
    matrices = [name for name in names if state[name].dim() == 2]
    chosen = dict.fromkeys(matrices[:: max(1, len(matrices) // 3)] or names[:2])
    shapes = {name: [_SIDE] * state[name].dim() for name in chosen}
    with randomness.protected(torch.device("cpu")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            optimizer, together = _updates(factory, shapes, _SIDE)
            kind = type(optimizer).__name__
            if needs_closure(optimizer):
                cause = f"{kind} searches along a direction in all parameters at once."
                return Restrictions(stages=cause, shards=cause)
            if _differ(_updates(factory, shapes, _SIDE)[1], together):
                return Restrictions()  # it is random
            apart = [_updates(factory, {name: shapes[name]}, _SIDE)[1] for name in shapes]
            if any(_differ(found, together) for found in apart):
                cause = (
                    f"{kind} updates each parameter by the gradients of all, or its options are "
                    "chosen by a parameter's place in the list and not by its name."
                )
                return Restrictions(stages=cause, shards=cause)
            if _differ(_updates(factory, shapes, _SIDE // 2)[1], together):
                return Restrictions(shards=f"{kind} needs whole matrices for its update.")
        except Exception:  # it needs the real parameters; a real fault shows later
            pass
    return Restrictions()


def _updates(
    factory: OptimizerFactory, shapes: Mapping[str, list[int]], rows: int
) -> tuple[Optimizer, dict[str, Tensor]]:
    """What a few steps add to the first `rows` of each parameter, if those are all that it has."""

    def values(name: str, seed: Any) -> Tensor:
        generator = torch.Generator().manual_seed(randomness.seed_from(name, seed))
        found = torch.randn(shapes[name], generator=generator, dtype=torch.float32, device="cpu")
        return (found[:rows] if found.dim() else found).clone()

    named = {name: nn.Parameter(values(name, "weight")) for name in shapes}
    optimizer, ours = factory(list(named.items())), set(named.values())
    if not all(p in ours for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("a step would change parameters that are no stand-ins")
    for step in range(0 if needs_closure(optimizer) else _STEPS):
        for name, parameter in named.items():
            parameter.grad = values(name, "slope") + values(name, step) / 2
        optimizer.step()
    return optimizer, {name: p.detach() - values(name, "weight") for name, p in named.items()}


def _differ(part: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> bool:
    pairs = (
        (ours, whole[name][: len(ours)] if ours.dim() else whole[name])
        for name, ours in part.items()
    )
    return any((a - b).abs().max() > 0.01 * b.abs().max() + 1e-6 for a, b in pairs)
