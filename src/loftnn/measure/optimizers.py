"""What an optimizer costs for each byte of parameters."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.graph import randomness
from loftnn.graph.state import ModelState
from loftnn.measure.devices import work_clock
from loftnn.trees import tensors_in

OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

_SAMPLED_PARAMETERS = 12
_MOST_NUMBERS = 1 << 18  # of each sampled parameter


def enable_fused_adam(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Turns on Adam's fused kernel in the groups that allow it and have made no choice.

    It is several times quicker, and torch leaves it off unless asked.
    """
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.state:
        for group in optimizer.param_groups:
            chosen = group["fused"] is not None or group["foreach"] is not None
            special = (
                group["capturable"] or group["differentiable"] or isinstance(group["lr"], Tensor)
            )
            if not (chosen or special) and all(map(_can_fuse, group["params"])):
                group["fused"] = True
    return optimizer


def _can_fuse(parameter: Tensor) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.dtype in (torch.float32, torch.float64)
        and not parameter.is_meta
        and (
            parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
        )
    )


def takes_any_layout(factory: OptimizerFactory | None, state: ModelState) -> bool:
    """Whether the optimizer is safe with channels-last parameters.

    torch's own are. Others may `view` a gradient.
    """
    named = [
        (name, nn.Parameter(torch.ones([1] * state[name].dim(), device="cpu")))
        for name in state.parameters
    ]
    try:
        with randomness.protected(torch.device("cpu")), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return type((factory or torch.optim.AdamW)(named)).__module__.startswith("torch.optim.")
    except Exception:
        return False


def measure_optimizer(
    factory: OptimizerFactory | None, state: ModelState, device: torch.device, fuse: bool
) -> tuple[float, float]:
    """The seconds of an optimizer's step and the bytes of its state, for each parameter byte.

    It measures them on stand-ins for a few of the largest parameters.
    """
    names = [name for name in state.parameters if state[name].requires_grad and state[name].numel()]
    names = sorted(names, key=lambda name: -state[name].numel())[:_SAMPLED_PARAMETERS]
    if not names:
        return 0.0, 0.0
    with randomness.protected(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _measure(factory or torch.optim.AdamW, state, names, device, fuse)
        except Exception:  # it needs all parameters or a closure; a real fault shows later
            return _measure(torch.optim.AdamW, state, names, device, fuse)


def _measure(
    factory: Any, state: ModelState, names: list[str], device: torch.device, fuse: bool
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
    if fuse:
        enable_fused_adam(optimizer)
    for _ in range(3):
        start = work_clock(device)
        optimizer.step()
        seconds.append(work_clock(device) - start)
    kept = tensors_in(optimizer.state)
    size = sum(parameter.nbytes for parameter in ours)
    return min(seconds) / size, sum(x.nbytes for x in kept) / size
