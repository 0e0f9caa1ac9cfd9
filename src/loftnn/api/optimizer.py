"""Building the caller's optimizer for this rank's parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loftnn.api.session import Session
from loftnn.errors import InputError
from loftnn.measure.optimizers import OptimizerFactory, fused_where_free


def build_optimizer(factory: OptimizerFactory, session: Session) -> Optimizer:
    named = list(session.named_parameters())
    if not any(parameter.requires_grad for _, parameter in named):
        # torch's optimizers refuse an empty list, and scripts read the rate on every rank.
        named.append(("placeholder", nn.Parameter(torch.empty(0, 0, device=session.device))))
    optimizer = factory(list(named))
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer returned {optimizer!r}, not an optimizer.")
    stepped = {p for group in optimizer.param_groups for p in group["params"]}
    if stepped and stepped.isdisjoint([*session.model.parameters(), *(p for _, p in named)]):
        raise InputError(
            "The optimizer has none of the model's parameters. Build it from the "
            "(name, parameter) pairs that it is given."
        )
    optimizer.register_step_pre_hook(_lay_out_state)
    return fused_where_free(optimizer)


def learning_rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def set_learning_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _lay_out_state(optimizer: Optimizer, *_: Any) -> None:
    """Fused kernels pair values by their place in memory, and loaded state may lie otherwise."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and parameter.dim() == 4:
            for key, value in state.items():
                if (
                    isinstance(value, Tensor)
                    and value.shape == parameter.shape
                    and not value.is_sparse
                    and value.stride() != parameter.stride()
                ):
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
