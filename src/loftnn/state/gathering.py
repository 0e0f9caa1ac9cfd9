"""Bringing whole entries to the lowest rank, and handing them out from there."""

from collections.abc import Iterator
from typing import Any

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState
from loftnn.runtime.ownership import Holders, whole_on
from loftnn.state.store import MemoryBudget, rows_of
from loftnn.state.transfer import (
    Arrivals,
    Entry,
    Parts,
    Read,
    is_whole,
    joined,
    moves_for,
    parts_of,
    transfer,
)


def gather(
    call: Call,
    parts: Parts,
    state: ModelState,
    read: Read,
    budget: MemoryBudget,
    streams: bool = False,
) -> Iterator[tuple[str, Entry]]:
    """Yields each entry on the lowest rank, once it is whole. All ranks run it to its end.

    `streams` is as for `transfer`.
    """
    slices = budget.store()
    moves = moves_for(parts, whole_on(parts, [0]))
    for name, rows, entry in transfer(call, moves, state, read, streams):
        if rows is None:
            yield name, entry
            continue
        slices.put(name, rows, joined(entry, call.device))
        if is_whole([(0, found) for found in slices.parts(name)], state[name]):
            yield name, slices.get(name)
            slices.discard(name)


def scatter(call: Call, wanted: Holders, state: ModelState, read: Any, source: int = 0) -> Arrivals:
    """Yields this rank's rows of each entry. On `source`, `read(name)` gives a whole one."""
    moves = moves_for(parts_of(whole_on(wanted, [source])), wanted)
    return transfer(call, moves, state, lambda name, rows: rows_of(read(name), rows))
