"""Saving a training to a checkpoint on the lowest rank, and loading one under any plan."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from loftnn.comm.call import Call
from loftnn.engine.engine import Engine
from loftnn.engine.progress import Progress
from loftnn.engine.training_state import Header, checked_groups, overwrite
from loftnn.errors import CheckpointError
from loftnn.graph.state import ModelState
from loftnn.serialization import from_json
from loftnn.state.checkpoint import Reader, Writer
from loftnn.state.gathering import gather, scatter
from loftnn.state.state_dicts import saved_names
from loftnn.state.transfer import Entry, parts_of

_STORED_PROGRESS = ("seed", "steps", "other_calls")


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
        entries = gather(call, parts_of(engine.model.holders), engine.state, read, engine.budget)
        write(call, path, entries, manifest_for(engine.state, header, facts))


def write(call: Call, path: Path, entries: Iterator[tuple[str, Entry]], manifest: Any) -> None:
    """Every rank calls this, and it ends the call. The lowest writes each entry as it arrives."""
    if call.rank:
        list(entries)  # it only sends
    else:
        with Writer(path) as writer:
            for name, entry in entries:
                writer.add(name, entry)
            writer.commit(manifest)
    call.exchange()


def manifest_for(state: ModelState, header: Header, facts: Mapping[str, Any]) -> dict[str, Any]:
    """All that a checkpoint holds beside its entries, as JSON."""
    progress = {key: getattr(header.progress, key) for key in _STORED_PROGRESS}
    model = {"model": _outline(state), "state_dict": saved_names(state)}
    return {**model, "progress": {**progress, "groups": header.groups}, **facts}


def load(engine: Engine, path: Path) -> None:
    """Every rank calls this. A checkpoint that does not fit is refused before anything changes."""
    store = engine.budget.store()
    with engine.job.call("loading a checkpoint") as call:
        for hook in engine.hooks:
            path = hook.checkpoint_folder(path, saving=False)
        reader = None if call.rank else Reader(path)
        if reader:
            _compare(reader.facts["model"], _outline(engine.state), path)
            for hook in engine.hooks:
                hook.before_load(reader.facts)
        facts = call.exchange(reader and reader.facts_without_index())[0]
        store.put_all(scatter(call, engine.model.holders, engine.state, reader and reader.entry))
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
