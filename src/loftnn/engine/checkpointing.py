"""Saving a training to a checkpoint on the lowest rank, and loading one under any plan."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loftnn.comm.call import Call
from loftnn.engine.engine import Engine
from loftnn.engine.progress import Progress
from loftnn.engine.training_state import Header, checked_groups, overwrite
from loftnn.errors import CheckpointError
from loftnn.graph.state import ModelState
from loftnn.runtime.ownership import Rows, whole_on
from loftnn.serialization import from_json
from loftnn.state.checkpoint import Reader, Writer
from loftnn.state.state_dicts import saved_names
from loftnn.state.store import rows_of
from loftnn.state.transfer import Entry, Parts, is_whole, moves_for, parts_of, transfer

_STORED_PROGRESS = ("seed", "steps", "other_calls")


class Contents(NamedTuple):
    """What goes into a checkpoint: who has which parts, how this rank reads its own, and more."""

    parts: Parts
    read: Callable[[str, Rows], Entry]
    header: Header
    facts: Mapping[str, Any]  # JSON, for the manifest


def save(engine: Engine, path: Path, extra: Any) -> None:
    """Every rank calls this, to save the state as it is now."""
    with engine.job.call("saving a checkpoint") as call:
        if engine.local_data:
            engine.local_data.repeat_changes()
        facts = {"extra": extra}
        for hook in engine.hooks:
            path = hook.checkpoint_folder(path, saving=True)
            facts |= hook.checkpoint_facts()
        read = engine.optimizer.reader(with_changes=True)
        header = Header(engine.progress, engine.optimizer.records(with_changes=True))
        write(engine, call, path, Contents(parts_of(engine.model.holders), read, header, facts))


def write(engine: Engine, call: Call, path: Path, contents: Contents) -> None:
    """Every rank calls this, and it ends the call. The lowest writes each entry as it arrives."""
    state, slices, (parts, read, header, facts) = engine.state, engine.budget.store(), contents
    arriving = transfer(call, moves_for(parts, whole_on(parts, [0])), state, read)
    if call.rank:
        slices.put_all(arriving)  # it only sends
    else:
        with Writer(path) as writer:
            for name, rows, entry in arriving:
                if rows is None:
                    writer.add(name, entry)
                    continue
                slices.put(name, rows, entry)
                if is_whole([(0, found) for found in slices.parts(name)], state[name]):
                    writer.add(name, slices.get(name))
                    slices.discard(name)
            progress = {key: getattr(header.progress, key) for key in _STORED_PROGRESS}
            model = {"model": _outline(state), "state_dict": saved_names(state)}
            writer.commit({**model, "progress": {**progress, "groups": header.groups}, **facts})
    call.exchange()


def load(engine: Engine, path: Path) -> None:
    """Every rank calls this. A checkpoint that does not fit is refused before anything changes."""
    holders, store = engine.model.holders, engine.budget.store()
    with engine.job.call("loading a checkpoint") as call:
        for hook in engine.hooks:
            path = hook.checkpoint_folder(path, saving=False)
        reader = None if call.rank else Reader(path)
        if reader:
            _compare(reader.facts["model"], _outline(engine.state), path)
            for hook in engine.hooks:
                hook.before_load(reader.facts)
        facts = call.exchange(reader and reader.facts_without_index())[0]

        def read(name: str, rows: Rows) -> Entry:
            assert reader is not None
            return rows_of(reader.entry(name), rows)

        moves = moves_for(parts_of(whole_on(holders, [0])), holders)
        store.put_all(transfer(call, moves, engine.state, read))
        stored = {key: facts["progress"][key] for key in _STORED_PROGRESS}
        progress = Progress(**stored, version=engine.progress.version)
        groups = checked_groups(engine, store, Header(progress, facts["progress"]["groups"]))
        call.exchange()
        overwrite(engine, store, groups, progress.after_change(from_json(facts["extra"])))
    for hook in engine.hooks:
        hook.after_load(facts)


def _outline(state: ModelState) -> dict[str, str]:
    """What a model must have in common with a checkpoint's. A buffer may have another shape."""
    buffers = (name for name, first in state.first_name.items() if first in state.buffers)
    return {**state.describe(), **dict.fromkeys(map(repr, buffers), "a buffer")}


def _compare(stored: Mapping[str, str], own: Mapping[str, str], path: Path) -> None:
    for topic in {**own, **stored}:
        if own.get(topic) != stored.get(topic):
            raise CheckpointError(
                f"{path} is another model's checkpoint: {topic} is {stored.get(topic, 'missing')} "
                f"there, and {own.get(topic, 'missing')} here. Build that model, or pick from "
                "loftnn.read_weights."
            )
