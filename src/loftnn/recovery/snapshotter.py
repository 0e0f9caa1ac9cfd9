"""Taking snapshots between steps, and letting restarted ranks in."""

import time
from collections.abc import Sequence
from typing import Any

from loftnn.configuration import Recovery
from loftnn.engine import training_state as storing
from loftnn.engine.engine import Training
from loftnn.net.background import processor_seconds
from loftnn.recovery.journal import Journal
from loftnn.recovery.membership import Membership
from loftnn.recovery.snapshots import Snapshots, copies_for
from loftnn.state.transfer import Move

_FIXED_SECONDS = 2e-3
_LONGEST_WAIT_SECONDS = 2.0
_TRAINING_PER_SNAPSHOT = 40  # seconds, for each that a snapshot takes from a processor


class Snapshotter:
    """An attendant. The journal reaches back to the last snapshot that all ranks know is whole."""

    def __init__(self, training: Training, membership: Membership, recovery: Recovery) -> None:
        self._training, self._membership, self._recovery = training, membership, recovery
        self.snapshots, self.journal = Snapshots(training.budget), Journal(training.budget)
        self.listen()

    def listen(self) -> None:
        """To a new transport."""
        self.snapshots.listen(self._training.session.transport)
        self._taken: int | None = None  # the version
        self._rested_at = 0.0

    def note(self) -> dict[str, Any]:
        return {
            "arrived": self.snapshots.has_arrived(),
            "rested": time.monotonic() > self._rested_at,
            "knocking": {} if self._training.tracer else self._membership.knocking(),
        }

    def before_step(self, notes: Sequence[Any] | None) -> None:
        training, every = self._training, self._recovery.snapshot_every
        if notes and all(note["arrived"] for note in notes):
            self._is_whole()
        heard = [note["knocking"] for note in notes or [{"knocking": {}}]]
        if knocking := {
            incarnation: r
            for incarnation, r in heard[0].items()
            if all(incarnation in h for h in heard)
        }:
            self.secure()  # so that no replay needs a batch which the newcomer has not seen
            self._membership.admit(knocking)
            training.session.transport.check()
        rested = notes and all(note["rested"] for note in notes)
        if training.session.world_size == 1:
            self._forget_before(training.version)
        elif self._taken is None or (every and training.version >= self._taken + every):
            self._finish()
            self._take()
        elif not every and self.snapshots.pending is None and rested:
            self._take()

    def secure(self) -> None:
        """Every rank calls this. Afterwards the present state outlives a loss."""
        if self._taken != self._training.version:
            self._finish()
            self._take()
        self._finish()

    def begin_again(self) -> None:
        """Every rank calls this after a rejoin. The others' last snapshot still holds, so
        training waits for the newcomers' copies only if they are quick."""
        with self._training.session.call("weighing a snapshot") as call:
            seconds = sum(size / rate for _, size, rate in self._copies())
            seconds = call.exchange(seconds)[0]
        if seconds < _LONGEST_WAIT_SECONDS:
            self.secure()

    def _copies(self) -> list[tuple[Move, float, float]]:
        """Each with its bytes, and the bytes a second of its link."""
        session, cost_model = self._training.session, self._training.pipeline.cost_model
        assert cost_model is not None
        growth, rates = (
            1 + cost_model.costs.optimizer_bytes_per_byte,
            cost_model.cluster.bytes_per_second,
        )
        return [
            (move, session.state[move.name].nbytes * growth, float(rates[move.source, move.sink]))
            for move in copies_for(session.holders, session.world_size, self._recovery.copies)
        ]

    def _take(self) -> None:
        training, session, start = self._training, self._training.session, time.monotonic()
        version, cost_model = training.version, training.pipeline.cost_model
        assert cost_model is not None
        try:
            storing.shelve(training, self.snapshots.at(version))
        except Exception as error:
            session.transport.report(error)
            raise
        copies = self._copies()
        self.snapshots.spread(
            version, [c[0] for c in copies], session.transport, cost_model.cluster
        )
        seconds = sum(
            processor_seconds(size, rate)
            for move, size, rate in copies
            if session.rank in (move.source, move.sink)
        ) / min(1, cost_model.capacities[session.rank].speed)
        seconds += _FIXED_SECONDS + time.monotonic() - start
        self._taken, self._rested_at = version, start + _TRAINING_PER_SNAPSHOT * seconds

    def _finish(self) -> None:
        if self.snapshots.pending is not None:
            with self._training.session.call("finishing a snapshot") as call:
                self.snapshots.await_arrival(call)
                call.exchange()
            self._is_whole()

    def _is_whole(self) -> None:
        if self.snapshots.pending is not None:
            self._forget_before(self.snapshots.pending)
            self.snapshots.pending = None

    def _forget_before(self, version: int) -> None:
        self.snapshots.keep_only(range(version, 2**62))
        self.journal.forget_before(version)
