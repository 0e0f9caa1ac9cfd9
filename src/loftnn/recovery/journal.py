"""The batches since the last whole snapshot, for a replay."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, strided

from loftnn.engine.modes import Conditions
from loftnn.state.store import MemoryBudget, StateStore
from loftnn.trees import Structure, flatten


@dataclass(frozen=True)
class _Page:
    structure: Structure
    others: dict[int, Any]  # the leaves that are not on the shelf, by place
    store: StateStore
    conditions: Conditions


class Journal:
    """By the version that a step starts from. It copies, since loaders reuse memory."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._store = budget, budget.store()
        self._pages: dict[int, _Page] = {}

    def keep(self, version: int, batch: Any, conditions: Conditions) -> None:
        leaves, structure = flatten(batch)
        shelved = [x if isinstance(x, Tensor) and x.layout == strided else None for x in leaves]
        others = {place: leaf for place, leaf in enumerate(leaves) if shelved[place] is None}
        self._store.put(str(version), None, shelved)
        self._pages[version] = _Page(structure, others, self._store, conditions)

    def read(self, version: int) -> tuple[Any, Conditions]:
        page = self._pages[version]
        shelved = enumerate(page.store.get(str(version)))
        return page.structure.build(page.others.get(n, x) for n, x in shelved), page.conditions

    def versions(self) -> list[int]:
        return list(self._pages)

    def forget_before(self, version: int) -> None:
        self._pages = {number: page for number, page in self._pages.items() if number >= version}
        self._store = self._budget.store()  # a file can only be given back as a whole
