"""Copies of each rank's state on other ranks, sent while training goes on."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from loftnn.cluster import Cluster
from loftnn.comm.transport import Transport
from loftnn.engine.training_state import Snapshot
from loftnn.errors import LoftError
from loftnn.net.background import Reassembler, send_in_background
from loftnn.runtime.ownership import Holders
from loftnn.serialization import from_json, to_json
from loftnn.state.store import MemoryBudget
from loftnn.state.transfer import Move


def copies_for(holders: Holders, count: int, copies: int) -> list[Move]:
    """The moves that get each part to `copies` more of `count` ranks. Replicas count as copies.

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


class Snapshots:
    """This rank's snapshots by version. The copies of the `pending` one may still be under way."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self.kept: dict[int, Snapshot] = {}
        self.pending: int | None = None
        self._arrived: Counter[int] = Counter()  # entries, by the number of their spread
        self._spreads = self._expected = 0

    def at(self, version: int) -> Snapshot:
        """The snapshot of that version, which is empty if it is new."""
        with self._lock:
            if version not in self.kept:
                self.kept[version] = Snapshot(self._budget.store())
            return self.kept[version]

    def keep_only(self, versions: range) -> None:
        with self._lock:
            self.kept = {number: found for number, found in self.kept.items() if number in versions}

    def listen(self, transport: Transport) -> None:
        """Stores the copies that arrive on that transport from now on."""

        def store(_sender: int, label: list[Any], packed: Tensor) -> None:
            number, version, name, rows = from_json(label, classes=[range])
            try:
                self.at(version).store.put_packed(name, rows, packed)
                with self._lock:
                    arrived[number] += 1
            except LoftError as error:
                transport.broadcast_error(error)
            transport.mailbox.wake()

        arrived = self._arrived = Counter()
        transport.on_background, self.pending, self._spreads = Reassembler(store).take, None, 0

    def spread(self, version: int, moves: Sequence[Move], over: Transport, links: Cluster) -> None:
        """Starts to send this rank's copies, and does not wait.

        Every rank calls this, once its own parts are stored and the last spread has arrived on all.
        """
        self.pending, store = version, self.at(version).store
        self._arrived.pop(self._spreads, None)
        self._expected = sum(move.sink == over.rank for move in moves)
        number = self._spreads = self._spreads + 1

        def blobs(sink: int) -> Iterator[tuple[Any, Tensor]]:
            for name, rows, *ends in moves:
                if ends == [over.rank, sink]:
                    label = to_json([number, version, name, rows], classes=[range])
                    yield label, store.packed(name, rows)

        for sink in {move.sink for move in moves if move.source == over.rank}:
            pair = (over.rank, sink)
            rate, delay = links.bytes_per_second[pair], links.delay_seconds[pair]
            args = (over.link(sink), blobs(sink), rate, delay)
            threading.Thread(
                target=send_in_background, args=args, name="loftnn-snapshot", daemon=True
            ).start()

    def has_arrived(self) -> bool:
        """Whether this rank has all the copies of the pending snapshot that it is to get."""
        return self.pending is not None and self._arrived[self._spreads] == self._expected
