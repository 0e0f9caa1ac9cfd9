"""A site's side of merging: its model goes to its lowest rank and back, between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loftnn.comm.call import Call
from loftnn.engine.engine import Command, Engine
from loftnn.engine.hooks import StepHook
from loftnn.errors import CheckpointError
from loftnn.runtime.ownership import Holders
from loftnn.sites.job import SiteJob
from loftnn.sites.sync import SiteSync
from loftnn.state.checkpoint import MANIFEST
from loftnn.state.gathering import gather, scatter
from loftnn.state.state_dicts import saved_names
from loftnn.state.store import StateStore
from loftnn.state.transfer import parts_of


class SiteMerger(StepHook):
    """Merges with the other sites whenever the lowest rank's `sync` has something to do."""

    def __init__(self, engine: Engine, job: SiteJob) -> None:
        self._engine, self._job, state = engine, job, engine.state
        self._names = list(dict.fromkeys([*state.parameters, *saved_names(state).values()]))
        self._alone = len(job.sites.ranks) == 1
        self.sync = SiteSync(job.sites, job.site, job.peers, state) if job.peers else None
        self.after_load({})

    def status(self) -> bool:
        return self.sync is not None and self.sync.has_work()

    def before_step(self, statuses: Sequence[Any] | None) -> None:
        if statuses and statuses[0]:
            with self._job.call("merging with other sites") as call:
                model = self._gather(call)
                if call.exchange(self.sync and self.sync.work(model))[0]:
                    self._scatter(call, model)

    def after_step(self, rows: int, seconds: float) -> None:
        if self.sync:
            self.sync.count_step(rows)

    def finalise_model(self) -> None:
        self.converge(0.0)

    def converge(self, wait_seconds: float) -> bool:
        """Merges until the sites in contact have one model. Tells whether all sites have it."""
        if self._alone:
            return True
        with self._job.call("a last merge") as call:
            model, timeout_seconds = self._gather(call), self._job.process.timeout.total_seconds()
            everyone = self.sync and self.sync.converge(model, wait_seconds, timeout_seconds)
            everyone = call.exchange(everyone)[0]
            self._scatter(call, model)
        return bool(everyone)

    def checkpoint_folder(self, path: Path, saving: bool) -> Path:
        """Each site has a folder of its own. All may also start from one plain checkpoint."""
        own = path / f"site-{self._job.site}"
        plain = (path / MANIFEST).exists() and not (own / MANIFEST).exists()
        return path if plain and not saving else own

    def checkpoint_facts(self) -> dict[str, Any]:
        if not self.sync:
            return {}
        outer, sites = self.sync.outer_optimizer, self._job.sites.ranks
        return {"site": {"sites": sites, "clock": outer.clock, "origin": outer.origin}}

    def before_load(self, facts: dict[str, Any]) -> None:
        site, count = facts.get("site"), len(self._job.sites.ranks)
        if site and len(site["sites"]) != count:
            raise CheckpointError(
                f"The checkpoint is of a job with {len(site['sites'])} sites, and this one has "
                f"{count}. Start from its weights, with loftnn.read_weights."
            )

    def after_load(self, facts: dict[str, Any]) -> None:
        """Goes on from a site's checkpoint, or else begins anew with the weights that are there."""
        if (site := facts.get("site")) and self.sync:
            self.sync.resume(site["clock"], site["origin"])
        elif not (site or self._alone):
            with self._job.call("noting the first weights") as call:
                model = self._gather(call)
                if self.sync:
                    self.sync.begin(model)
                call.exchange()

    def _holders(self) -> Holders:
        return {name: self._engine.model.holders[name] for name in self._names}

    def _gather(self, call: Call) -> StateStore:
        """Gives the whole model on the lowest rank, and an empty store on the others."""
        state, budget, parts = self._engine.state, self._engine.budget, parts_of(self._holders())
        model = budget.store()
        for name, entry in gather(call, parts, state, lambda n, _: [None, state.local(n)], budget):
            model.put(name, None, entry)
        return model

    def _scatter(self, call: Call, model: StateStore) -> None:
        """Gives each rank its part of the lowest rank's `model`, and ends the call."""
        state, holders = self._engine.state, self._holders()
        for name, _, entry in scatter(call, holders, state, lambda n: [None, model.get(n)[-1]]):
            state.write(name, entry[1])
        torch.clear_autocast_cache()
        call.exchange()


@dataclass(frozen=True)
class Merge(Command):
    """Merges with the sites in contact, and waits that long for the others."""

    name = "merge"
    wait_seconds: float

    def run(self, engine: Engine) -> bool:
        return engine.hook(SiteMerger).converge(self.wait_seconds)
