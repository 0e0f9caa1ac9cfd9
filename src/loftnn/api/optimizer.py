"""Building the caller's optimizer for this rank's parameters."""

import torch
from torch import nn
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
    return fused_where_free(optimizer)
