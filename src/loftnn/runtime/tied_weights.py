"""Tied tensors. One stage owns each, and lends its value to the other stages that use it."""

from collections.abc import Collection, Mapping, Sequence

import torch

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.state.placement import materialise


def find_loans(
    owners: Mapping[str, int], used: Sequence[Collection[str]]
) -> dict[tuple[int, int], list[str]]:
    """The names that each (owner, borrower) pair of stages shares."""
    loans: dict[tuple[int, int], list[str]] = {}
    for borrower, names in enumerate(used):
        for name in sorted(names):
            if owners[name] != borrower:
                loans.setdefault((owners[name], borrower), []).append(name)
    return loans


class TiedWeights:
    """What the borrowers have, so that a value that did not change is not sent again."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._lent: dict[tuple[int, str], str | None] = {}

    def forget(self) -> None:
        """After a failed call, nobody knows what arrived."""
        self._lent.clear()

    def lend(self, call: Call, peer: int, names: Sequence[str], training: bool) -> None:
        values = []
        for name in names:
            tensor = self._state[name]
            now = None if training and tensor.requires_grad else digest(tensor)  # it keeps changing
            before, self._lent[peer, name] = self._lent.get((peer, name)), now
            values += [tensor.requires_grad, None if now and now == before else tensor]
        call.send(peer, "tied weights", values)

    def borrow(self, call: Call, peer: int, names: Sequence[str]) -> None:
        values = call.receive(peer, "tied weights")
        for name, trainable, value in zip(names, values[::2], values[1::2], strict=True):
            materialise(self._state, name, call.transport.device)
            tensor = self._state[name].requires_grad_(trainable)
            tensor.grad = None
            if value is not None:
                with torch.no_grad():
                    tensor.copy_(value)

    def repay(self, call: Call, peer: int, names: Sequence[str]) -> None:
        gradients = [self._state[name].grad for name in names]
        call.send(peer, "tied gradients", [g if g is None else g.to_dense() for g in gradients])
        for name in names:
            self._state[name].grad = None

    def collect(self, call: Call, peer: int, names: Sequence[str]) -> None:
        for name, gradient in zip(names, call.receive(peer, "tied gradients"), strict=True):
            if gradient is not None:
                tensor = self._state[name]
                own = tensor.grad
                tensor.grad = torch.empty_like(tensor).copy_(gradient)
                if own is not None:
                    tensor.grad += own
