"""Carrying a `Trainer`'s commands across the loss and the return of ranks."""

import contextlib
import logging
from typing import Any

from torch import Tensor

from loftnn.comm.rendezvous import Group
from loftnn.configuration import Recovery
from loftnn.engine.commands import Close, Load, Step
from loftnn.engine.engine import Command, Engine
from loftnn.engine.modes import Modes
from loftnn.engine.param_groups import Change
from loftnn.engine.problems import wants_channels_last
from loftnn.errors import (
    CaptureError,
    CheckpointError,
    InputError,
    LoftError,
    NoCheckpointError,
    PeerLostError,
    PlanError,
    RankFailedError,
)
from loftnn.plan import Plan
from loftnn.planning.measurements import Measurements
from loftnn.recovery.job import RecoverableJob
from loftnn.recovery.membership import CutOff, Round
from loftnn.recovery.reports import Report, changes_at, exchange_reports
from loftnn.recovery.rescue import rescue
from loftnn.recovery.restoring import Unrecoverable, restore
from loftnn.recovery.snapshotter import FirstSnapshot, Snapshotter
from loftnn.trees import map_tensors

log = logging.getLogger("loftnn")

_MOST_TRIES = 4  # of one group, without a command that works


class Supervisor:
    """Runs an engine's commands, and when ranks are lost, regroups and runs them again.

    The survivors are then at most one command apart. Those ahead run their last one again if it
    was read-only, or else tell the others how it ended.
    """

    def __init__(self, engine: Engine, job: RecoverableJob, recovery: Recovery) -> None:
        requested = engine.settings.requested_plan
        if isinstance(requested, Plan) and requested.all_reduce == "backend":
            raise PlanError(
                "A sum with all_reduce='backend' cannot outlive a lost rank. With recovery=, use "
                "'auto', 'ring' or 'star'."
            )
        self._engine, self._job, self._recovery = engine, job, recovery
        self._membership = job.membership
        self._snapshotter = Snapshotter(engine, job.membership, recovery)
        engine.hooks.append(self._snapshotter)
        self._commands_ended = 0
        self._start_version = 0  # before the present command
        self._last_read_only: tuple[Command, Modes] | None = None
        self._last_failure: str | None = None
        self._changes: dict[int, list[Change]] = {}  # to the optimizer's options, at each version
        self._is_new = job.rejoining  # until a command of its own has worked
        self._inherited: list[Change] = []
        self._group = [] if self._is_new else job.membership.group
        self._trusted, self._tries = set(self._group), 0  # who has taken part in one that worked
        self._fatal_error: BaseException | None = None
        self._closing = False

    def start(self) -> None:
        """Starts the engine with the other ranks, or rejoins the job that they have going."""
        engine, requested = self._engine, self._engine.settings.requested_plan
        if not self._is_new:
            self._membership.confirm(self._job.transport)
            engine.start()
            self.run(FirstSnapshot())
            return
        if not engine.follows:  # capturing takes seconds, for which the others need not wait
            engine.agree_on_data()
            engine.state.channels_last = (
                requested.channels_last
                if isinstance(requested, Plan)
                else wants_channels_last(engine.planner.workload, engine.optimizer.factory)
            )
            with contextlib.suppress(CaptureError):
                engine.planner.workload.graph()
        self._membership.ask_to_join()
        self._recover(PeerLostError("This rank rejoins."))

    def run(self, command: Command) -> Any:
        """Like `Engine.run`, but it raises `PeerLostError` only if this rank cannot go on."""
        if self._is_new and isinstance(command, Load):
            steps = self._engine.progress.steps
            return log.warning(
                "This rank has rejoined a job at step %d, so it loads nothing.", steps
            )
        if isinstance(command, Close):
            self._closing, self._membership.inviting = True, False
        try:
            return self._run_and_record(command)
        except KeyboardInterrupt as error:
            self._job.abort(error)
            raise
        except NoCheckpointError as error:
            if self._job.global_ranks[0] == (first := self._job.first_rank):
                raise
            # A script must not take this for its first run.
            raise CheckpointError(
                f"Rank {first} is lost, and may have the checkpoint. {error}"
            ) from None

    def _run_and_record(self, command: Command) -> Any:
        if self._fatal_error:
            raise self._fatal_error
        engine, again = self._engine, None
        self._start_version = version = engine.progress.version
        if not engine.follows:
            if self._is_new:
                engine.optimizer.repeat_changes(self._inherited)
            self._changes[version] = engine.optimizer.changes()
        if isinstance(command, Step):
            self._snapshotter.journal.keep(version, command, Modes.of(engine.model))
        elif command.read_only:
            again = map_tensors(Tensor.clone, command), Modes.of(engine.model)
        try:
            result = self._run_until_done(command)
        except Exception as error:
            self._last_read_only, self._last_failure = None, f"{type(error).__name__}: {error}"
            raise
        finally:
            self._commands_ended += 1
        again = again if engine.progress.version == version else None
        self._last_read_only, self._last_failure = again, None
        data_ranks = engine.local_data and engine.local_data.data_ranks
        self._membership.may_resign = data_ranks != [self._job.rank]
        self._trusted, self._tries, self._is_new = set(self._group), 0, False
        oldest = min(self._snapshotter.snapshots.kept, default=version)
        self._changes = {at: found for at, found in self._changes.items() if found and at >= oldest}
        return result

    def _run_until_done(self, command: Command) -> Any:
        while True:
            try:
                return self._engine.run(command)
            except Exception as error:
                if not (isinstance(error, PeerLostError) or self._expel_newcomers(error)):
                    raise
                failure = self._recover(error)
            if self._engine.progress.version > self._start_version:  # other ranks had finished it
                return self._engine.progress.result
            if failure:
                raise RankFailedError(f"This call has failed on other ranks, with {failure}")

    def _expel_newcomers(self, error: Exception) -> bool:
        """Blames the error on restarted ranks, if there are any. They must not end the job."""
        if self._is_new:
            self._membership.expel([self._job.identity])
            self._fatal_error = self._with_hint(error) if isinstance(error, InputError) else error
            raise self._fatal_error from error.__cause__
        if newcomers := set(self._group) - self._trusted:
            log.warning("A restarted rank is left out again. %s", error)
            self._membership.expel(newcomers)
        return bool(newcomers)

    def _with_hint(self, error: LoftError) -> LoftError:
        if not (self._is_new and self._engine.holds_version):
            return error
        return type(error)(
            f"{error} This rank has rejoined at step {self._engine.progress.steps}, so its first "
            "call must be trainer.step, with the batch of that step: start the loop at "
            "trainer.steps. The other ranks go on without it."
        )

    def _recover(self, cause: Exception) -> str | None:
        """Forms groups until one works. Tells how the present command failed on ranks ahead."""
        try:
            while True:
                round = self._regroup(cause)
                self._job.term = round.number
                try:
                    self._job.connect(self._membership.propose(round, self._job.card()))
                    self._snapshotter.listen()
                    self._membership.confirm(self._job.transport)
                    return self._resume()
                except PeerLostError as error:
                    cause = error
                except Exception as error:
                    cause = error
                    if isinstance(error, Unrecoverable) or not self._expel_newcomers(error):
                        raise
        except Exception as error:
            self._fatal_error = error.__cause__ if isinstance(error, Unrecoverable) else error
            if isinstance(error, PeerLostError):  # it can hear that it is out before it hears why
                written = self._rescue(error.fellows if isinstance(error, CutOff) else None)
                self._fatal_error = self._with_hint(PeerLostError(f"{error}{written}"))
            elif not isinstance(error, Unrecoverable) and (written := self._rescue(None)):
                log.warning("%s", written.strip())
            self._membership.expel([self._job.identity])
        assert self._fatal_error is not None
        raise self._fatal_error

    def _rescue(self, fellows: Round | None) -> str:
        """Saves what may be the only copy of the newest state: with those cut off too, or alone."""
        job, own = self._job, self._job.identity
        if self._is_new or self._closing or self._membership.is_outlived():
            return ""
        for group in filter(None, [fellows, Round(-1, [own])]):
            try:
                card = job.card()
                is_alone = group.group == [own]
                job.connect(
                    Group([own], [card])
                    if is_alone
                    else self._membership.propose(group, card, True)
                )
                with contextlib.closing(job.transport):
                    with job.call("comparing what is left") as call:
                        reports = exchange_reports(call, self._report())
                    snapshots = self._snapshotter.snapshots
                    return rescue(self._engine, snapshots, reports, self._recovery, is_cut_off=True)
            except PeerLostError:
                continue
        return ""

    def _regroup(self, cause: Exception) -> Round:
        engine = self._engine
        self._job.transport.broadcast_error(cause)
        self._job.transport.close()
        if engine.holds_version:
            self._snapshotter.snapshots.copy(engine)
        round = self._membership.next_round()
        self._tries = self._tries + 1 if round.group == self._group else 0
        if self._tries > _MOST_TRIES:
            raise cause
        self._group = round.group
        return round

    def _resume(self) -> str | None:
        engine, planner = self._engine, self._engine.planner
        remedy = "Start the same script on every rank."
        with self._job.call(
            "recovering", {"the model": engine.state.fingerprint()}, remedy
        ) as call:
            reports = exchange_reports(call, self._report())
            covered, group = [report.measured for report in reports], set(self._job.global_ranks)
            best = max(covered, key=lambda ranks: len(group.intersection(ranks)))
            tells = covered.index(best) == call.rank and covered.count(best) < len(covered)
            told = call.exchange(tells and planner.measurements and planner.measurements.to_json())
        if covered[call.rank] != best:
            planner.measurements = Measurements.from_json(told[covered.index(best)])
        engine.saved_at = max(report.saved_at for report in reports)
        engine.saved_version = max(report.saved_version for report in reports)
        going_on = [
            r for r in reports if not r.closing and (r.commands_ended or 0) >= self._commands_ended
        ]
        if self._closing and (going_on or all(report.closing for report in reports)):
            raise Unrecoverable from PeerLostError("No other rank needs this one to recover.")
        engine.stop.agreed = any(report.stopping for report in reports)
        restore(engine, self._snapshotter.snapshots, reports, self._recovery)
        target = max(report.reached for report in reports)
        if any(report.new for report in reports) and engine.progress.version >= target:
            self._snapshotter.snapshot_if_quick()
        return None if engine.follows else self._catch_up(reports, target)

    def _report(self) -> Report:
        engine, snapshotter = self._engine, self._snapshotter
        kept = list(snapshotter.snapshots.kept.items())
        takes_part = not (engine.follows or (self._is_new and not self._changes))
        return Report(
            snapshots={version: (found.store.contents(), found.header) for version, found in kept},
            reached=max(self._start_version, snapshotter.stepped_to),
            journal=snapshotter.journal.versions(),
            changes=self._changes,
            commands_ended=self._commands_ended if takes_part else None,
            failure=self._last_failure,
            follows=engine.follows,
            closing=self._closing,
            stopping=engine.stop.agreed,
            new=self._is_new,
            saved_version=engine.saved_version,
            saved_at=engine.saved_at,
            measured=found.global_ranks if (found := engine.planner.measurements) else [],
        )

    def _catch_up(self, reports: list[Report], target: int) -> str | None:
        """Replays the steps up to the version `target`, on a rank with data. Followers follow."""
        engine, optimizer = self._engine, self._engine.optimizer
        while (version := engine.progress.version) < target:
            optimizer.repeat_changes(changes_at(reports, version))
            self._run_again(*self._snapshotter.journal.read(version))
        counts = {
            r.commands_ended: r.failure for r in reversed(reports) if r.commands_ended is not None
        }
        most = max(counts, default=0)
        if reports[self._job.rank].commands_ended is None:
            self._commands_ended, self._inherited = most, changes_at(reports, version, most)
        elif version == self._start_version:
            optimizer.repeat_changes(changes_at(reports, version, self._commands_ended))
        if self._commands_ended < most:
            return counts[most] or ""
        if self._last_read_only and any(count < self._commands_ended for count in counts):
            self._run_again(*self._last_read_only)
        return None

    def _run_again(self, command: Command, modes: Modes) -> None:
        with modes.applied(self._engine.model):
            self._engine.run(command)
