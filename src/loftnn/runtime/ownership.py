"""Which stage owns each of a model's tensors, and which ranks hold which of its rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from loftnn.errors import PlanError
from loftnn.graph.state import ModelState

Rows = range | None  # None is the whole tensor
# For each tensor, the ranks that hold it, each with its rows.
Holders = Mapping[str, Mapping[int, Rows]]


def whole_on(names: Iterable[str], ranks: Sequence[int]) -> Holders:
    """Holders by which each of `ranks` has all of each tensor."""
    return dict.fromkeys(names, dict.fromkeys(ranks))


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
