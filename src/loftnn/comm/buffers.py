"""Keeping the buffers of replicas equal."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from loftnn.comm.call import Call


def offer_buffers(
    call: Call,
    ranks: Sequence[int],
    changed: Mapping[str, Tensor],
    weight: float,
    tag: str = "buffers",
) -> None:
    """Sends the buffers that this replica changed to the others. `merge_buffers` follows."""
    for peer in ranks:
        if peer != call.rank:
            call.send(peer, tag, [weight, list(changed), *changed.values()])


def merge_buffers(
    call: Call,
    ranks: Sequence[int],
    changed: Mapping[str, Tensor],
    weight: float,
    before: Mapping[str, Tensor],
    tag: str = "buffers",
) -> dict[str, Tensor]:
    """One value for each buffer that any replica changed, with the same bits on all.

    Floats are averaged by weight. Others come from the first replica that changed them.
    """
    offers = []
    for peer in ranks:
        if peer == call.rank:
            offers.append((weight, changed))
        else:
            share, names, *values = call.receive(peer, tag)
            offers.append((share, dict(zip(names, values, strict=True))))
    merged = {name: value for _, found in reversed(offers) for name, value in found.items()}
    for name, first in merged.items():
        parts = [(share, found.get(name, before[name])) for share, found in offers if share]
        merged[name] = merged_buffer(parts, first)
    return merged


def merged_buffer(parts: Sequence[tuple[float, Tensor]], first: Tensor) -> Tensor:
    """The weighted mean of the replicas' values, or `first` if they have none."""
    if (
        not first.is_floating_point()
        or any(value.shape != first.shape for _, value in parts)
        or all(torch.equal(value, first) for _, value in parts)
    ):
        return first
    total, mean = sum(share for share, _ in parts), torch.zeros_like(first, dtype=torch.float64)
    for share, value in parts:
        mean += value.double() * (share / total)
    return mean.to(first.dtype)
