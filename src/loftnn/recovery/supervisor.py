"""Carrying a `Trainer`'s calls across the loss and the return of ranks."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from loftnn.configuration import Recovery
from loftnn.engine import training_state as storing
from loftnn.engine.engine import Training
from loftnn.engine.modes import conditions_of, under
from loftnn.engine.param_groups import Change
from loftnn.engine.planner import plan_on_ranks
from loftnn.errors import InputError, LoftError, PeerLostError, PlanError, RankFailedError
from loftnn.plan import Plan, PlanOptions, ranks_of
from loftnn.planning.measurements import Measurements
from loftnn.recovery.membership import Membership, Round
from loftnn.recovery.snapshots import gathered
from loftnn.recovery.snapshotter import Snapshotter
from loftnn.state.transfer import Parts
from loftnn.units import format_ranks

log = logging.getLogger("loftnn")

_MOST_TRIES = 4  # of one group, without a call that works
_REJOINING = (
    "This rank has rejoined at step {steps}, so its first call must be trainer.step, with the "
    "batch of that step: start the loop at trainer.steps. The other ranks go on without it."
)

Report = dict[str, Any]


class _Final(Exception):
    """Its cause is what no recovery can mend."""


class Recovering:
    """When a rank is lost, the others are at most one call apart. Those ahead make the last call
    again, or tell how it ended."""

    def __init__(self, training: Training, membership: Membership, recovery: Recovery) -> None:
        if isinstance(training.wish, Plan) and training.wish.all_reduce == "backend":
            raise PlanError(
                "A sum with all_reduce='backend' cannot outlive a lost rank. With recovery=, use "
                "'auto', 'ring' or 'star'."
            )
        self._training, self._membership, self._recovery = training, membership, recovery
        self._session, self.protecting = (
            training.session,
            Snapshotter(training, membership, recovery),
        )
        training.attendants.append(self.protecting)
        self._calls, self._start_version = 0, 0
        self._again: Callable[[], Any] | None = None  # the last call, if it changed nothing
        self._last_failure: str | None = None
        self._changes: dict[int, list[Change]] = {}  # by hand, at each version
        self.is_new = self._session.job.rejoining  # until a call of its own has worked
        self._inherited: list[Change] = []
        self._lives = [] if self.is_new else membership.group
        self._proven, self._tries = set(self._lives), 0
        self._final: BaseException | None = None
        self._closing = False

    def begin_closing(self) -> None:
        self._closing, self._membership.inviting = True, False

    def start(self) -> None:
        training = self._training
        if self.is_new:
            if not training.follows:  # what takes seconds is done before the others have to wait
                training.meet()
                training.pipeline.warm_up(training.wish, training.optimization.factory)
            self._membership.knock()
            self._recover(PeerLostError("This rank rejoins."))
        else:
            self._confirm()
            training.meet()
            training.start(must_measure=True)
            self.run(self.protecting.secure)

    def run(self, call: Callable[[], Any], batch: Any = None, repeatable: bool = False) -> Any:
        """Every rank calls this. `batch` is that of a step."""
        if self._final:
            raise self._final
        training, session = self._training, self._session
        self._start_version = version = training.version
        if self.is_new and not training.follows:
            training.optimization.repeat(self._inherited)
        if not training.follows:
            self._changes[version] = training.optimization.changes()
        if batch is not None:
            conditions = conditions_of(session.state, session.device)
            self.protecting.journal.keep(version, batch, conditions)
        try:
            result = self._until_done(call)
        except Exception as error:
            self._again, self._last_failure = None, f"{type(error).__name__}: {error}"
            raise
        finally:
            self._calls += 1
        self._again, self._last_failure = call if repeatable else None, None
        self._proven, self._tries, self.is_new = set(self._lives), 0, False
        oldest = min(self.protecting.snapshots.kept, default=version)
        self._changes = {at: found for at, found in self._changes.items() if found and at >= oldest}
        return result

    def _until_done(self, call: Callable[[], Any]) -> Any:
        while True:
            try:
                return call()
            except PeerLostError as error:
                failure = self._recover(error)
            except Exception as error:
                if not self._blames_newcomers(error):
                    raise
                failure = self._recover(error)
            if self._training.version > self._start_version:
                return self._training.result
            if failure:
                raise RankFailedError(f"This call has failed on other ranks, with {failure}")

    def _blames_newcomers(self, error: Exception) -> bool:
        """A restarted rank that fails, or does something else, must not end the job."""
        if self.is_new:
            self._membership.expel([self._membership.incarnation])
            self._final = self._with_hint(error) if isinstance(error, InputError) else error
            raise self._final from error.__cause__
        if newcomers := set(self._lives) - self._proven:
            log.warning("A restarted rank is left out again. %s", error)
            self._membership.expel(newcomers)
        return bool(newcomers)

    def _with_hint(self, error: LoftError) -> LoftError:
        if not (self.is_new and self._training.intact):
            return error
        hint = _REJOINING.format(steps=self._training.pipeline.training_calls)
        return type(error)(f"{error} {hint}")

    def _recover(self, cause: Exception) -> str | None:
        """If the present call has failed on ranks that were ahead, it tells how."""
        try:
            while True:
                gathering = self._regroup(cause)
                try:
                    self._session.job.connect(gathering)
                    self.protecting.listen()
                    self._confirm()
                    return self._restore()
                except PeerLostError as error:
                    cause = error
                except Exception as error:
                    if isinstance(error, _Final) or not self._blames_newcomers(cause := error):
                        raise
        except Exception as error:
            self._final = error.__cause__ if isinstance(error, _Final) else error
            if isinstance(error, PeerLostError):  # it can hear that it is out before it hears why
                self._final = self._with_hint(error)
        assert self._final is not None
        raise self._final

    def _regroup(self, cause: Exception) -> Round:
        training, transport = self._training, self._session.transport
        transport.report(cause)
        transport.close()
        if training.intact:
            storing.shelve(training, self.protecting.snapshots.at(training.version))
        gathering = self._membership.next_round()
        self._tries = self._tries + 1 if gathering.lives == self._lives else 0
        if self._tries > _MOST_TRIES:
            raise cause
        self._lives = gathering.lives
        return gathering

    def _confirm(self) -> None:
        transport = self._session.transport
        self._membership.confirm(lambda: transport.report(PeerLostError("The ranks regroup.")))

    def _restore(self) -> str | None:
        training, session, snapshots = self._training, self._session, self.protecting.snapshots
        invariants = {"the model": session.state.fingerprint()}
        with session.call("recovering", invariants, "Start the same script on every rank.") as call:
            reports = call.exchange(self._report())
            knowing = [rank for rank, report in enumerate(reports) if report["priced"]]
            tells = knowing[:1] == [call.rank] and len(knowing) < len(reports)
            cost_model = call.exchange(
                training.pipeline.stored_prices().as_json() if tells else None
            )
        going_on = [r for r in reports if not r["closing"] and (r["calls"] or 0) >= self._calls]
        if self._closing and (going_on or all(report["closing"] for report in reports)):
            raise _Final from PeerLostError("No other rank needs this one to recover.")
        training.stop_agreed = any(report["stopping"] for report in reports)
        target = max(report["reached"] for report in reports)
        parts, progress = self._newest_whole(reports, target)
        snapshots.keep_only(range(progress["version"] + 1))
        if all(report["follows"] for report in reports):
            self._give_up(PeerLostError("No rank with data is left."), parts, progress)
        training.meet()
        if session.rank not in knowing:
            training.pipeline.adopt_prices(Measurements.from_json(cost_model[knowing[0]]))
        try:
            plan = self._plan()
        except PlanError as error:
            self._give_up(PlanError(f"The model no longer fits. {error}"), parts, progress)
        storing.take_up(training, plan, snapshots.at(progress["version"]).store, parts, progress)
        if session.rank == 0:
            who, steps = format_ranks(session.transport.global_ranks), progress["steps"]
            text = "Training goes on with %s, from step %d. Steps to repeat: %d."
            log.warning(text, who, steps, max(0, target - training.version))
            log.info("%s", plan.explanation or plan)
        if any(report["new"] for report in reports) and training.version >= target:
            self.protecting.begin_again()
        return None if training.follows else self._catch_up(reports, target)

    def _report(self) -> Report:
        training, kept = self._training, self.protecting.snapshots.kept
        takes_part = not (training.follows or (self.is_new and not self._changes))
        return {
            "versions": {str(version): kept[version].inventory() for version in list(kept)},
            "reached": max(self._start_version, training.stepped_to),
            "journal": self.protecting.journal.versions(),
            "changes": {str(version): found for version, found in self._changes.items()},
            "calls": self._calls if takes_part else None,
            "failure": self._last_failure,
            "follows": training.follows,
            "closing": self._closing,
            "stopping": training.stop_agreed,
            "new": self.is_new,
            "priced": training.has_prices,
        }

    def _newest_whole(self, reports: list[Report], target: int) -> tuple[Parts, storing.Progress]:
        journals = [set(report["journal"]) for report in reports if not report["follows"]]
        for version in sorted({int(v) for r in reports for v in r["versions"]}, reverse=True):
            found = [report["versions"].get(str(version)) for report in reports]
            progress = next((own["progress"] for own in found if own and own["progress"]), None)
            repeatable = all(journal >= set(range(version, target)) for journal in journals)
            if progress and repeatable and (parts := gathered(found, self._session.state)):
                return parts, progress
        raise _Final from PeerLostError(
            f"Only {format_ranks(self._session.transport.global_ranks)} can go on, and every "
            "copy of a part of the state was on the lost ranks. Resume from a checkpoint, and "
            "raise Recovery(copies=)."
        )

    def _plan(self) -> Plan:
        training, wish = self._training, self._training.wish
        if isinstance(wish, Plan) and ranks_of(wish) <= set(self._session.transport.global_ranks):
            return self._session.from_job(wish)
        options = PlanOptions() if isinstance(wish, Plan) else wish
        return plan_on_ranks(self._session, training.pipeline.problem(options))

    def _give_up(self, error: LoftError, parts: Parts, progress: storing.Progress) -> NoReturn:
        session, steps = self._session, progress["steps"]
        path = Path(self._recovery.rescue or f"loftnn-rescue-{steps}")
        store = self.protecting.snapshots.at(progress["version"]).store
        with session.call("writing a last checkpoint") as call:
            facts = {"progress": progress, "extra": None}
            storing.write(self._training, call, path, parts, store.get, facts)
        raise _Final from type(error)(
            f"{error}\nRank {session.transport.global_ranks[0]} has written the checkpoint of step "
            f"{steps} to {path}. Load it in a new job."
        )

    def _catch_up(self, reports: list[Report], target: int) -> str | None:
        """On the ranks with data. The others just follow."""
        training, session = self._training, self._session

        def changes(calls: int | None = None) -> list[Change]:
            """With `calls`, of the ranks whose scripts have got just that far."""
            found = (r["changes"] for r in reports if calls in (None, r["calls"]))
            return [change for own in found for change in own.get(str(training.version), [])]

        while training.version < target:
            (inputs, targets), conditions = self.protecting.journal.read(training.version)
            training.optimization.repeat(changes())
            with under(session.state, session.device, conditions):
                training.step(inputs, targets, replay=True)
        ranks = [report for report in reports if report["calls"] is not None]
        ahead = max(ranks, key=lambda report: report["calls"], default={"calls": 0})
        if reports[session.rank]["calls"] is None:
            self._calls, self._inherited = ahead["calls"], changes(ahead["calls"])
        elif training.version == self._start_version:
            training.optimization.repeat(changes(self._calls))
        if self._calls < ahead["calls"]:
            return str(ahead["failure"] or "")
        if self._again and any(report["calls"] < self._calls for report in ranks):
            self._again()
        return None
