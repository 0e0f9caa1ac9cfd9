"""Tensors that several stages use. One owns each, sends its value, and gets their gradients."""

from collections.abc import Collection, Mapping, Sequence

import torch

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.planning.schedule import Instruction

Ties = dict[tuple[int, int], list[str]]  # the names that each (owner, user) pair of stages shares


def find_ties(owners: Mapping[str, int], used: Sequence[Collection[str]]) -> Ties:
    ties: Ties = {}
    for user, names in enumerate(used):
        for name in sorted(names):
            if owners[name] != user:
                ties.setdefault((owners[name], user), []).append(name)
    return ties


class TiedWeights:
    """Moves tied tensors, and remembers what other ranks have, so as not to send that again."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._sent: dict[tuple[int, str], str | None] = {}

    def forget(self) -> None:
        self._sent.clear()

    def send_values(self, call: Call, to: Instruction, names: list[str], training: bool) -> None:
        values = []
        for name in names:
            tensor = self._state[name]
            now = None if training and tensor.requires_grad else digest(tensor)  # it keeps changing
            before, self._sent[to.peer, name] = self._sent.get((to.peer, name)), now
            values += [tensor.requires_grad, None if now and now == before else tensor]
        call.send(to.peer, to.tag, values)

    def receive_values(self, call: Call, source: Instruction, names: list[str]) -> None:
        values = call.receive(source.peer, source.tag)
        for name, trainable, value in zip(names, values[::2], values[1::2], strict=True):
            self._state.materialise(name, call.device)
            tensor = self._state[name].requires_grad_(trainable)
            tensor.grad = None
            if value is not None:
                with torch.no_grad():
                    tensor.copy_(value)

    def send_gradients(self, call: Call, to: Instruction, names: list[str]) -> None:
        gradients = [self._state[name].grad for name in names]
        call.send(to.peer, to.tag, [g if g is None else g.to_dense() for g in gradients])
        for name in names:
            self._state[name].grad = None

    def receive_gradients(self, call: Call, source: Instruction, names: list[str]) -> None:
        for name, gradient in zip(names, call.receive(source.peer, source.tag), strict=True):
            if gradient is not None:
                tensor = self._state[name]
                own = tensor.grad
                tensor.grad = torch.empty_like(tensor).copy_(gradient)
                if own is not None:
                    tensor.grad += own
