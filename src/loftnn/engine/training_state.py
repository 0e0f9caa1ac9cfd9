"""A training's whole state, to and from shelves and checkpoints, under any plan."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loftnn import serialization as portable
from loftnn.comm.call import Call
from loftnn.engine.engine import Training
from loftnn.engine.modes import under
from loftnn.engine.param_groups import Record
from loftnn.errors import CheckpointError
from loftnn.graph.state import ModelState
from loftnn.plan import Plan
from loftnn.recovery.snapshots import Snapshot
from loftnn.state.checkpoint import Reader, Writer
from loftnn.state.placement import whole_on
from loftnn.state.store import Entry, StateStore, rows_of
from loftnn.state.transfer import Holders, Parts, Rows, carry_out, is_whole, moves_for, parts_of

Progress = dict[str, Any]  # JSON: all that belongs to no tensor


def progress_of(training: Training, with_changes: bool) -> Progress:
    return {
        "steps": training.pipeline.training_calls,
        "other_calls": training.pipeline.other_calls,
        "seed": training.session.seed,
        "groups": training.optimization.records(with_changes),
    }


def shelve(training: Training, snapshot: Snapshot) -> None:
    """Adds this rank's parts, as the last step left them."""
    training.optimization.check_rebuildable()
    read = training.optimization.reader(with_changes=False)
    for name, rows in _with_rows(training.session.owned).items():
        if rows not in snapshot.store.parts(name):
            snapshot.store.put(name, rows, read(name))
    own = {"version": training.version, "result": portable.to_json(training.result, "extra")}
    snapshot.progress = snapshot.progress or {**progress_of(training, False), **own}


def take_up(
    training: Training, plan: Plan, store: StateStore, parts: Parts, progress: Progress
) -> None:
    """Every rank calls this. It follows `plan`, with the state that the ranks' shelves hold."""
    session, optimization = training.session, training.optimization

    def place(call: Call, holders: Holders) -> None:
        moves = [move for move in moves_for(parts, holders) if move.source != move.sink]
        carry_out(call, moves, session.state, store.get, store.put)
        training.intact = False
        own = {name: ranks.get(call.rank) for name, ranks in holders.items()}
        optimization.forget_state()
        slices = {name: store.get(name, rows)[1].clone() for name, rows in own.items() if rows}
        session.hold(holders, slices)
        optimization.build()
        _write(training, store, _records(training, store, progress), progress)
        training.version, training.intact = progress["version"], True
        training.result = portable.from_json(progress["result"])
        call.exchange()

    # The optimizer is built for what was trainable at first, as in an unbroken run.
    with under(session.state, session.device, training.first_conditions):
        training.pipeline.follow(plan, place)
    training.took_up_plan()


def save(training: Training, call: Call, path: Path, more: Mapping[str, Any]) -> None:
    read = training.optimization.reader(with_changes=True)
    facts = {"progress": progress_of(training, True), **more}
    write(training, call, path, parts_of(training.session.holders), lambda n, _: read(n), facts)


def write(
    training: Training,
    call: Call,
    path: Path,
    parts: Parts,
    read: Callable[[str, Rows], Entry],
    facts: Mapping[str, Any],
) -> None:
    """Every rank calls this, and it ends the call. The lowest writes each entry as it arrives."""
    state, slices = training.session.state, training.budget.store()
    moves = moves_for(parts, whole_on(parts, [0]))
    if call.rank:
        carry_out(call, moves, state, read, slices.put)
    else:
        with Writer(path) as writer:

            def take(name: str, rows: Rows, entry: Entry) -> None:
                if rows is None:
                    return writer.add(name, entry)
                slices.put(name, rows, entry)
                if is_whole([(0, found) for found in slices.parts(name)], state[name]):
                    writer.add(name, slices.get(name))
                    slices.discard(name)

            carry_out(call, moves, state, read, take)
            saved = training.session.saved_names()
            writer.commit({"model": _outline(state), "state_dict": saved, **facts})
    call.exchange()


def load(
    training: Training, call: Call, path: Path, check: Callable[[Any], None]
) -> dict[str, Any]:
    """Every rank calls this, and gets the checkpoint's facts. It ends the call.

    `check` gets those of a site, before anything changes.
    """
    session, store = training.session, training.budget.store()
    reader, facts = None if call.rank else Reader(path), None
    if reader:
        _compare(reader.facts["model"], _outline(session.state), path)
        check(reader.facts.get("site"))
        facts = {key: reader.facts.get(key) for key in ("progress", "extra", "site")}
    found: dict[str, Any] = call.exchange(facts)[0]

    def read(name: str, rows: Rows) -> Entry:
        assert reader is not None
        return rows_of(reader.entry(name), rows)

    moves = moves_for(parts_of(whole_on(session.holders, [0])), session.holders)
    carry_out(call, moves, session.state, read, store.put)
    records = _records(training, store, found["progress"])
    call.exchange()
    training.intact = False
    training.optimization.forget_state()
    _write(training, store, records, found["progress"])
    training.version, training.intact = training.version + 1, True
    training.result = portable.from_json(found["extra"])
    return found


def _with_rows(owned: Mapping[str, Rows]) -> dict[str, Rows]:
    return {name: rows for name, rows in owned.items() if rows is None or rows}


def _records(training: Training, store: StateStore, progress: Progress) -> list[Record]:
    own = _with_rows(training.session.owned)
    found = {name: store.get(name, rows)[0]["group"] for name, rows in own.items()}
    return training.optimization.checked(found, progress["groups"])


def _write(
    training: Training, store: StateStore, records: list[Record], progress: Progress
) -> None:
    session, pipeline = training.session, training.pipeline
    for name, rows in _with_rows(session.owned).items():
        entry = store.get(name, rows)
        session.state.write(name, entry[1])
        if isinstance(parameter := session.state.local(name), nn.Parameter):
            training.optimization.restore_state(parameter, entry)
    training.optimization.restore_groups(records)
    torch.clear_autocast_cache()
    session.seed = progress["seed"]
    pipeline.training_calls, pipeline.other_calls = progress["steps"], progress["other_calls"]


def _outline(state: ModelState) -> dict[str, str]:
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
