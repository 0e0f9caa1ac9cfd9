"""Saving a training to a checkpoint on the lowest rank, and loading one under any plan."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loftnn.comm.call import Call
from loftnn.engine import residuals
from loftnn.engine.choosing import choose
from loftnn.engine.engine import Engine
from loftnn.engine.progress import Progress
from loftnn.engine.training_state import Header, checked_groups, is_frozen, overwrite, own_parts
from loftnn.errors import CheckpointError
from loftnn.graph.quantized import SCALES
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.serialization import from_json
from loftnn.state.checkpoint import Reader, Writer
from loftnn.state.gathering import gather, scatter
from loftnn.state.state_dicts import saved_names
from loftnn.state.transfer import Entry, Read, parts_of

_STORED_PROGRESS = ("seed", "steps", "other_calls")


def save(engine: Engine, path: Path, extra: Any, keeps_previous: bool) -> None:
    """Every rank calls this, to save the state as it is now."""
    with engine.job.call("saving a checkpoint") as call:
        if engine.local_data:
            engine.local_data.repeat_changes()
        path, facts = facts_for(call, engine, path, engine.progress)
        facts["extra"] = extra
        read = engine.optimizer.reader(with_changes=True)
        header = Header(engine.progress, engine.optimizer.records(with_changes=True))
        manifest, frozen = manifest_for(engine.state, header, facts), _frozen(call, engine, read)
        earlier = _earlier(path, engine.last_checkpoint) if frozen and not call.rank else None
        here = call.exchange(call.rank or _at_hand(engine, frozen, earlier))[0]
        parts = parts_of({n: ranks for n, ranks in engine.model.holders.items() if n not in here})
        entries = gather(call, parts, engine.state, read, engine.budget, streams=True)

        def kept(writer: Writer) -> None:
            for name, is_earlier in here.items():
                if earlier and is_earlier:
                    writer.keep(name, frozen[name], earlier)
                else:
                    writer.add(name, [frozen[name], engine.model.pretrained_value(name)])

        marked = ((name, [frozen.get(name, entry[0]), *entry[1:]]) for name, entry in entries)
        marked_and_held = itertools.chain(marked, residuals.gathered(call, engine))
        write(call, path, marked_and_held, manifest, kept, keeps_previous)
    engine.last_checkpoint, engine.saved_version = path, engine.progress.version
    engine.saved_at = facts["saved_at"]


def facts_for(
    call: Call, engine: Engine, path: Path, progress: Progress, advances: bool = True
) -> tuple[Path, dict[str, Any]]:
    """Every rank calls this, and gets the folder to write to, and what tells its place in the run.

    If it `advances`, it is later than all that the run has saved, whatever this clock says.
    """
    facts, known = dict[str, Any](), engine.saved_at
    for hook in engine.hooks:
        path = hook.checkpoint_folder(path, saving=True)
        facts |= hook.checkpoint_facts(progress)
    if advances and not call.rank:  # the run may have gone back to an earlier checkpoint
        with contextlib.suppress(CheckpointError):
            known = max(known, Reader(path, checked=()).facts.get("saved_at", 0.0))
    times = call.exchange([known, time.time()])
    latest = max(saved_at for saved_at, _ in times)
    saved_at = max(latest + 1e-3, times[0][1]) if advances else latest
    return path, {**facts, "run": progress.run, "saved_at": saved_at}


def write(
    call: Call,
    path: Path,
    entries: Iterator[tuple[str, Entry]],
    manifest: Any,
    add_more: Callable[[Writer], None] = lambda _: None,
    keeps_previous: bool = False,
) -> None:
    """Every rank calls this, and it ends the call. The lowest writes each entry as it arrives."""
    if call.rank:
        list(entries)  # it only sends
    else:
        with Writer(path, keeps_previous) as writer:
            for name, entry in entries:
                writer.add(name, entry)
            add_more(writer)
            writer.commit(manifest, call.check)
    call.exchange()


def _frozen(call: Call, engine: Engine, read: Read) -> dict[str, dict[str, Any]]:
    """Every rank calls this, and gets the facts of each frozen entry, with its `digest`."""
    own = {}
    for name, rows in own_parts(engine).items():
        if is_frozen(engine, name):
            facts, tensor = read(name, rows)
            own[name] = {**facts, "digest": digest(tensor)}
    by_rank, found = call.exchange(own), {}
    for name, ranks in engine.model.holders.items():  # replicas that differ match no other digest
        parts = [(rows, by_rank[r].get(name)) for r, rows in ranks.items() if rows is None or rows]
        if all(facts for _, facts in parts):
            digests = dict.fromkeys((rows, facts["digest"]) for rows, facts in parts)
            found[name] = {**parts[0][1], "digest": " ".join(own for _, own in digests)}
    return found


def _earlier(*folders: Path | None) -> Reader | None:
    """The first of those checkpoints whose frozen entries are whole."""
    for folder in filter(None, folders):
        with contextlib.suppress(CheckpointError):
            reader = Reader(folder, checked=())
            reader.check({reader.facts["entries"][name]["file"] for name in reader.frozen()})
            return reader
    return None


def _at_hand(engine: Engine, frozen: Mapping[str, Any], earlier: Reader | None) -> dict[str, bool]:
    """The frozen entries that need not travel: true for those in `earlier`, else pretrained."""
    stored, found = earlier.frozen() if earlier else {}, {}
    for name, facts in frozen.items():
        if stored.get(name) == facts["digest"]:
            found[name] = True
        elif 0 not in engine.model.holders[name]:
            value = engine.model.pretrained_value(name)
            if value is not None and digest(value) == facts["digest"]:
                found[name] = False
    return found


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
        has_lost = len(call.ranks) < engine.job.size
        offer, reader, saved_at = choose(call, path, engine.progress.run, has_lost)
        if has_lost and path == engine.last_checkpoint and saved_at < engine.saved_at:
            raise CheckpointError(
                f"The last checkpoint in {path} is on a rank that is lost, and the others have "
                f"only that of step {offer.steps}. Start that rank again, or go on without loading."
            )
        if reader:
            _compare(reader.facts["model"], _outline(engine.state), path)
            for hook in engine.hooks:
                hook.before_load(reader.facts)
        facts = call.exchange(reader and reader.facts_without_index())[offer.rank]
        frozen = _frozen(call, engine, engine.optimizer.reader(with_changes=False))
        unchanged = call.exchange(reader and _unchanged(reader, frozen))[offer.rank]
        for name in unchanged.keys() & own_parts(engine).keys():
            store.put(name, engine.model.owned[name], unchanged[name])
        wanted = {n: ranks for n, ranks in engine.model.holders.items() if n not in unchanged}
        store.put_all(scatter(call, wanted, engine.state, reader and reader.entry, offer.rank))
        held = residuals.scattered(call, engine, reader, offer.rank)
        stored = {key: facts["progress"][key] for key in _STORED_PROGRESS}
        progress = Progress(**stored, version=engine.progress.version, run=offer.run)
        groups = checked_groups(engine, store, Header(progress, facts["progress"]["groups"]))
        call.exchange()
    # In the same call, a quick rank's failure could stop a slow one before it gets here.
    engine.holds_version, engine.is_half_loaded = False, True
    with engine.job.call("taking up a checkpoint") as call:
        try:
            overwrite(engine, store, groups, engine.progress)
            residuals.put(engine, held)
        finally:  # until all ranks have the new state, none has any version
            engine.holds_version, engine.is_half_loaded = False, True
        call.exchange()
    engine.progress = progress.after_change(from_json(facts["extra"]))
    engine.holds_version, engine.is_half_loaded = True, False
    engine.last_checkpoint, engine.saved_version = path, engine.progress.version
    engine.saved_at = max(engine.saved_at, saved_at)
    for hook in engine.hooks:
        hook.after_load(facts)
    for hook in engine.hooks:
        hook.after_change()


def _unchanged(reader: Reader, frozen: Mapping[str, Any]) -> dict[str, Entry]:
    """The entries, without their tensors, whose values the ranks have already."""
    same = (
        n for n, found in reader.frozen().items() if n in frozen and found == frozen[n]["digest"]
    )
    # A checkpoint of an early release has a quantized weight without its scales.
    lacking = {
        name: [{**facts, "group": None}]
        for name, facts in frozen.items()
        if name not in reader.facts["entries"]
    }
    return {name: reader.entry(name, 0) for name in same} | lacking


def _outline(state: ModelState) -> dict[str, str]:
    """What a model must have in common with a checkpoint's. A buffer may have another shape."""
    buffers = (name for name, first in state.first_name.items() if first in state.buffers)
    return {**state.describe(), **dict.fromkeys(map(repr, buffers), "a buffer")}


def _compare(stored: Mapping[str, str], own: Mapping[str, str], path: Path) -> None:
    for topic in {**own, **stored}:
        if own.get(topic) != stored.get(topic) and (topic in stored or SCALES not in topic):
            raise CheckpointError(
                f"{path} is another model's checkpoint: {topic} is {stored.get(topic, 'missing')} "
                f"there, and {own.get(topic, 'missing')} here. Build that model, or pick from "
                "loftnn.read_weights."
            )
