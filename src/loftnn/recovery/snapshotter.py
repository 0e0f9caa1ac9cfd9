"""Taking snapshots between steps, and letting restarted ranks in."""

import time
from collections.abc import Sequence
from typing import Any

from torch import nn

from loftnn.configuration import Recovery
from loftnn.engine.engine import Command, Engine
from loftnn.engine.hooks import StepHook
from loftnn.engine.local_data import LocalData
from loftnn.net.background import processor_seconds
from loftnn.net.identity import PeerId
from loftnn.planning.network import CODED
from loftnn.recovery.journal import Journal
from loftnn.recovery.membership import Membership
from loftnn.recovery.snapshots import Snapshots, copies_for
from loftnn.state.transfer import Move

_FIXED_SECONDS = 2e-3
_LONGEST_WAIT_SECONDS = 2.0
_TRAINING_PER_SNAPSHOT = 40  # seconds, for each that a snapshot takes from a processor


class Snapshotter(StepHook):
    """Keeps snapshots, and a journal back to the last one that all ranks know to be whole."""

    def __init__(self, engine: Engine, membership: Membership, recovery: Recovery) -> None:
        self._engine, self._membership, self._recovery = engine, membership, recovery
        self.snapshots, self.journal = Snapshots(engine.budget), Journal(engine.budget)
        self.stepped_to = 0  # the highest version that a step has made on this rank
        self.listen()

    def listen(self) -> None:
        """Starts afresh on the job's present transport."""
        self.snapshots.listen(self._engine.job.transport)
        self._taken_version: int | None = None
        self._due_at = 0.0

    def status(self) -> dict[str, Any]:
        return {
            "arrived": self.snapshots.has_arrived(),
            "due": time.monotonic() > self._due_at,
            "join requests": [] if self._engine.tracer else self._membership.join_requests(),
        }

    def before_step(self, statuses: Sequence[Any] | None) -> None:
        engine, every = self._engine, self._recovery.snapshot_every
        if statuses and all(status["arrived"] for status in statuses):
            self._mark_whole()
        heard = [{PeerId(*p) for p in status["join requests"]} for status in statuses or ()]
        if heard and (newcomers := set.intersection(*heard)):
            self.snapshot_and_wait()  # so that no replay needs a batch that a newcomer lacks
            self._membership.admit(newcomers)
            engine.job.transport.check()
        due, version = statuses and all(s["due"] for s in statuses), engine.progress.version
        if len(engine.job.global_ranks) == 1:
            self._forget_before(version)
        elif self._taken_version is None or (every and version >= self._taken_version + every):
            self._finish()
            self._take()
        elif not every and self.snapshots.pending is None and due:
            self._take()

    def after_step(self, rows: int, seconds: float) -> None:
        self.stepped_to = max(self.stepped_to, self._engine.progress.version)

    def after_change(self) -> None:
        self.snapshot_and_wait()

    def before_close(self) -> None:
        self._membership.inviting = False  # a quicker rank's next job must not rejoin this one

    def snapshot_and_wait(self) -> None:
        """Every rank calls this. Afterwards the present state outlives a loss."""
        if self._taken_version != self._engine.progress.version:
            self._finish()
            self._take()
        self._finish()

    def snapshot_if_quick(self) -> None:
        """Every rank calls this after a rejoin.

        The others' last snapshot still holds, so training waits only for copies that are quick.
        """
        with self._engine.job.call("weighing a snapshot") as call:
            seconds = call.exchange(sum(size / rate for _, size, rate in self._copies(True)))[0]
        if seconds < _LONGEST_WAIT_SECONDS:
            self.snapshot_and_wait()

    def _copies(self, with_frozen: bool) -> list[tuple[Move, float, float]]:
        """The moves of one snapshot, each with its bytes and the bytes a second of its link."""
        engine, costs = self._engine, self._engine.planner.cost_model
        assert costs is not None
        growth, rates = 1 + costs.costs.optimizer_bytes_per_byte, costs.cluster.bytes_per_second
        count, copies = len(engine.job.global_ranks), self._recovery.copies

        def size(name: str) -> float:
            tensor = engine.state[name]
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                return tensor.nbytes if with_frozen else 0
            return tensor.nbytes * growth

        return [
            (move, size(move.name), float(rates[move.source, move.sink]))
            for move in copies_for(engine.model.holders, count, copies)
        ]

    def _take(self) -> None:
        engine, job, start = self._engine, self._engine.job, time.monotonic()
        version, costs = engine.progress.version, engine.planner.cost_model
        assert costs is not None
        with job.errors_end_job():
            self.snapshots.copy(engine)
        copies = self._copies(False)  # as the next one will be
        moves = [copy[0] for copy in copies]
        if self._taken_version is None:  # after a recovery, most keepers have what is frozen
            with job.call("comparing frozen weights") as call:
                self.snapshots.assume_sent(moves, call.exchange(self.snapshots.digests()))
        self.snapshots.spread(version, moves, job.transport, costs.cluster)
        seconds = sum(
            processor_seconds(size, rate)
            for move, size, rate in copies
            if job.rank in (move.source, move.sink)
        ) / min(1, costs.capacities[job.rank].speed)
        seconds += sum(
            size * float(costs.network.codings.seconds_per_byte[CODED, job.rank])
            for move, size, _ in copies
            if job.rank in (move.source, move.sink) and costs.network.slow[move.source, move.sink]
        )
        seconds += _FIXED_SECONDS + time.monotonic() - start
        self._taken_version, self._due_at = version, start + _TRAINING_PER_SNAPSHOT * seconds

    def _finish(self) -> None:
        if self.snapshots.pending is not None:
            with self._engine.job.call("finishing a snapshot") as call:
                call.wait_until(self.snapshots.has_arrived, "a snapshot")
                call.exchange()
            self._mark_whole()

    def _mark_whole(self) -> None:
        if self.snapshots.pending is not None:
            self._forget_before(self.snapshots.pending)
            self.snapshots.pending = None

    def _forget_before(self, version: int) -> None:
        self.snapshots.keep_only(range(version, 2**62))
        self.journal.forget_before(version)


class FirstSnapshot(Command):
    """Takes the first snapshot. Followers run it by themselves, so it is not announced."""

    def announce(self, local_data: LocalData) -> Command:
        return self

    def run(self, engine: Engine) -> None:
        engine.hook(Snapshotter).snapshot_and_wait()
