"""The batches since the last whole snapshot, for a replay."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, strided

from loftnn.resilience.conditions import Conditions
from loftnn.resilience.shelf import Room, Shelf
from loftnn.trees import Structure, flatten


@dataclass(frozen=True)
class _Page:
    structure: Structure
    others: dict[int, Any]  # the leaves that are not on the shelf, by place
    shelf: Shelf
    conditions: Conditions


class Journal:
    """By the version that a step starts from. It copies, since loaders reuse memory."""

    def __init__(self, room: Room) -> None:
        self._room, self._shelf = room, room.shelf()
        self._pages: dict[int, _Page] = {}

    def keep(self, version: int, batch: Any, conditions: Conditions) -> None:
        leaves, structure = flatten(batch)
        shelved = [x if isinstance(x, Tensor) and x.layout == strided else None for x in leaves]
        others = {place: leaf for place, leaf in enumerate(leaves) if shelved[place] is None}
        self._shelf.put(str(version), None, shelved)
        self._pages[version] = _Page(structure, others, self._shelf, conditions)

    def read(self, version: int) -> tuple[Any, Conditions]:
        page = self._pages[version]
        shelved = enumerate(page.shelf.get(str(version)))
        return page.structure.build(page.others.get(n, x) for n, x in shelved), page.conditions

    def versions(self) -> list[int]:
        return list(self._pages)

    def forget_before(self, version: int) -> None:
        self._pages = {number: page for number, page in self._pages.items() if number >= version}
        self._shelf = self._room.shelf()  # a file can only be given back as a whole
