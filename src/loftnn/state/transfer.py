"""The one way in which state moves between ranks: by name and rows, from who has to who wants."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.runtime.ownership import Holders, Rows
from loftnn.units import dtype_name

# For each tensor, the ranks that have a part of it. Unlike in `Holders`, a rank may have several.
Parts = Mapping[str, Sequence[tuple[int, Rows]]]
# What travels for one tensor or some of its rows: JSON values and tensors.
Entry = list[Any]
Read = Callable[[str, Rows], Entry]
Arrivals = Iterator[tuple[str, Rows, Entry]]

_CHUNK_BYTES = 8 << 20


class Chunks(NamedTuple):
    """A tensor as one `like` it on meta, and its values in flat parts."""

    like: Tensor
    parts: Iterator[Tensor]


class Move(NamedTuple):
    """Some rows of one tensor's entry, on their way from the rank `source` to the rank `sink`."""

    name: str
    rows: Rows
    source: int
    sink: int


def parts_of(holders: Holders) -> Parts:
    return {name: list(ranks.items()) for name, ranks in holders.items()}


def moves_for(parts: Parts, wanted: Holders) -> list[Move]:
    """The moves that give each rank what it wants. What it has already, it moves to itself."""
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
    """Whether the parts cover all rows of the tensor."""
    found = [rows for _, rows in sources(parts, 0, None)]
    return bool(found) and (found[-1] is None or found[-1].stop == len(tensor))


def transfer(
    call: Call, moves: Sequence[Move], state: ModelState, read: Read, streams: bool = False
) -> Arrivals:
    """Sends what `read` gives for this rank's moves, and yields the entries that arrive here.

    Every rank runs this to its end, with the same moves. A source stays only a little ahead of its
    sink, so no rank needs memory for all of it. With `streams`, a large tensor comes as `Chunks`,
    which must be read in their order before the next entry.
    """
    for number, (name, rows, source, sink) in enumerate(_interleaved(moves, state)):
        tag = f"{name}, move {number}"
        if call.rank == source == sink:
            yield name, rows, read(name, rows)
        elif call.rank == sink:
            entry = _receive(call, source, tag)
            yield name, rows, entry if streams else joined(entry, call.device)
            del entry
        elif call.rank == source:
            _send(call, sink, tag, read(name, rows))


def chunks_of(value: Tensor | Chunks) -> Chunks:
    if isinstance(value, Chunks):
        return value
    parts = value.detach().reshape(-1).split(_CHUNK_BYTES // value.element_size())
    return Chunks(torch.empty(value.shape, dtype=value.dtype, device="meta"), iter(parts))


def joined(entry: Entry, device: torch.device) -> Entry:
    """The entry with a whole tensor for each of its `Chunks`."""

    def whole(value: Chunks) -> Tensor:
        tensor = torch.empty_like(value.like, device=device)
        for place, part in zip(chunks_of(tensor).parts, value.parts, strict=True):
            place.copy_(part)
        return tensor

    return [whole(value) if isinstance(value, Chunks) else value for value in entry]


def _send(call: Call, sink: int, tag: str, entry: Entry) -> None:
    """A message is a copy, so each large tensor follows the rest in several."""
    large = {n: v for n, v in enumerate(entry) if isinstance(v, Tensor) and v.nbytes > _CHUNK_BYTES}
    forms = [[n, dtype_name(value.dtype), list(value.shape)] for n, value in large.items()]
    rest = (None if n in large else value for n, value in enumerate(entry))
    call.send(sink, tag, [forms, *rest], paced=True)
    for place, value in large.items():
        for number, part in enumerate(chunks_of(value).parts):
            call.send(sink, f"{tag}, chunk {place}.{number}", [part], paced=True)


def _receive(call: Call, source: int, tag: str) -> Entry:
    def parts(place: int, like: Tensor) -> Iterator[Tensor]:
        for number in range(-(-like.nbytes // _CHUNK_BYTES)):
            yield call.receive(source, f"{tag}, chunk {place}.{number}")[0]

    forms, *entry = call.receive(source, tag)
    for place, dtype, shape in forms:
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        entry[place] = Chunks(like, parts(place, like))
    return entry


def _interleaved(moves: Sequence[Move], state: ModelState) -> list[Move]:
    """One order for all ranks to keep to, in which every link gets its turn."""
    counts: dict[tuple[int, int], int] = defaultdict(int)
    places, parameters = [], set(state.parameters)
    for move in moves:
        places.append(counts[move.source, move.sink])
        if move.name in parameters:  # a buffer may have another size on each rank
            counts[move.source, move.sink] += state[move.name].nbytes
    return [moves[n] for n in sorted(range(len(moves)), key=places.__getitem__)]


def fetch(call: Call, state: ModelState, holders: Holders, wanted: Holders) -> dict[str, Tensor]:
    """Every rank calls this, and gets the true value of what it wants and lacks, on the CPU.

    A whole tensor travels only if the rank's own copy differs, which spares slow links a broadcast.
    """
    parts = parts_of(holders)
    moves = [
        m for m in moves_for(parts, wanted) if (m.sink, wanted[m.name][m.sink]) not in parts[m.name]
    ]

    def own(name: str, rows: Rows) -> Entry:
        if held := holders[name].get(call.rank):
            assert rows is not None
            return [state.slices[name].detach()[rows.start - held.start : rows.stop - held.start]]
        return [state[name].detach()[... if rows is None else slice(rows.start, rows.stop)]]

    involved = {move.name for move in moves if call.rank in (move.source, move.sink)}
    digests = call.exchange({n: digest(state[n]) for n in involved if not state[n].is_meta})
    found: dict[str, dict[int, Tensor]] = defaultdict(dict)
    needed = []
    for move in moves:
        name, rows, source, sink = move
        if source != sink and digests[source].get(name, "") != digests[sink].get(name):
            needed.append(move)
        elif call.rank == sink and rows is not None:
            found[name][rows.start] = own(name, rows)[0].to("cpu", copy=True)
    for name, rows, (value,) in transfer(call, needed, state, own):
        found[name][rows.start if rows else 0] = value.cpu()
    ordered = {name: [by_row[row] for row in sorted(by_row)] for name, by_row in found.items()}
    return {name: torch.cat(some) if len(some) > 1 else some[0] for name, some in ordered.items()}
