"""Bringing a replica that sat out some steps level with the others, optimizer state included."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from loftnn.comm.call import Call
from loftnn.engine.optimizer import learning_rates, placed_state, set_option
from loftnn.engine.session import Session
from loftnn.errors import InputError
from loftnn.graph.inputs import is_plain
from loftnn.state.placement import fetch, whole_on


class Optimizers:
    """The script owns them, so they are found when they step. `watching` is set inside `join`."""

    def __init__(self, session: Session) -> None:
        self._session, self.watching = session, False
        self._seen, self._levelled = weakref.WeakSet[Optimizer](), weakref.WeakSet[Optimizer]()
        # By the optimizer's class and the parameter's name: the learning rate, and the state.
        self._waiting: dict[tuple[str, str], tuple[Any, dict[str, Any]]] = {}
        reference = weakref.ref(self)

        def before_step(optimizer: Optimizer, *_: Any) -> None:
            if (alive := reference()) is not None:
                alive._before_step(optimizer)

        hook = register_optimizer_step_pre_hook(before_step)
        self.close: Callable[[], Any] = weakref.finalize(self, hook.remove)

    def rates(self) -> list[float]:
        """Once ranks have caught up, a scheduler that counts batches would set other ones."""
        return sorted(rate for found in self._levelled for rate in learning_rates(found))

    def level_with(self, call: Call, source: int, behind: list[int]) -> None:
        """Every rank calls this. Those `behind` get all that `source` has."""
        self._levelled |= {optimizer for optimizer in self._seen if self._entries(optimizer)}
        state = self._session.state
        arrived = fetch(
            call, state, whole_on(state.parameters, [source]), whole_on(state.parameters, behind)
        )
        with torch.no_grad():
            for name, value in arrived.items():
                state[name].copy_(value)
        for name, parameter in self._session.named_parameters():
            for peer in behind if call.rank == source else ():
                gradient = parameter.grad
                call.send(
                    peer,
                    f"{name}.grad",
                    [
                        gradient if gradient is None else gradient.to_dense(),
                        gradient is not None and gradient.is_sparse,
                    ],
                )
            if call.rank in behind:
                value, sparse = call.receive(source, f"{name}.grad")
                if value is not None:
                    value = (
                        value.to_sparse(1) if sparse else torch.empty_like(parameter).copy_(value)
                    )
                parameter.grad = value
        if call.rank == source:
            entries = [entry for optimizer in self._seen for entry in self._entries(optimizer)]
            for peer in behind:
                call.send(peer, "optimizer entries", [len(entries)])
                for number, (key, group, _, values) in enumerate(entries):
                    kept = {k: v for k, v in values.items() if isinstance(v, Tensor) or is_plain(v)}
                    message = [key, float(group["lr"]), list(kept), *kept.values()]
                    call.send(peer, f"optimizer entry {number}", message)
        elif call.rank in behind:
            for number in range(call.receive(source, "optimizer entries")[0]):
                key, rate, names, *values = call.receive(source, f"optimizer entry {number}")
                self._waiting[key[0], key[1]] = rate, dict(zip(names, values, strict=True))
            for optimizer in self._seen:
                self._hand_over(optimizer)

    def _entries(self, optimizer: Optimizer) -> list[tuple[tuple[str, str], Any, Tensor, Any]]:
        names = {parameter: name for name, parameter in self._session.named_parameters()}
        return [
            ((type(optimizer).__name__, names[p]), group, p, optimizer.state.get(p, {}))
            for group in optimizer.param_groups
            for p in group["params"]
            if p in names
        ]

    def _hand_over(self, optimizer: Optimizer) -> None:
        for key, group, parameter, _ in self._entries(optimizer):
            if key in self._waiting:
                rate, values = self._waiting.pop(key)
                self._levelled.add(optimizer)
                set_option(group, "lr", rate)
                if values:
                    optimizer.state[parameter].update(placed_state(values, parameter, group))

    def _before_step(self, optimizer: Optimizer) -> None:
        if self.watching and hasattr(optimizer, "join_hook") and self._entries(optimizer):
            raise InputError(
                f"{type(optimizer).__name__} needs every rank in each step, so it cannot run "
                "inside join(). Give all ranks the same number of batches."
            )
        self._seen.add(optimizer)
        if self._waiting:  # this rank had not stepped yet when it caught up
            self._hand_over(optimizer)
