"""Summing a tensor over ranks, so that all of them end with the same bits.

The ranks are given as sites. Each site sums at its first rank, those form a ring, and each hands
the result back to its site. So one site is a star, and sites of one rank each are a plain ring.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.codecs import decode, encode

Route = Sequence[Sequence[int]]


def all_reduce(
    call: Call,
    route: Route,
    tag: str,
    flat: Tensor,
    codec: str | None = None,
    residual: Tensor | None = None,
) -> None:
    """Sums `flat` in place. `codec` is for the ring, or for a star's links if there is no ring.

    What encoding loses on this rank is added to `residual`, so that a later sum can make up for it
    (error feedback; Seide et al., 1-Bit Stochastic Gradient Descent, 2014).
    """
    leaders = [site[0] for site in route]
    leader, *members = next(site for site in route if call.rank in site)
    inside = codec if len(leaders) == 1 else None
    if call.rank != leader:
        call.send(leader, tag, _encoded(flat, inside, residual))
        flat.copy_(_decoded(call.receive(leader, tag)))
        return
    for member in members:
        flat += _decoded(call.receive(member, tag))
    if len(leaders) > 1:
        _around(call, leaders, tag, flat, codec, residual)
    result = _final(flat, inside, residual) if members else []
    for member in members:
        call.send(member, tag, result)


def _around(
    call: Call, ring: list[int], tag: str, flat: Tensor, codec: str | None, residual: Tensor | None
) -> None:
    count, place = len(ring), ring.index(call.rank)
    after, before = ring[(place + 1) % count], ring[place - 1]
    if count == 2:
        # As many bytes as a ring, in one hop. a + b has the bits of b + a.
        call.send(after, tag, _final(flat, codec, residual))
        flat += _decoded(call.receive(before, tag))
        return
    chunks = flat.tensor_split(count)
    residuals = [None] * count if residual is None else residual.tensor_split(count)
    for hop in range(2 * (count - 1)):
        sent, filled = (place - hop) % count, chunks[(place - hop - 1) % count]
        if hop < count:  # later, a finished chunk is passed on as it came
            pack = _final if hop == count - 1 else _encoded
            message = pack(chunks[sent], codec, residuals[sent])
        call.send(after, f"{tag}, hop {hop}", message)
        message = call.receive(before, f"{tag}, hop {hop}")
        if hop < count - 1:
            filled += _decoded(message)
        else:
            filled.copy_(_decoded(message))


def _encoded(values: Tensor, codec: str | None, residual: Tensor | None) -> list[Any]:
    message = encode([values], codec)
    if codec and residual is not None:
        _hold_back(values, _decoded(message), residual)
    return message


def _final(values: Tensor, codec: str | None, residual: Tensor | None) -> list[Any]:
    """Encodes a message, and leaves in `values` what the other ranks will decode from it."""
    message = encode([values], codec)
    if codec:
        decoded = _decoded(message)
        if residual is not None:
            _hold_back(values, decoded, residual)
        values.copy_(decoded)
    return message


def _hold_back(values: Tensor, sent: Tensor, residual: Tensor) -> None:
    residual += (values - sent).nan_to_num_(0, 0, 0)  # an overflow must not spoil later steps


def _decoded(message: list[Any]) -> Tensor:
    values: Tensor = decode(message)[0]
    return values
