"""Tensors that stages on several ranks use. The owner sends each value, and gets the gradients."""

import itertools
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

    def compare(self, call: Call, names: Collection[str]) -> None:
        """Every rank calls this. A frozen parameter that a rank has already need never travel."""
        tensors = {name: self._state[name] for name in names}
        frozen = {n: t for n, t in tensors.items() if _is_frozen(t) and not t.is_meta}
        digests = call.exchange({name: digest(tensor) for name, tensor in frozen.items()})
        for (peer, theirs), name in itertools.product(enumerate(digests), frozen):
            if theirs.get(name) == digests[call.rank][name]:
                self._sent[peer, name] = _signature(frozen[name])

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
        if _is_frozen(tensor):
            now = _signature(tensor)
        elif not (training and tensor.requires_grad):
            now = digest(tensor)
        before, self._sent[peer, name] = self._sent.get((peer, name)), now
        return tensor.requires_grad, None if now and now == before else tensor

    def _take_gradient(self, name: str) -> Tensor | None:
        gradient, self._state[name].grad = self._state[name].grad, None
        return None if gradient is None else gradient.to_dense()


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _signature(tensor: Tensor) -> Hashable:
    """Changes with the tensor, but reads little. The sample shows most writes through `.data`."""
    values = tensor.detach().flatten()
    return tensor.data_ptr(), tensor._version, digest(values[:: 1 + len(values) // _SAMPLED])
