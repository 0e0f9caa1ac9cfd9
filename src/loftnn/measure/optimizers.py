"""What an optimizer costs for each byte of parameters."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.graph import randomness
from loftnn.graph.state import ModelState
from loftnn.measure.devices import work_clock
from loftnn.trees import flatten

OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

_SAMPLED_PARAMETERS = 12
_MOST_NUMBERS = 1 << 18  # of each


def measure_optimizer(
    factory: OptimizerFactory | None, state: ModelState, device: torch.device
) -> tuple[float, float]:
    """Seconds of a step, and bytes of state. On stand-ins for a few of the parameters."""
    names = [name for name in state.parameters if state[name].requires_grad and state[name].numel()]
    names = sorted(names, key=lambda name: -state[name].numel())[:_SAMPLED_PARAMETERS]
    if not names:
        return 0.0, 0.0
    with randomness.protected(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _measure(factory or torch.optim.AdamW, state, names, device)
        except Exception:  # it needs all parameters or a closure; a real fault shows later
            return _measure(torch.optim.AdamW, state, names, device)


def _measure(
    factory: Any, state: ModelState, names: list[str], device: torch.device
) -> tuple[float, float]:
    named = []
    for name in names:
        shape = list(state[name].shape)
        if shape:
            shape[0] = max(1, min(shape[0], shape[0] * _MOST_NUMBERS // state[name].numel()))
        parameter = nn.Parameter(torch.ones(shape, dtype=state[name].dtype, device=device))
        parameter.grad = torch.full_like(parameter, 0.01)
        named.append((name, parameter))
    optimizer, seconds = factory(list(named)), []
    ours = {parameter for _, parameter in named}
    if not all(p in ours for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("a step would change parameters that are no stand-ins")
    for _ in range(3):
        start = work_clock(device)
        optimizer.step()
        seconds.append(work_clock(device) - start)
    kept = flatten(list(optimizer.state.values()))[0]
    size = sum(parameter.nbytes for parameter in ours)
    return min(seconds) / size, sum(x.nbytes for x in kept if isinstance(x, Tensor)) / size
