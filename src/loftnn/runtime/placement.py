"""Which ranks hold each parameter and buffer, and moving them when that changes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from loftnn.comm.packing import digest
from loftnn.comm.transport import Call
from loftnn.errors import PlanError
from loftnn.graph.state import ModelState
from loftnn.planning.pieces import shared_rows

# For each tensor, the ranks that hold it, each with its rows, or with None for all.
Holders = Mapping[str, Mapping[int, range | None]]

_MOST_BYTES_UNDER_WAY = 64 << 20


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
    moves = [
        (name, source, sink, rows)
        for name, sinks in wanted.items()
        for sink, part in sinks.items()
        if sink not in holders[name] or holders[name][sink] != part
        for source, rows in _sources(holders[name], sink, part)
    ]

    def own(name: str, rows: range | None) -> Tensor:
        if held := holders[name].get(call.rank):
            assert rows is not None
            return state.slices[name].detach()[rows.start - held.start : rows.stop - held.start]
        return state[name].detach()[... if rows is None else slice(rows.start, rows.stop)]

    involved = {name for name, source, sink, _ in moves if call.rank in (source, sink)}
    digests = call.exchange({n: digest(state[n]) for n in involved if not state[n].is_meta})
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for name, source, sink, rows in moves:
        same = source == sink or digests[source].get(name, "") == digests[sink].get(name)
        if call.rank == sink and not same:
            parts[name].append(call.receive(source, name)[0].cpu())
        elif call.rank == sink and rows is not None:
            parts[name].append(own(name, rows).to("cpu", copy=True))
        elif call.rank == source and not same:
            call.drain(sink, _MOST_BYTES_UNDER_WAY)
            call.send(sink, name, [own(name, rows)])
    return {name: torch.cat(found) if len(found) > 1 else found[0] for name, found in parts.items()}


def _sources(
    holders: Mapping[int, range | None], sink: int, wanted: range | None
) -> Iterator[tuple[int, range | None]]:
    """Who gives which rows, in their order."""
    for rank, held in holders.items():
        if held is None:
            yield sink if sink in holders else rank, wanted
            return
        rows = held if wanted is None else shared_rows(held, wanted)
        if rows:
            yield rank, rows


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
