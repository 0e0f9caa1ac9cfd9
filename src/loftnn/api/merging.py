"""A site's side of merging: its model goes to its lowest rank and back, between two steps."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from loftnn.api.training import Training
from loftnn.comm.call import Call
from loftnn.configuration import ProcessConfiguration, Sites, checked_process
from loftnn.errors import CheckpointError
from loftnn.resilience.checkpoint import MANIFEST
from loftnn.resilience.diplomat import Diplomat
from loftnn.resilience.relay import join_site
from loftnn.resilience.shelf import Room, Shelf
from loftnn.runtime.moving import Rows, carry_out, moves_for, parts_of
from loftnn.runtime.placement import whole_on


class Merging:
    """An attendant. Every rank of the site makes each call."""

    def __init__(self, sites: Sites, process: ProcessConfiguration | None, room: Room) -> None:
        self._sites, self._process, self._room = sites, checked_process(process), room
        self.part, self._relay = join_site(sites, self._process, room)
        self._site = sites.ranks.index(self.part.ranks)
        self._diplomat: Diplomat | None = None

    def start(self, training: Training) -> None:
        self._training, state = training, training.session.state
        self._names = list(
            dict.fromkeys([*state.parameters, *training.session.saved_names().values()])
        )
        if self._relay:
            self._diplomat = Diplomat(
                self._sites,
                self._site,
                self._relay,
                self._room,
                state.fingerprint(),
                state.parameters,
            )
            training.on_samples = self._diplomat.count
        training.attendants.append(self)
        self.resume(None)

    def note(self) -> bool:
        return self._diplomat is not None and self._diplomat.has_work()

    def before_step(self, notes: Sequence[Any] | None) -> None:
        if notes and notes[0]:
            self._visit("merging with other sites", lambda lead, model: (lead.work(model), None))

    def settle(self, wait_seconds: float) -> bool:
        timeout = self._process.timeout.total_seconds()
        return bool(
            self._visit(
                "a last merge",
                lambda lead, model: (True, lead.settle(model, wait_seconds, timeout)),
            )
        )

    def facts(self) -> dict[str, Any] | None:
        """For a checkpoint, on the lowest rank."""
        if not self._diplomat:
            return None
        outer = self._diplomat.outer
        return {"sites": self._sites.ranks, "clock": outer.clock, "origin": outer.origin}

    def check(self, facts: dict[str, Any] | None) -> None:
        if facts and len(facts["sites"]) != len(self._sites.ranks):
            raise CheckpointError(
                f"The checkpoint is of a job with {len(facts['sites'])} sites, and this one has "
                f"{len(self._sites.ranks)}. Start from its weights, with loftnn.read_weights."
            )

    def resume(self, facts: dict[str, Any] | None) -> None:
        """Without `facts`, all sites begin with the weights that are there."""
        if not facts:
            self._visit("noting the first weights", lambda lead, model: (lead.begin(model), 0))
        elif self._diplomat:
            self._diplomat.outer.resume(facts["clock"], facts["origin"])
            self._diplomat.note_load()

    def folder_for(self, path: Path, saving: bool) -> Path:
        """Each site has its own. All may also start from one plain checkpoint."""
        own = path / f"site-{self._site}"
        return (
            own if saving or (own / MANIFEST).exists() or not (path / MANIFEST).exists() else path
        )

    def close(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None

    def _visit(self, name: str, work: Callable[[Diplomat, Shelf], tuple[Any, Any]]) -> Any:
        """`work` tells whether it has changed the model, and gives a result."""
        if len(self._sites.ranks) == 1:
            return True
        with self._training.session.call(name) as call:
            model = self._gather(call)
            changed, result = call.exchange(self._diplomat and work(self._diplomat, model))[0]
            if changed:
                self._scatter(call, model)
                call.exchange()
        return result

    def _gather(self, call: Call) -> Shelf:
        session, parts, model = self._training.session, self._room.shelf(), self._room.shelf()
        moves = moves_for(parts_of(session.holders), whole_on(self._names, [0]))

        def take(name: str, rows: Rows, entry: list[Any]) -> None:
            (model if rows is None else parts).put(name, rows, entry)

        carry_out(call, moves, session.state, lambda n, _: [None, session.state.local(n)], take)
        for name in parts.names():
            model.put(name, None, parts.get(name))
        return model

    def _scatter(self, call: Call, model: Shelf) -> None:
        session = self._training.session
        wanted = {name: session.holders[name] for name in self._names}
        moves = moves_for(parts_of(whole_on(self._names, [0])), wanted)

        def read(name: str, rows: Rows) -> list[Any]:
            return [model.get(name)[-1][... if rows is None else slice(rows.start, rows.stop)]]

        moves = [move for move in moves if move.rows is None or move.rows]
        state = session.state
        carry_out(call, moves, state, read, lambda name, _, got: state.write(name, got[0]))
        torch.clear_autocast_cache()
