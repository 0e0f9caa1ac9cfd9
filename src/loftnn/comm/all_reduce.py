"""Summing a tensor over ranks, so that all of them end with the same bits.

The ranks are given as sites. Each site sums at its first rank, those form a ring, and each hands
the result back to its site. So one site is a star, and sites of one rank each are a plain ring.
"""

from collections.abc import Sequence

from loftnn.comm.call import Call
from loftnn.comm.summand import Summand

Route = Sequence[Sequence[int]]


def all_reduce(call: Call, route: Route, tag: str, summand: Summand) -> None:
    """Sums in place. The codec is for the ring, or for a star's links if there is no ring."""
    leaders, flat = [site[0] for site in route], summand.values
    leader, *members = next(site for site in route if call.rank in site)
    inside = summand if len(leaders) == 1 else Summand(flat)
    if call.rank != leader:
        call.send(leader, tag, inside.encode())
        flat.copy_(inside.decode(call.receive(leader, tag)))
        return
    for member in members:
        flat += inside.decode(call.receive(member, tag))
    if len(leaders) > 1:
        _around(call, leaders, tag, summand)
    result = inside.encode() if members else []
    for member in members:
        call.send(member, tag, result)


def _around(call: Call, ring: list[int], tag: str, summand: Summand) -> None:
    count, place = len(ring), ring.index(call.rank)
    after, before = ring[(place + 1) % count], ring[place - 1]
    if count == 2:
        # As many bytes as a ring, in one hop. a + b has the bits of b + a.
        call.send(after, tag, summand.encode())
        summand.values.add_(summand.decode(call.receive(before, tag)))
        return
    chunks = summand.split(count)
    for hop in range(2 * (count - 1)):
        if hop < count:  # later, a finished chunk is passed on as it came
            message = chunks[(place - hop) % count].encode()
        call.send(after, f"{tag}, hop {hop}", message)
        message = call.receive(before, f"{tag}, hop {hop}")
        filled = chunks[(place - hop - 1) % count]
        if hop < count - 1:
            filled.values.add_(filled.decode(message))
        else:
            filled.values.copy_(filled.decode(message))
