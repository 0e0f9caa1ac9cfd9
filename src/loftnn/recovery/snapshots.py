"""Copies of each rank's state on other ranks, sent while training goes on."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.cluster import Cluster
from loftnn.comm.transport import Transport
from loftnn.engine.engine import Engine
from loftnn.engine.training_state import Snapshot, copy_into, is_frozen
from loftnn.errors import LoftError
from loftnn.net.background import Reassembler, send_in_background
from loftnn.net.packing import digest, pack
from loftnn.runtime.ownership import Holders, Rows
from loftnn.serialization import from_json, to_json
from loftnn.state.store import Frozen, MemoryBudget, StateStore
from loftnn.state.transfer import Entry, Move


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
    """This rank's snapshots by version. The copies of the `pending` one may still be under way.

    Snapshots share a frozen tensor while it stays the same, and it travels only once.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self.kept: dict[int, Snapshot] = {}
        self.pending: int | None = None
        self._arrived: Counter[int] = Counter()  # entries, by the number of their spread
        self._spreads = self._expected = 0
        self._sent: set[tuple[Move, str]] = set()  # the frozen tensors that their keepers have

    def at(self, version: int) -> Snapshot:
        """The snapshot of that version, which is empty if it is new."""
        with self._lock:
            if version not in self.kept:
                self.kept[version] = Snapshot(self._budget.store())
            return self.kept[version]

    def copy(self, engine: Engine) -> None:
        """Adds this rank's own parts to the snapshot of the present version."""
        snapshot, values = self.at(engine.progress.version), self._budget.store()

        def put(name: str, rows: Rows, entry: Entry) -> None:
            if not is_frozen(engine, name):
                return snapshot.store.put(name, rows, entry)
            earlier = self._frozen(name, rows)
            # Comparing is several times quicker than hashing.
            frozen = next(
                (x for x in earlier if _is_same(x.store.get(name, rows)[0], entry[1])), None
            )
            if not (frozen or (frozen := self._find(name, rows, found := digest(entry[1])))):
                values.put(name, rows, entry[1:])
                frozen = Frozen(found, values)
            snapshot.store.put_frozen(name, rows, pack(entry[:1]), frozen)

        copy_into(snapshot, engine, put)

    def digests(self) -> list[list[Any]]:
        """The name and the digest of each whole frozen tensor that this rank has, as JSON."""
        with self._lock:
            found = [
                item for kept in self.kept.values() for item in list(kept.store.frozen.items())
            ]
        return [[name, frozen.digest] for (name, rows), frozen in found if rows is None]

    def assume_sent(self, moves: Sequence[Move], digests: Sequence[Any]) -> None:
        """Takes note of the `digests` of each rank, so that the next spread leaves those out."""
        known = list(map(dict, digests))
        self._sent = {
            (m, known[m.sink][m.name]) for m in moves if m.name in known[m.sink] and not m.rows
        }

    def _frozen(self, name: str, rows: Rows) -> list[Frozen]:
        with self._lock:
            found = [snapshot.store.frozen.get((name, rows)) for snapshot in self.kept.values()]
        return list(dict.fromkeys(filter(None, reversed(found))))

    def _find(self, name: str, rows: Rows, wanted: str) -> Frozen | None:
        return next(
            (frozen for frozen in self._frozen(name, rows) if frozen.digest == wanted), None
        )

    def keep_only(self, versions: range) -> None:
        with self._lock:
            self.kept = {number: found for number, found in self.kept.items() if number in versions}

    def listen(self, transport: Transport) -> None:
        """Stores the copies that arrive on that transport from now on."""

        def store(_sender: int, label: list[Any], packed: Tensor) -> None:
            number, version, name, rows, frozen, is_value = from_json(label, classes=[range])
            try:
                if is_value:  # the rest of its entry follows
                    return values[number].put_packed(name, rows, packed)
                if frozen:
                    found = self._find(name, rows, frozen) or Frozen(frozen, values[number])
                    self.at(version).store.put_frozen(name, rows, packed, found)
                else:
                    self.at(version).store.put_packed(name, rows, packed)
                with self._lock:
                    arrived[number] += 1
            except LoftError as error:
                transport.broadcast_error(error)
            transport.mailbox.wake()

        arrived = self._arrived = Counter()
        values = self._values = defaultdict[int, StateStore](self._budget.store)  # by spread
        transport.on_background, self.pending, self._spreads = Reassembler(store).take, None, 0

    def spread(self, version: int, moves: Sequence[Move], over: Transport, links: Cluster) -> None:
        """Starts to send this rank's copies, and does not wait.

        Every rank calls this, once its own parts are stored and the last spread has arrived on all.
        """
        self.pending, store = version, self.at(version).store
        self._arrived.pop(self._spreads, None)
        self._values.pop(self._spreads, None)
        own = {move: store.frozen.get(move[:2]) for move in moves if move.source == over.rank}
        known, self._sent = self._sent, {(m, found.digest) for m, found in own.items() if found}
        self._expected = sum(move.sink == over.rank for move in moves)
        number = self._spreads = self._spreads + 1

        def blobs(sink: int) -> Iterator[tuple[Any, Tensor]]:
            for move, frozen in own.items():
                if move.sink == sink:
                    name, rows = move[:2]
                    label = to_json([number, version, name, rows], classes=[range])
                    if frozen and (move, frozen.digest) not in known:
                        yield [*label, frozen.digest, True], frozen.store.packed(name, rows)
                    yield [*label, frozen and frozen.digest, False], store.packed(name, rows)

        for sink in {move.sink for move in own}:
            pair = (over.rank, sink)
            rate, delay = links.bytes_per_second[pair], links.delay_seconds[pair]
            args = (over.link(sink), blobs(sink), rate, delay, sink in over.slow_peers)
            threading.Thread(
                target=send_in_background, args=args, name="loftnn-snapshot", daemon=True
            ).start()

    def has_arrived(self) -> bool:
        """Whether this rank has all the copies of the pending snapshot that it is to get."""
        return self.pending is not None and self._arrived[self._spreads] == self._expected


def _is_same(stored: Tensor, value: Tensor) -> bool:
    is_alike = (stored.shape, stored.dtype, stored.device) == (
        value.shape,
        value.dtype,
        value.device,
    )
    return is_alike and torch.equal(stored, value)
