"""Summing a tensor over ranks, so that all of them end with the same bits.

The ranks are given as sites. Each site sums at its first rank, those form a ring, and each hands
the result back to its site. So one site is a star, and sites of one rank each are a plain ring.
"""

from collections.abc import Sequence
from typing import Any

import torch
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

    `residual` keeps what encoding lost on this rank, and the next sum makes up for it (error
    feedback; Seide et al., 1-Bit Stochastic Gradient Descent, 2014).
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
    if codec is None or residual is None:
        return encode([values], codec)
    message = encode([values.add_(residual)], codec)
    # An overflow must not spoil the steps after it.
    torch.sub(values, _decoded(message), out=residual).nan_to_num_(0, 0, 0)
    return message


def _final(values: Tensor, codec: str | None, residual: Tensor | None) -> list[Any]:
    """Encodes a message, and leaves in `values` what the other ranks will decode from it."""
    message = _encoded(values, codec, residual)
    if codec:
        values.copy_(_decoded(message))
    return message


def _decoded(message: list[Any]) -> Tensor:
    values: Tensor = decode(message)[0]
    return values
