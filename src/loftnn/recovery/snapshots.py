"""Copies of each rank's state on other ranks, sent while training goes on."""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from loftnn.cluster import Cluster
from loftnn.comm.call import Call
from loftnn.comm.transport import Transport
from loftnn.errors import LoftError
from loftnn.graph.state import ModelState
from loftnn.net.background import Reassembler, send_in_background
from loftnn.state.store import MemoryBudget, StateStore
from loftnn.state.transfer import Holders, Move, Parts, Rows, is_whole


@dataclass
class Snapshot:
    """This rank's parts of the state at one version. `progress` is the rest of that state."""

    store: StateStore
    progress: dict[str, Any] | None = None

    def inventory(self) -> dict[str, Any]:
        store = self.store
        parts = {name: list(map(_as_json, store.parts(name))) for name in store.names()}
        return {"parts": parts, "progress": self.progress}


def gathered(inventories: Sequence[dict[str, Any] | None], state: ModelState) -> Parts | None:
    """Who has what, from each rank's inventory. None unless they add up to the whole state."""
    parts: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
    for rank, inventory in enumerate(inventories):
        for name, found in inventory["parts"].items() if inventory else ():
            parts[name] += [(rank, _as_rows(rows)) for rows in found]
    names = (*state.parameters, *state.buffers)
    return parts if all(is_whole(parts[name], state[name]) for name in names) else None


def copies_for(holders: Holders, count: int, copies: int) -> list[Move]:
    """Each part gets to `copies` more ranks than its first. Replicas count as copies.

    One goes to the next rank and one half-way round, so that neighbours can be lost together.
    """
    distances = list(dict.fromkeys([1, max(2, count // 2), *range(2, count)]))
    moves = []
    for number, (name, held) in enumerate(holders.items()):
        for rows in dict.fromkeys(rows for rows in held.values() if rows is None or rows):
            keepers = [rank for rank in held if held[rank] == rows]
            source = keepers[number % len(keepers)]
            others = dict.fromkeys((keepers[-1] + distance) % count for distance in distances)
            sinks = [rank for rank in others if rank not in keepers]
            missing = max(0, 1 + copies - len(keepers))
            moves += [Move(name, rows, source, sink) for sink in sinks[:missing]]
    return moves


@dataclass
class Snapshots:
    """By version. `pending` is the one whose copies may still be under way."""

    budget: MemoryBudget
    kept: dict[int, Snapshot] = field(default_factory=dict)
    pending: int | None = None
    # Parcels, by the number of their spread.
    _arrived: Counter[int] = field(default_factory=Counter)
    _spreads = _expected = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def at(self, version: int) -> Snapshot:
        with self._lock:
            if version not in self.kept:
                self.kept[version] = Snapshot(self.budget.store())
            return self.kept[version]

    def keep_only(self, versions: range) -> None:
        with self._lock:
            self.kept = {number: found for number, found in self.kept.items() if number in versions}

    def listen(self, transport: Transport) -> None:
        def shelve(_sender: int, label: list[Any], packed: Tensor) -> None:
            number, version, name, rows = label
            try:
                self.at(version).store.put_packed(name, _as_rows(rows), packed)
                with self._lock:
                    arrived[number] += 1
            except LoftError as error:
                transport.report(error)
            transport.mailbox.wake()

        arrived = self._arrived = Counter()
        transport.on_background, self.pending, self._spreads = Reassembler(shelve).take, None, 0

    def spread(self, version: int, moves: Sequence[Move], over: Transport, links: Cluster) -> None:
        """Every rank calls this, once its own parts are on the shelf and the last spread has
        arrived on all ranks. It does not wait."""
        self.pending, store = version, self.at(version).store
        self._arrived.pop(self._spreads, None)
        self._expected = sum(move.sink == over.rank for move in moves)
        number = self._spreads = self._spreads + 1

        def parcels(sink: int) -> Iterator[tuple[Any, Tensor]]:
            for name, rows, *ends in moves:
                if ends == [over.rank, sink]:
                    yield [number, version, name, _as_json(rows)], store.packed(name, rows)

        for sink in {move.sink for move in moves if move.source == over.rank}:
            link = [
                table[over.rank, sink] for table in (links.bytes_per_second, links.delay_seconds)
            ]
            work = functools.partial(send_in_background, over.link(sink), parcels(sink), *link)
            threading.Thread(target=work, name="loftnn-snapshot", daemon=True).start()

    def has_arrived(self) -> bool:
        """All of the pending one that this rank is to get."""
        return self.pending is not None and self._arrived[self._spreads] == self._expected

    def await_arrival(self, call: Call) -> None:
        call.wait_until(self.has_arrived, "a snapshot")


def _as_json(rows: Rows) -> list[int] | None:
    return None if rows is None else [rows.start, rows.stop]


def _as_rows(data: list[int] | None) -> Rows:
    return None if data is None else range(*data)
