"""Which ranks hold each parameter and buffer, and moving them when that changes."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from loftnn.comm.packing import digest
from loftnn.comm.transport import Call
from loftnn.errors import PlanError
from loftnn.graph.state import ModelState

Holders = Mapping[str, Sequence[int]]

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


def fetch(call: Call, state: ModelState, holders: Holders, wanted: Holders) -> dict[str, Tensor]:
    """Every rank calls this, and gets the true value of what it wants and lacks, on the CPU.

    A tensor travels only if the rank's own copy differs, which spares slow links a broadcast.
    """
    moves = [
        (name, holders[name][0], rank)
        for name, ranks in wanted.items()
        for rank in ranks
        if rank not in holders[name]
    ]
    involved = {name for name, source, sink in moves if call.rank in (source, sink)}
    digests = call.exchange({n: digest(state[n]) for n in involved if not state[n].is_meta})
    arrived = {}
    for name, source, sink in moves:
        if call.rank in (source, sink) and digests[source][name] != digests[sink].get(name):
            if call.rank == source:
                call.drain(sink, _MOST_BYTES_UNDER_WAY)
                call.send(sink, name, [state[name]])
            else:
                arrived[name] = call.receive(source, name)[0].cpu()
    return arrived


def settle(
    state: ModelState, arrived: Mapping[str, Tensor], kept: Collection[str], device: torch.device
) -> None:
    """Takes what arrived, keeps `kept` on the device, and lets go of all other parameters."""
    with torch.no_grad():
        for name in state.parameters:
            if name not in kept and not state[name].is_meta:
                state.replace(name, torch.empty_like(state[name], device="meta"))
        for name in (*kept, *state.buffers):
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
