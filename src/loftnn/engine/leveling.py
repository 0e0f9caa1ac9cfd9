"""Bringing the replicas of a stage level, whose optimizers may round differently."""

import warnings

import torch
from torch import Tensor

from loftnn.errors import InexactWarning
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.transfer import moves_for, parts_of, transfer

_EVERY_STEPS = 100
_MOST_ROUNDING = 0.01  # of a parameter's norm


def level_replicas(model: DistributedModel, steps: int) -> None:
    """Every rank calls this before a step. Now and then, replicas take the first one's weights.

    Only those travel that differ. The optimizers' averages forget their rounding by themselves.
    """
    state, holders = model.state, model.holders
    if not steps or steps % _EVERY_STEPS:
        return
    shared = [n for n in state.parameters if list(holders[n].values()).count(None) > 1]
    if not shared:
        return
    with model.job.call("leveling the replicas") as call, torch.no_grad():
        sums = call.exchange({n: _checksum(state[n]) for n in shared if n in model.owned})
        firsts = {name: min(holders[name]) for name in shared}
        wanted = {
            name: {rank: None for rank in holders[name] if sums[rank][name] != sums[first][name]}
            for name, first in firsts.items()
        }
        moves = moves_for(parts_of({name: {rank: None} for name, rank in firsts.items()}), wanted)
        parted = None
        for name, _, (_, value) in transfer(call, moves, state, lambda n, _: [None, state[n]]):
            if (value.to(call.device) - state[name]).norm() > _MOST_ROUNDING * state[name].norm():
                parted = name
            state[name].copy_(value)
        if found := next(filter(None, call.exchange(parted)), None):
            warnings.warn(
                f"The replicas of {found!r} differed by more than rounding, and now have the "
                "values of the first. Change weights on every rank alike, or in the optimizer.",
                InexactWarning,
                stacklevel=2,
            )


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().contiguous().view(-1)
    words = flat.view(torch.int16 if flat.element_size() > 1 else torch.uint8)
    return sum(int(part.sum()) for part in words.split(1 << 20))
