"""Copies of state, kept in memory while there is room, and else in a file without a name."""

import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from loftnn.errors import LoftError
from loftnn.net.packing import pack, unpack
from loftnn.runtime.ownership import Rows
from loftnn.state.transfer import Arrivals, Entry, sources


class MemoryBudget:
    """The memory that a rank's stores may take together."""

    def __init__(self) -> None:
        self._limit_bytes = 0.0
        self._stores = weakref.WeakSet[StateStore]()
        self.lock = threading.RLock()

    def resize(self, limit_bytes: float) -> None:
        with self.lock:
            self._limit_bytes = limit_bytes
            for store in list(self._stores):
                if not self.fits(0):
                    store.spill()

    def fits(self, size_bytes: int) -> bool:
        return sum(store.memory_bytes for store in self._stores) + size_bytes <= self._limit_bytes

    def store(self) -> "StateStore":
        with self.lock:
            self._stores.add(store := StateStore(self))
            return store


class Frozen(NamedTuple):
    """A tensor that several stores share: its digest, and the store that has it."""

    digest: str
    store: "StateStore"


class StateStore:
    """Holds copies of entries by name and rows. Any thread may use it.

    An entry here is JSON, and then tensors. Those with as many rows and dimensions as the first
    tensor are cut and joined with it. An entry in `frozen` has its tensor in another store.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.memory_bytes = budget, 0
        self._packed: dict[str, dict[Rows, Tensor | range]] = {}  # or where it is in the file
        self._file: IO[bytes] | None = None
        self.frozen: dict[tuple[str, Rows], Frozen] = {}

    def parts(self, name: str) -> list[Rows]:
        with self._budget.lock:
            return list(self._packed.get(name, ()))

    def contents(self) -> dict[str, list[Rows]]:
        """The parts that are here, by name."""
        with self._budget.lock:
            return {name: list(parts) for name, parts in self._packed.items()}

    def put(self, name: str, rows: Rows, entry: Sequence[Any]) -> None:
        self.put_packed(name, rows, pack(entry))

    def put_frozen(self, name: str, rows: Rows, facts: Tensor, frozen: Frozen) -> None:
        """Puts an entry of which only the JSON is here, packed."""
        with self._budget.lock:
            self.put_packed(name, rows, facts)
            self.frozen[name, rows] = frozen

    def put_all(self, entries: Arrivals) -> None:
        for name, rows, entry in entries:
            self.put(name, rows, entry)

    def put_packed(self, name: str, rows: Rows, packed: Tensor) -> None:
        with self._budget.lock:
            self.frozen.pop((name, rows), None)
            parts = self._packed.setdefault(name, {})
            if isinstance(old := parts.pop(rows, None), Tensor):
                self.memory_bytes -= len(old)
            if self._budget.fits(len(packed)):
                parts[rows] = packed
                self.memory_bytes += len(packed)
            else:
                parts[rows] = self._write(packed, old if isinstance(old, range) else None)

    def packed(self, name: str, rows: Rows) -> Tensor:
        """The bytes of a part, which must have been put with exactly those rows."""
        with self._budget.lock:
            if isinstance(place := self._packed[name][rows], Tensor):
                return place
            assert self._file is not None
            packed = torch.empty(len(place), dtype=torch.uint8, device="cpu")
            self._file.seek(place.start)
            self._file.readinto(packed.numpy())  # type: ignore[attr-defined]
            return packed

    def get(self, name: str, rows: Rows = None) -> Entry:
        """The entry, cut or joined from the parts here. Its tensors must not be written to."""
        parts = self.parts(name)
        if rows in parts:
            return self._part(name, rows)
        found = [
            _cut(self._part(name, parts[number]), parts[number], some)
            for number, some in sources(list(enumerate(parts)), 0, rows)
        ]
        (first, by_rows), entries = found[0], [entry for entry, _ in found]
        return [
            torch.cat([entry[place] for entry in entries]) if split and len(found) > 1 else value
            for place, (value, split) in enumerate(zip(first, by_rows, strict=True))
        ]

    def _part(self, name: str, rows: Rows) -> Entry:
        frozen = self.frozen.get((name, rows))
        return unpack(self.packed(name, rows)) + (frozen.store.get(name, rows) if frozen else [])

    def discard(self, name: str) -> None:
        with self._budget.lock:
            parts = self._packed.pop(name, {}).values()
            self.memory_bytes -= sum(len(part) for part in parts if isinstance(part, Tensor))

    def spill(self) -> None:
        """Moves all entries from memory to the file."""
        for parts in self._packed.values():
            for rows, place in parts.items():
                if isinstance(place, Tensor):
                    parts[rows] = self._write(place, None)
                    self.memory_bytes -= len(place)

    def _write(self, packed: Tensor, free: range | None) -> range:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            reusable = free is not None and len(free) >= len(packed)
            start = self._file.seek(free.start) if free and reusable else self._file.seek(0, 2)
            self._file.write(packed.numpy().data)
            self._file.flush()
        except OSError as error:
            raise LoftError(
                f"A copy of the training state fits neither this rank's memory nor "
                f"{tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a disk with room."
            ) from None
        return range(start, start + len(packed))


def rows_of(whole: Entry, rows: Rows) -> Entry:
    return whole if rows is None else _cut(whole, None, rows)[0]


def _cut(entry: Entry, held: Rows, wanted: Rows) -> tuple[Entry, list[bool]]:
    """The `wanted` rows of an entry, and which of its values are split by rows."""
    assert wanted is not None
    first, start = entry[1], wanted.start - (held.start if held else 0)
    by_rows = [
        isinstance(value, Tensor) and value.dim() == first.dim() and len(value) == len(first)
        for value in entry
    ]
    pairs = zip(entry, by_rows, strict=True)
    return [v[start : start + len(wanted)] if split else v for v, split in pairs], by_rows
