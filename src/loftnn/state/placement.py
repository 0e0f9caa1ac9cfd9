"""Which ranks hold each parameter and buffer, and their values when that changes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.comm.call import Call
from loftnn.errors import PlanError
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.state.transfer import Holders, carry_out, moves_for, parts_of


def find_owners(state: ModelState, used: Sequence[Collection[str]]) -> dict[str, int]:
    """The first stage that uses each tensor. An unused one joins the one registered before it."""
    owners: dict[str, int] = {}
    for names in (state.parameters, state.buffers):
        stage = 0
        for name in names:
            stage = owners[name] = next((n for n, uses in enumerate(used) if name in uses), stage)
    first_at: dict[int, str] = {}
    for name in state.parameters:
        if address := state[name].data_ptr():
            other = first_at.setdefault(address, name)
            if owners[other] != owners[name]:
                raise PlanError(
                    f"{other!r} and {name!r} are two parameters on the same memory, which a cut "
                    "would separate. Tie them by assigning the Parameter itself, not its .data."
                )
    return owners


def whole_on(names: Iterable[str], ranks: Sequence[int]) -> Holders:
    return dict.fromkeys(names, dict.fromkeys(ranks))


def fetch(call: Call, state: ModelState, holders: Holders, wanted: Holders) -> dict[str, Tensor]:
    """Every rank calls this, and gets the true value of what it wants and lacks, on the CPU.

    A whole tensor travels only if the rank's own copy differs, which spares slow links a broadcast.
    """
    parts = parts_of(holders)
    moves = [
        m for m in moves_for(parts, wanted) if (m.sink, wanted[m.name][m.sink]) not in parts[m.name]
    ]

    def own(name: str, rows: range | None) -> Tensor:
        if held := holders[name].get(call.rank):
            assert rows is not None
            return state.slices[name].detach()[rows.start - held.start : rows.stop - held.start]
        return state[name].detach()[... if rows is None else slice(rows.start, rows.stop)]

    involved = {move.name for move in moves if call.rank in (move.source, move.sink)}
    digests = call.exchange({n: digest(state[n]) for n in involved if not state[n].is_meta})
    found: dict[str, dict[int, Tensor]] = defaultdict(dict)

    def take(name: str, rows: range | None, values: list[Any]) -> None:
        found[name][rows.start if rows else 0] = values[0].cpu()

    needed = []
    for move in moves:
        name, rows, source, sink = move
        if source != sink and digests[source].get(name, "") != digests[sink].get(name):
            needed.append(move)
        elif call.rank == sink and rows is not None:
            take(name, rows, [own(name, rows).to("cpu", copy=True)])
    carry_out(call, needed, state, lambda name, rows: [own(name, rows)], take)
    ordered = {name: [by_row[row] for row in sorted(by_row)] for name, by_row in found.items()}
    return {name: torch.cat(some) if len(some) > 1 else some[0] for name, some in ordered.items()}


def settle(
    state: ModelState,
    arrived: Mapping[str, Tensor],
    kept: Mapping[str, range | None],
    device: torch.device,
) -> None:
    """Takes what arrived, keeps `kept` on the device, and lets go of all other parameters."""
    slices = {}
    with torch.no_grad():
        for name, rows in kept.items():
            if rows is not None:
                empty = torch.empty_like(state[name][:0], device=device)
                data = arrived.get(name, state.slices.get(name, empty) if rows else empty)
                slices[name] = nn.Parameter(data.to(device), state[name].requires_grad)
        state.slices = slices
        for name in state.parameters:
            if (name not in kept or name in slices) and not state[name].is_meta:
                state.replace(name, torch.empty_like(state[name], device="meta"))
        for name in (name for name in (*kept, *state.buffers) if name not in slices):
            materialise(state, name, device)
            if name in arrived:
                state[name].copy_(arrived[name])


def materialise(state: ModelState, name: str, device: torch.device) -> None:
    tensor = state[name]
    if tensor.is_meta:
        state.replace(name, torch.zeros_like(tensor, device=device))
    elif tensor.device != device:
        tensor.grad = None
        state.replace(name, tensor.detach().to(device))
    if (
        isinstance(tensor, nn.Parameter)
        and (data := state.laid_out(state[name].data)).stride() != state[name].stride()
    ):
        state[name].grad = None
        state.replace(name, data)
