"""Moving state between ranks by name and rows: for plans, checkpoints, recovery and merges."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState

Rows = range | None  # None is the whole tensor
# For each tensor, the ranks that hold it, each with its rows.
Holders = Mapping[str, Mapping[int, Rows]]
# The same, where a rank may have several parts.
Parts = Mapping[str, Sequence[tuple[int, Rows]]]

_MOST_BYTES_UNDER_WAY = 16 << 20  # from one rank to another


class Move(NamedTuple):
    name: str
    rows: Rows
    source: int
    sink: int


def parts_of(holders: Holders) -> Parts:
    return {name: list(ranks.items()) for name, ranks in holders.items()}


def moves_for(parts: Parts, wanted: Holders) -> list[Move]:
    """What a rank has already, it moves to itself."""
    return [
        Move(name, found, source, sink)
        for name, sinks in wanted.items()
        for sink, rows in sinks.items()
        for source, found in sources(parts[name], sink, rows)
    ]


def sources(
    parts: Sequence[tuple[int, Rows]], sink: int, wanted: Rows
) -> Iterator[tuple[int, Rows]]:
    """Who gives which rows, in their order. It ends at the first row that nobody has."""
    parts = sorted(parts, key=lambda part: part[0] != sink)
    if whole := [rank for rank, held in parts if held is None]:
        yield whole[0], wanted
        return
    row, end = (0, float("inf")) if wanted is None else (wanted.start, wanted.stop)
    while row < end and (having := [(rank, held) for rank, held in parts if held and row in held]):
        rank, held = having[0]
        yield rank, range(row, row := int(min(held.stop, end)))


def is_whole(parts: Sequence[tuple[int, Rows]], tensor: Tensor) -> bool:
    found = [rows for _, rows in sources(parts, 0, None)]
    return bool(found) and (found[-1] is None or found[-1].stop == len(tensor))


def carry_out(
    call: Call,
    moves: Sequence[Move],
    state: ModelState,
    read: Callable[[str, Rows], Sequence[Any]],
    take: Callable[[str, Rows, list[Any]], None],
) -> None:
    """Every rank calls this with the same moves. Sources `read` values, and sinks `take` them.

    A source stays only a little ahead of its sink, so no rank needs memory for all of it.
    """
    under_way: dict[int, deque[tuple[str, int]]] = defaultdict(deque)
    for number, (name, rows, source, sink) in enumerate(_interleaved(moves, state)):
        tag = f"{name}, move {number}"
        if call.rank == source == sink:
            take(name, rows, list(read(name, rows)))
        elif call.rank == source:
            queue = under_way[sink]
            while sum(size for _, size in queue) > _MOST_BYTES_UNDER_WAY:
                call.receive(sink, f"room after {queue.popleft()[0]}")
            values = read(name, rows)
            call.send(sink, tag, values)
            queue.append((tag, sum(value.nbytes for value in values if isinstance(value, Tensor))))
        elif call.rank == sink:
            take(name, rows, call.receive(source, tag))
            call.send(source, f"room after {tag}", [])


def _interleaved(moves: Sequence[Move], state: ModelState) -> list[Move]:
    """All ranks keep to one order, in which every link gets its turn."""
    counts: dict[tuple[int, int], int] = defaultdict(int)
    places, parameters = [], set(state.parameters)
    for move in moves:
        places.append(counts[move.source, move.sink])
        if move.name in parameters:  # a buffer may have another size on each rank
            counts[move.source, move.sink] += state[move.name].nbytes
    return [moves[n] for n in sorted(range(len(moves)), key=places.__getitem__)]
