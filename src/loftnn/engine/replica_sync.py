"""Bringing a replica that sat out some steps level with the others, optimizer state included."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from loftnn.comm.call import Call
from loftnn.engine.optimizer import placed_state, set_option
from loftnn.errors import InputError
from loftnn.graph.inputs import is_plain
from loftnn.graph.state import ModelState
from loftnn.runtime.backward import weakly
from loftnn.runtime.ownership import Rows, whole_on
from loftnn.serialization import from_json, to_json
from loftnn.state.transfer import Entry, fetch, moves_for, parts_of, transfer

# By a parameter's name and an optimizer's class: the learning rate, and the optimizer's state.
_States = dict[str, dict[str, tuple[float, dict[str, Any]]]]


class ReplicaSync:
    """Finds the script's optimizers when they step, so that it can copy their state later.

    `joining` is set while ranks may sit out steps.
    """

    def __init__(self, state: ModelState) -> None:
        self._state, self.joining = state, False
        self._seen, self._caught_up = weakref.WeakSet[Optimizer](), weakref.WeakSet[Optimizer]()
        self._waiting: _States = defaultdict(dict)
        hook = register_optimizer_step_pre_hook(weakly(self._before_step))
        self.close: Callable[[], Any] = weakref.finalize(self, hook.remove)

    def learning_rates(self) -> list[float]:
        """The rates since ranks caught up. A scheduler that counts batches would let them part."""
        groups = (group for optimizer in self._caught_up for group in optimizer.param_groups)
        return sorted(float(group.get("lr") or 0) for group in groups)

    def copy_to_lagging(self, call: Call, source: int, behind: list[int]) -> None:
        """Every rank calls this. Those `behind` get all weights and state from `source`."""
        state, own = self._state, defaultdict[str, dict[str, Any]](dict)
        for optimizer in self._seen:
            for name, group, parameter in self._members(optimizer):
                self._caught_up.add(optimizer)
                found = optimizer.state.get(parameter, {}).items()
                kept = {key: v for key, v in found if isinstance(v, Tensor) or is_plain(v)}
                own[name][type(optimizer).__name__] = (float(group["lr"]), kept)

        def read(name: str, _: Rows) -> Entry:
            tensors: list[Tensor] = []
            what = f"The optimizer's state for {name!r}"
            return [to_json([state[name].grad, own[name]], what, tensors), *tensors]

        holders, wanted = whole_on(state.parameters, [source]), whole_on(state.parameters, behind)
        with torch.no_grad():
            for name, value in fetch(call, state, holders, wanted).items():
                state[name].copy_(value)
        moves = moves_for(parts_of(holders), wanted)
        for name, _, (nest, *tensors) in transfer(call, moves, state, read):
            gradient, self._waiting[name] = from_json(nest, tensors)
            if gradient is not None and not gradient.is_sparse:
                gradient = torch.empty_like(state[name]).copy_(gradient)
            state[name].grad = gradient
        for optimizer in self._seen:
            self._hand_over(optimizer)

    def _members(self, optimizer: Optimizer) -> list[tuple[str, dict[str, Any], Tensor]]:
        """The model's parameters in that optimizer, each with its name and its group."""
        names = {self._state[name]: name for name in self._state.parameters}
        groups = optimizer.param_groups
        return [(names[p], group, p) for group in groups for p in group["params"] if p in names]

    def _hand_over(self, optimizer: Optimizer) -> None:
        for name, group, parameter in self._members(optimizer):
            if found := self._waiting[name].pop(type(optimizer).__name__, None):
                self._caught_up.add(optimizer)
                set_option(group, "lr", found[0])
                if found[1]:
                    optimizer.state[parameter].update(placed_state(found[1], parameter, group))

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.joining and hasattr(optimizer, "join_hook") and self._members(optimizer):
            raise InputError(
                f"{type(optimizer).__name__} needs every rank in each step, so it cannot run "
                "inside join(). Give all ranks the same number of batches."
            )
        self._seen.add(optimizer)
        if any(self._waiting.values()):  # this rank had not stepped yet when it caught up
            self._hand_over(optimizer)
