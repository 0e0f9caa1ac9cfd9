"""Planning again when the devices or the links are no longer as they were measured."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

from loftnn.engine import training_state as storing
from loftnn.engine.drift import Drift, move_seconds
from loftnn.engine.engine import Training
from loftnn.engine.modes import under
from loftnn.engine.planner import plan_on_ranks, planning_rank
from loftnn.errors import InputError
from loftnn.plan import Plan, PlanOptions
from loftnn.planning.cost_model import Problem
from loftnn.planning.search import find_plan, seconds_of
from loftnn.planning.simulator import simulated_seconds
from loftnn.recovery.snapshots import Snapshot
from loftnn.state.transfer import parts_of
from loftnn.units import format_seconds

log = logging.getLogger("loftnn")


class Replanner:
    """An attendant, for a plan that the planner made."""

    def __init__(self, training: Training, options: PlanOptions) -> None:
        self._training, self._options = training, options
        self._drift: Drift | None = None

    def note(self) -> float | None:
        return self._training.last_seconds

    def before_step(self, notes: Sequence[Any] | None) -> None:
        training, pipeline = self._training, self._training.pipeline
        if notes is None:  # the ranks may have changed, and a new one knows nothing of the past
            self._drift = None
        elif len(notes) > 1 and None not in notes and not training.tracer:
            self._drift = self._drift or Drift(training.plan.predicted_step_seconds or 0.0)
            # The rank that came last has waited for no other's data loader.
            if self._drift.is_due(min(notes), pipeline.rows / training.last_rows):
                self._check(self._drift)

    def _check(self, drift: Drift) -> None:
        training, session, start = self._training, self._training.session, time.perf_counter()
        old = training.pipeline.executor.plan
        changed, problem = self._measure()
        rank = planning_rank(problem.cost_model)
        with session.call("looking for a better plan") as call:  # a thorough search takes seconds
            found = find_plan(problem, quick=True) if changed and call.rank == rank else None
            hopeful = call.exchange(seconds_of(found) < simulated_seconds(old, problem))[rank]
        new = plan_on_ranks(session, problem) if hopeful else old
        now, then, pays = self._weigh(drift, old, new, problem)
        if pays:  # the plan was made to fit that reading, noise included, so take another
            now, then, pays = self._weigh(drift, old, new, self._measure()[1])
        with session.call("ending the measuring") as call:
            drift.checked(call.exchange(time.perf_counter() - start)[0])
        training.plan = dataclasses.replace(training.plan, predicted_step_seconds=now)
        if pays and self._move_to(dataclasses.replace(new, predicted_step_seconds=then)):
            drift.expect(then)
            if session.rank == 0:
                text = (
                    "Speeds or links have changed. A new plan takes %s a step, in the place of %s."
                )
                log.warning(text, format_seconds(then), format_seconds(now))
                log.info("%s", new.explanation)

    def _measure(self) -> tuple[bool, Problem]:
        """Whether much has changed since the last reading, and what to plan for now."""
        training, session = self._training, self._training.session
        with under(session.state, session.device, training.first_conditions):
            changed = training.pipeline.measure_again()
        return changed, training.pipeline.problem(self._options)

    def _weigh(
        self, drift: Drift, old: Plan, new: Plan, problem: Problem
    ) -> tuple[float, float, bool]:
        """The step time of each plan, and whether the move pays. All ranks get rank 0's answer."""
        with self._training.session.call("weighing a new plan") as call:
            now, then = simulated_seconds(old, problem), simulated_seconds(new, problem)
            pays = drift.repays(now, then, move_seconds(old, new, problem.cost_model))
            now, then, pays = call.exchange([now, then, pays])[0]
        return now, then, pays

    def _move_to(self, plan: Plan) -> bool:
        training, session = self._training, self._training.session
        snapshot, changes = Snapshot(training.budget.store()), None
        with session.call("leaving a plan") as call:
            try:
                storing.shelve(training, snapshot)
                changes = training.optimization.changes()
            except InputError as error:
                log.warning("A faster plan cannot be taken up. %s", error)
            found = call.exchange(changes)
        if None in found:
            return False
        assert snapshot.progress is not None
        try:
            parts = parts_of(session.holders)
            storing.take_up(training, plan, snapshot.store, parts, snapshot.progress)
        except BaseException as error:
            session.transport.report(error)  # some ranks have let go of their state
            raise
        training.optimization.repeat([change for own in found for change in own])
        return True
