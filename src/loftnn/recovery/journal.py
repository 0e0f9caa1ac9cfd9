"""The steps since the last whole snapshot, and running them again."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, strided

from loftnn.engine.commands import Step, update
from loftnn.engine.engine import Command, Engine
from loftnn.engine.local_data import LocalData, NoSamples
from loftnn.engine.modes import Modes
from loftnn.state.store import MemoryBudget, StateStore
from loftnn.trees import Structure, flatten


class Replay(Step):
    """A step that is made again after a loss. No hook runs before it."""

    name = "replay"

    def announce(self, local_data: LocalData) -> Command:
        try:
            return super().announce(local_data)
        except NoSamples:
            return _Skip()

    def run(self, engine: Engine) -> None:
        self.run_and_update(engine)


class _Skip(Command):
    """Counts a replayed step whose samples were all on a lost device."""

    def run(self, engine: Engine) -> None:
        assert engine.local_data is not None
        engine.progress = engine.progress.after_batch(training=True)
        engine.local_data.repeat_changes()
        update(engine, None, None)
        for hook in engine.hooks:
            hook.after_step(0, 0.0)


@dataclass(frozen=True)
class _Record:
    structure: Structure
    others: dict[int, Any]  # the leaves that are not in the store, by place
    store: StateStore
    modes: Modes


class Journal:
    """Keeps each step by the version that it starts from. It copies, since loaders reuse memory."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._store = budget, budget.store()
        self._records: dict[int, _Record] = {}

    def keep(self, version: int, step: Step, modes: Modes) -> None:
        leaves, structure = flatten(Replay(step.samples))
        stored = [x if isinstance(x, Tensor) and x.layout == strided else None for x in leaves]
        others = {place: leaf for place, leaf in enumerate(leaves) if stored[place] is None}
        self._store.put(str(version), None, stored)
        self._records[version] = _Record(structure, others, self._store, modes)

    def read(self, version: int) -> tuple[Replay, Modes]:
        record = self._records[version]
        stored = enumerate(record.store.get(str(version)))
        return record.structure.build(record.others.get(n, x) for n, x in stored), record.modes

    def versions(self) -> list[int]:
        return list(self._records)

    def forget_before(self, version: int) -> None:
        self._records = {at: record for at, record in self._records.items() if at >= version}
        self._store = self._budget.store()  # a file can only be given back as a whole
