"""Operations of a group of ranks, over their links."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from loftnn.comm.transport import Call


def all_reduce(call: Call, ranks: Sequence[int], tag: str, flat: Tensor) -> None:
    """Sums `flat` over `ranks` in place. All of them end with the same bits."""
    count, place = len(ranks), ranks.index(call.rank)
    after, before = ranks[(place + 1) % count], ranks[place - 1]
    if count == 2:
        # As many bytes as a ring, in one hop. a + b has the bits of b + a.
        call.send(after, tag, [flat])
        flat += call.receive(before, tag)[0]
        return
    chunks = flat.tensor_split(count)
    for hop in range(2 * (count - 1)):
        call.send(after, f"{tag}, hop {hop}", [chunks[(place - hop) % count]])
        (arrived,) = call.receive(before, f"{tag}, hop {hop}")
        chunk = chunks[(place - hop - 1) % count]
        if hop < count - 1:
            chunk += arrived
        else:
            chunk.copy_(arrived)


def offer_buffers(
    call: Call, ranks: Sequence[int], changed: Mapping[str, Tensor], weight: float
) -> None:
    """Sends the buffers that this replica changed to the others. `merge_buffers` follows."""
    for peer in ranks:
        if peer != call.rank:
            call.send(peer, "buffers", [weight, list(changed), *changed.values()])


def merge_buffers(
    call: Call, ranks: Sequence[int], changed: Mapping[str, Tensor], weight: float
) -> dict[str, Tensor]:
    """One value for each buffer that any replica changed, with the same bits on all.

    Floats are averaged by weight. Others come from the first replica that changed them.
    """
    offers: dict[str, list[tuple[float, Tensor]]] = {}
    for peer in ranks:
        if peer == call.rank:
            share, names, values = weight, list(changed), list(changed.values())
        else:
            share, names, *values = call.receive(peer, "buffers")
        for name, value in zip(names, values, strict=True):
            offers.setdefault(name, []).append((share, value))
    return {name: _merged(values) for name, values in offers.items()}


def _merged(offers: list[tuple[float, Tensor]]) -> Tensor:
    first = offers[0][1]
    if not first.is_floating_point() or all(torch.equal(first, value) for _, value in offers[1:]):
        return first
    total = sum(weight for weight, _ in offers)
    mean = torch.zeros_like(first, dtype=torch.float64)
    for weight, value in offers:
        mean += value.double() * (weight / total)
    return mean.to(first.dtype)
