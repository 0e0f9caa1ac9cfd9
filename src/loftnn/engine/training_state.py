"""Copying a training's whole state into a store, and going on from one under any plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from loftnn.comm.call import Call
from loftnn.engine import residuals
from loftnn.engine.applying import check_plan
from loftnn.engine.engine import Engine
from loftnn.engine.param_groups import Record
from loftnn.engine.progress import Progress
from loftnn.net.packing import digest, pack
from loftnn.plan import Plan
from loftnn.runtime.ownership import Rows
from loftnn.state.store import Frozen, StateStore
from loftnn.state.transfer import Entry, Move, Parts, moves_for, transfer

Put = Callable[[str, Rows, Entry], None]


class Header(NamedTuple):
    """The part of a training's state that belongs to no tensor."""

    progress: Progress
    groups: list[Record]  # of one rank's optimizer, for groups that get no record with a parameter


@dataclass
class Snapshot:
    """The parts of one version of the state that this rank has."""

    store: StateStore
    header: Header | None = None


def copy_into(snapshot: Snapshot, engine: Engine, put: Put | None = None) -> None:
    """Adds this rank's own parts to the snapshot, as the last step left them.

    `put` takes the place of the store's own.
    """
    engine.optimizer.check_rebuildable()
    read = engine.optimizer.reader(with_changes=False)
    for name, rows in own_parts(engine).items():
        if rows not in snapshot.store.parts(name):
            (put or snapshot.store.put)(name, rows, read(name, rows))
    snapshot.header = snapshot.header or Header(engine.progress, engine.optimizer.records(False))


def restore(engine: Engine, plan: Plan, store: StateStore, parts: Parts, header: Header) -> None:
    """Every rank calls this. It applies `plan`, with the `parts` that the ranks' stores hold."""
    # After a step back, the residuals would bring gradients that are about to be computed again.
    held = residuals.by_name(engine) if header.progress.steps == engine.progress.steps else {}
    # The optimizer is built for what was trainable at first, as in an unbroken run.
    with engine.first_modes.applied(engine.model):
        checked = check_plan(plan, engine.planner)
        holders = checked.programs.holders
        with engine.job.call("moving the state") as call:
            moves = [move for move in moves_for(parts, holders) if move.source != move.sink]
            _move(call, engine, store, moves)
            engine.holds_version = False
            engine.optimizer.forget_state()
            own = {name: ranks.get(call.rank) for name, ranks in holders.items()}
            slices = {name: store.get(name, rows)[1].clone() for name, rows in own.items() if rows}
            engine.model.hold(holders, slices)
            engine.optimizer.build()
            overwrite(engine, store, checked_groups(engine, store, header), header.progress)
            call.exchange()
        engine.apply_plan(checked)
        residuals.put(engine, held)


def _move(call: Call, engine: Engine, store: StateStore, moves: Sequence[Move]) -> None:
    """Fills the stores. A frozen tensor travels only if its sink has no equal one at hand."""
    own = {
        name: [found.digest, store.get(name)[0]]
        for name, rows, source, _ in moves
        if source == call.rank and rows is None and (found := store.frozen.get((name, None)))
    }
    offers, values, taken = call.exchange(own), engine.budget.store(), list[str]()

    def put(name: str, rows: Rows, entry: Entry, frozen_digest: str | None) -> None:
        if not frozen_digest:
            return store.put(name, rows, entry)
        values.put(name, rows, entry[1:])
        store.put_frozen(name, rows, pack(entry[:1]), Frozen(frozen_digest, values))

    offered = {m.name: offers[m.source].get(m.name) for m in moves if m[1::2] == (None, call.rank)}
    for name, (wanted, facts) in ((name, offer) for name, offer in offered.items() if offer):
        is_absent = engine.state[name].is_meta
        value = engine.model.pretrained_value(name) if is_absent else engine.state[name].detach()
        if value is not None and digest(value) == wanted:
            put(name, None, [facts, value], wanted)
            taken.append(name)
    spared = list(map(set, call.exchange(taken)))
    needed = [move for move in moves if move.name not in spared[move.sink]]
    for name, rows, entry in transfer(call, needed, engine.state, store.get):
        put(name, rows, entry, (offered.get(name) or [None])[0])


def checked_groups(engine: Engine, store: StateStore, header: Header) -> list[Record]:
    """The stored record for each group of this rank's optimizer. Raises if they do not fit it."""
    found = {name: store.get(name, rows)[0]["group"] for name, rows in own_parts(engine).items()}
    return engine.optimizer.checked(found, header.groups)


def overwrite(engine: Engine, store: StateStore, groups: list[Record], progress: Progress) -> None:
    """Sets this rank's tensors, its optimizer and its progress to the stored ones."""
    engine.holds_version = False
    engine.optimizer.forget_state()
    for name, rows in own_parts(engine).items():
        entry = store.get(name, rows)
        if entry[1:]:  # else it has the value already
            engine.state.write(name, entry[1])
        if isinstance(parameter := engine.state.local(name), nn.Parameter):
            engine.optimizer.restore_state(parameter, entry)
    engine.optimizer.restore_groups(groups)
    torch.clear_autocast_cache()
    engine.progress, engine.holds_version, engine.is_half_loaded = progress, True, False


def is_frozen(engine: Engine, name: str) -> bool:
    """Whether it is a parameter that does not train, and has no state in this rank's optimizer."""
    tensor = engine.state.local(name)
    has_state = bool(engine.optimizer.optimizer.state.get(tensor))
    return isinstance(tensor, nn.Parameter) and not (tensor.requires_grad or has_state)


def own_parts(engine: Engine) -> Mapping[str, Rows]:
    """What this rank holds, less the shards that have no rows."""
    return {name: rows for name, rows in engine.model.owned.items() if rows is None or rows}
