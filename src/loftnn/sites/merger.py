"""A site's side of merging: its model goes to its lowest rank and back, between two steps."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from loftnn.comm.call import Call
from loftnn.configuration import ProcessConfiguration, Sites, checked_process
from loftnn.engine.engine import Training
from loftnn.errors import CheckpointError
from loftnn.sites.peers import join_site
from loftnn.sites.sync import SiteSync
from loftnn.state.checkpoint import MANIFEST
from loftnn.state.placement import whole_on
from loftnn.state.store import MemoryBudget, StateStore
from loftnn.state.transfer import Rows, carry_out, moves_for, parts_of


class Merging:
    """An attendant. Every rank of the site makes each call."""

    def __init__(
        self, sites: Sites, process: ProcessConfiguration | None, budget: MemoryBudget
    ) -> None:
        self._sites, self._process, self._budget = sites, checked_process(process), budget
        self.part, self._peers = join_site(sites, self._process, budget)
        self._site = sites.ranks.index(self.part.ranks)
        self._sync: SiteSync | None = None

    def start(self, training: Training) -> None:
        self._training, state = training, training.session.state
        self._names = list(
            dict.fromkeys([*state.parameters, *training.session.saved_names().values()])
        )
        if self._peers:
            self._sync = SiteSync(
                self._sites,
                self._site,
                self._peers,
                self._budget,
                state.fingerprint(),
                state.parameters,
            )
            training.on_samples = self._sync.count
        training.attendants.append(self)
        self.resume(None)

    def note(self) -> bool:
        return self._sync is not None and self._sync.has_work()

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
        if not self._sync:
            return None
        outer_optimizer = self._sync.outer_optimizer
        return {
            "sites": self._sites.ranks,
            "clock": outer_optimizer.clock,
            "origin": outer_optimizer.origin,
        }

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
        elif self._sync:
            self._sync.outer_optimizer.resume(facts["clock"], facts["origin"])
            self._sync.note_load()

    def folder_for(self, path: Path, saving: bool) -> Path:
        """Each site has its own. All may also start from one plain checkpoint."""
        own = path / f"site-{self._site}"
        return (
            own if saving or (own / MANIFEST).exists() or not (path / MANIFEST).exists() else path
        )

    def close(self) -> None:
        if self._peers:
            self._peers.close()
            self._peers = None

    def _visit(self, name: str, work: Callable[[SiteSync, StateStore], tuple[Any, Any]]) -> Any:
        """`work` tells whether it has changed the model, and gives a result."""
        if len(self._sites.ranks) == 1:
            return True
        with self._training.session.call(name) as call:
            model = self._gather(call)
            changed, result = call.exchange(self._sync and work(self._sync, model))[0]
            if changed:
                self._scatter(call, model)
                call.exchange()
        return result

    def _gather(self, call: Call) -> StateStore:
        session, parts, model = self._training.session, self._budget.store(), self._budget.store()
        moves = moves_for(parts_of(session.holders), whole_on(self._names, [0]))

        def take(name: str, rows: Rows, entry: list[Any]) -> None:
            (model if rows is None else parts).put(name, rows, entry)

        carry_out(call, moves, session.state, lambda n, _: [None, session.state.local(n)], take)
        for name in parts.names():
            model.put(name, None, parts.get(name))
        return model

    def _scatter(self, call: Call, model: StateStore) -> None:
        session = self._training.session
        wanted = {name: session.holders[name] for name in self._names}
        moves = moves_for(parts_of(whole_on(self._names, [0])), wanted)

        def read(name: str, rows: Rows) -> list[Any]:
            return [model.get(name)[-1][... if rows is None else slice(rows.start, rows.stop)]]

        moves = [move for move in moves if move.rows is None or move.rows]
        state = session.state
        carry_out(call, moves, state, read, lambda name, _, got: state.write(name, got[0]))
        torch.clear_autocast_cache()
