"""A site's side of merging: its model goes to its lowest rank and back, between two steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from loftnn.comm.call import Call
from loftnn.engine.engine import Command, Engine
from loftnn.engine.hooks import StepHook
from loftnn.engine.local_data import LocalData
from loftnn.engine.progress import Progress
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
        self.has_stepped = False  # since the last recovery, other than in a replay
        self._alone = len(job.sites.ranks) == 1
        self._sync = SiteSync(job.sites, job.site, job.peers, state) if job.peers else None

    @property
    def sync(self) -> SiteSync | None:
        return None if self._job.rank else self._sync

    def status(self) -> bool:
        return self.sync is not None and self.sync.has_work()

    def before_step(self, statuses: Sequence[Any] | None) -> None:
        self.has_stepped = True
        if statuses and statuses[0] and not self._job.recovers:
            self.merge()

    def after_step(self, rows: int, seconds: float) -> None:
        if self.sync:
            self.sync.count_step(rows)
        if site := self._engine.progress.site:
            clock = [n + rows * (place == self._job.site) for place, n in enumerate(site["clock"])]
            self._engine.progress = replace(self._engine.progress, site={**site, "clock": clock})

    def after_restore(self) -> None:
        self.has_stepped = False
        if self._job.peers:
            self._job.peers.status = None if self._job.rank else {}
        if self.sync and (site := self._engine.progress.site):
            self.sync.resume(site, self._job.term)

    def merge(self) -> None:
        """Takes in what other sites have sent, and sends what is due."""
        start = time.monotonic()
        with self._job.call("merging with other sites") as call:
            model = self._gather(call)
            has_changed = call.exchange(self.sync and self.sync.work(model))[0]
            site = self._scatter(call, model) if has_changed else None
        if has_changed:
            self._commit(site, None)
        if self.sync:
            self.sync.count_merging(time.monotonic() - start)

    def converge(self, wait_seconds: float) -> bool:
        """Merges until the sites in contact have one model. Tells whether all sites have it."""
        if self._alone:
            return True
        with self._job.call("a last merge") as call:
            model, timeout_seconds = self._gather(call), self._job.process.timeout.total_seconds()
            everyone = self.sync and self.sync.converge(
                model, wait_seconds, timeout_seconds, call.count_as_work
            )
            everyone = bool(call.exchange(everyone)[0])
            site = self._scatter(call, model)
        self._commit(site, everyone)
        return everyone

    def begin(self) -> None:
        """Starts from the weights that are there, as ones that no site has trained yet."""
        if not self._alone:
            self._commit(self._first_state(), None)

    def checkpoint_folder(self, path: Path, saving: bool) -> Path:
        """Each site has a folder of its own. All may also start from one plain checkpoint."""
        own = path / f"site-{self._job.site}"
        plain = (path / MANIFEST).exists() and not (own / MANIFEST).exists()
        return path if plain and not saving else own

    def checkpoint_facts(self, progress: Progress) -> dict[str, Any]:
        return {"site": {"sites": self._job.sites.ranks, **progress.site}} if progress.site else {}

    def before_load(self, facts: dict[str, Any]) -> None:
        site, count = facts.get("site"), len(self._job.sites.ranks)
        if site and len(site["sites"]) != count:
            raise CheckpointError(
                f"The checkpoint is of a job with {len(site['sites'])} sites, and this one has "
                f"{count}. Start from its weights, with loftnn.read_weights."
            )

    def after_load(self, facts: dict[str, Any]) -> None:
        """Goes on from a site's checkpoint, or else begins anew with the weights that are there."""
        if self._alone:
            return
        site = {key: value for key, value in facts.get("site", {}).items() if key != "sites"}
        if site and self.sync:
            self.sync.resume(site)
        self._engine.progress = replace(self._engine.progress, site=site or self._first_state())

    def _first_state(self) -> Any:
        with self._job.call("noting the first weights") as call:
            model = self._gather(call)
            if self.sync:
                self.sync.begin(model)
            return self._shared_state(call)

    def _shared_state(self, call: Call) -> Any:
        """What the lowest rank's merges have come to, which another needs to take its place."""
        outer = self.sync and self.sync.outer_optimizer
        return call.exchange(outer and outer.state())[0]

    def _commit(self, site: Any, result: Any) -> None:
        """Makes the merged model a new version, since no replay could bring it back."""
        engine = self._engine
        engine.progress = replace(engine.progress, site=site).after_change(result)
        engine.holds_version = True
        for hook in engine.hooks:
            hook.after_change()

    def _holders(self) -> Holders:
        return {name: self._engine.model.holders[name] for name in self._names}

    def _gather(self, call: Call) -> StateStore:
        """Gives the whole model on the lowest rank, and an empty store on the others."""
        state, budget, parts = self._engine.state, self._engine.budget, parts_of(self._holders())
        model = budget.store()
        for name, entry in gather(call, parts, state, lambda n, _: [None, state.local(n)], budget):
            model.put(name, None, entry)
        return model

    def _scatter(self, call: Call, model: StateStore) -> Any:
        """Gives each rank its part of the lowest rank's `model`, and ends with `_shared_state`."""
        self._engine.holds_version = False
        state, holders = self._engine.state, self._holders()
        for name, _, entry in scatter(call, holders, state, lambda n: [None, model.get(n)[-1]]):
            state.write(name, entry[1])
        torch.clear_autocast_cache()
        return self._shared_state(call)


@dataclass(frozen=True)
class Merge(Command):
    """Merges with the sites in contact, and waits that long for the others."""

    name = "merge"
    wait_seconds: float

    def run(self, engine: Engine) -> bool:
        return engine.hook(SiteMerger).converge(self.wait_seconds)


class MergeIfDue(Command):
    """Follows each step under recovery, for which a command may make only one version.

    After a recovery it merges nothing until the next step, so it can safely run again.
    """

    name, read_only = "merge", True

    def run(self, engine: Engine) -> None:
        merger = engine.hook(SiteMerger)
        with engine.job.call("asking whether to merge") as call:
            is_due = call.exchange(merger.has_stepped and merger.status())[0]
        if is_due:
            merger.merge()


class BeginSite(Command):
    """Notes the first weights. Followers run it by themselves, so it is not announced."""

    name = "the start"

    def announce(self, local_data: LocalData) -> Command:
        return self

    def run(self, engine: Engine) -> None:
        engine.hook(SiteMerger).begin()
