"""Tensors that stages on several ranks use. The owner sends each value, and gets the gradients."""

from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.planning.schedule import Instruction, Op

TIED_OPS = (Op.SEND_TIED, Op.RECEIVE_TIED, Op.SEND_TIED_GRADIENT, Op.RECEIVE_TIED_GRADIENT)
_SAMPLED = 4096  # values of a frozen parameter that are compared in each step
Ties = dict[tuple[int, int], list[str]]  # the names that each (owner, user) pair of homes shares


def find_ties(
    owners: Mapping[str, int], used: Sequence[Collection[str]], homes: Sequence[int]
) -> Ties:
    ties: dict[tuple[int, int], set[str]] = {}
    for user, names in zip(homes, used, strict=True):
        for name in names:
            if (owner := homes[owners[name]]) != user:
                ties.setdefault((owner, user), set()).add(name)
    return {pair: sorted(ties[pair]) for pair in sorted(ties, key=lambda pair: pair[::-1])}


class TiedWeights:
    """Moves tied tensors, and remembers what other ranks have, so as not to send that again."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._sent: dict[tuple[int, str], Hashable] = {}

    def forget(self) -> None:
        self._sent.clear()

    def run(self, call: Call, instruction: Instruction, ties: Ties, training: bool) -> None:
        """Carries out an instruction with one of the `TIED_OPS`."""
        op, _, _, peer, stage, other = instruction
        owns, tag = op in (Op.SEND_TIED, Op.RECEIVE_TIED_GRADIENT), instruction.tag
        names = ties[(stage, other) if owns else (other, stage)]
        if op is Op.SEND_TIED:
            call.send(peer, tag, [v for name in names for v in self._value(name, peer, training)])
        elif op is Op.SEND_TIED_GRADIENT:
            call.send(peer, tag, list(map(self._take_gradient, names)))
        elif op is Op.RECEIVE_TIED:
            values = call.receive(peer, tag)
            for name, trainable, value in zip(names, values[::2], values[1::2], strict=True):
                self._state.materialise(name, call.device)
                self._state[name].requires_grad_(trainable).grad = None
                if value is not None:
                    self._state[name].detach().copy_(value)
        else:
            for name, gradient in zip(names, call.receive(peer, tag), strict=True):
                if gradient is not None:
                    total, own = torch.empty_like(self._state[name]), self._state[name].grad
                    total.copy_(gradient)
                    self._state[name].grad = total if own is None else total.add_(own)

    def _value(self, name: str, peer: int, training: bool) -> tuple[bool, Tensor | None]:
        """Whether the tensor trains, and its value unless the peer has that already."""
        tensor = self._state[name]
        now: Hashable = None  # it keeps changing
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            # Reading it all would take too long. The sample shows most writes through `.data`.
            values = tensor.detach().flatten()
            now = (
                tensor.data_ptr(),
                tensor._version,
                digest(values[:: 1 + len(values) // _SAMPLED]),
            )
        elif not (training and tensor.requires_grad):
            now = digest(tensor)
        before, self._sent[peer, name] = self._sent.get((peer, name)), now
        return tensor.requires_grad, None if now and now == before else tensor

    def _take_gradient(self, name: str) -> Tensor | None:
        gradient, self._state[name].grad = self._state[name].grad, None
        return None if gradient is None else gradient.to_dense()
