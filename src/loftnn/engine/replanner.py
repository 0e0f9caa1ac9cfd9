"""Planning again when the devices or the links are no longer as they were measured."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loftnn.engine import training_state
from loftnn.engine.drift import Drift, move_seconds, step_over_busy
from loftnn.engine.engine import Engine
from loftnn.engine.hooks import StepHook
from loftnn.engine.planner import planning_rank, with_global_ranks
from loftnn.engine.rehearsal import Verdict, against_one_device
from loftnn.errors import InputError
from loftnn.plan import Plan, PlanOptions
from loftnn.planning.cost_model import Problem
from loftnn.planning.search import find_plan, seconds_of
from loftnn.planning.simulator import Simulator, simulated_seconds
from loftnn.state.transfer import parts_of
from loftnn.units import format_seconds

log = logging.getLogger("loftnn")

_MISSED = 1.2


class Replanner(StepHook):
    """Watches the time of a step, and moves to a faster plan when that repays the move."""

    def __init__(self, engine: Engine, options: PlanOptions) -> None:
        self._engine, self._options = engine, options
        self._drift: Drift | None = None
        self._executor: object = None  # whose steps `_drift` has seen
        self._rows = 0
        self._step_over_busy: float | None = None
        self._seconds: list[float] | None = None  # of the last step, and as its passes imply

    def status(self) -> list[float] | None:
        return self._seconds

    def after_step(self, rows: int, seconds: float) -> None:
        ratio = self._step_over_busy
        implied = ratio * self._engine.executor.busy_seconds if ratio else math.inf
        self._rows, self._seconds = rows, [seconds, implied]

    def before_step(self, statuses: Sequence[Any] | None) -> None:
        engine = self._engine
        if statuses is None:  # the ranks may have changed, and a new one knows nothing of the past
            self._drift = self._seconds = self._step_over_busy = None
        elif (
            statuses[1:]
            and None not in statuses
            and engine.planner.cost_model
            and not engine.tracer
        ):
            # Another executor is the split check's doing.
            if not self._drift or engine.executor is not self._executor:
                self._drift = Drift(engine.plan.predicted_step_seconds or 0.0)
                self._follow_plan()
            # The rank that came last has waited for no other's data loader.
            seconds, implied = map(min, zip(*statuses, strict=True))
            if self._drift.is_due(seconds, implied, engine.planner.workload.rows / self._rows):
                self._check(self._drift)

    def _follow_plan(self) -> None:
        engine = self._engine
        self._executor, problem = engine.executor, engine.planner.problem(self._options)
        simulation = Simulator(engine.executor.plan, problem.cost_model, problem.rows).run()
        self._step_over_busy = step_over_busy(simulation, engine.job.rank)

    def _check(self, drift: Drift) -> None:
        engine, old, start = self._engine, self._engine.executor.plan, time.perf_counter()
        changed, problem = self._measure()
        rank = planning_rank(problem)
        with engine.job.call("looking for a better plan") as call:  # a thorough one takes seconds
            found = find_plan(problem, quick=True) if changed and call.rank == rank else None
            hopeful = call.exchange(seconds_of(found) < simulated_seconds(old, problem))[rank]
        new = engine.planner.search(problem) if hopeful else old
        now, then, pays = self._weigh(drift, old, new, problem)
        if pays:  # the plan was made to fit that reading, noise included, so take another
            now, then, pays = self._weigh(drift, old, new, self._measure()[1])
        text = "Speeds or links have changed. A new plan takes %s a step, in the place of %s."
        if not pays and (verdict := self._question(drift, old)):
            new, now, then = verdict.plan, verdict.questioned_seconds, seconds_of(verdict.plan)
            pays = drift.repays(now, then, move_seconds(old, new, problem.cost_model), True)
            text = "One device alone takes %s a step, and the plan took %s. Training moves there."
        with engine.job.call("ending the measuring") as call:
            drift.checked(call.exchange(time.perf_counter() - start)[0])
        engine.plan = replace(engine.plan, predicted_step_seconds=now)
        if pays and move_to(engine, replace(new, predicted_step_seconds=then)):
            self._follow_plan()
            drift.expect(then)
            if engine.job.rank == 0:
                log.warning(text, format_seconds(then), format_seconds(now))
                log.info("%s", new.explanation)

    def _question(self, drift: Drift, plan: Plan) -> Verdict | None:
        """If the steps take much longer than predicted, tries whether one device is quicker."""
        engine = self._engine
        if drift.step_seconds < _MISSED * seconds_of(engine.plan):
            return None
        seen = replace(plan, predicted_step_seconds=drift.step_seconds)
        with engine.first_modes.applied(engine.model):
            return against_one_device(seen, engine.planner, self._options)

    def _measure(self) -> tuple[bool, Problem]:
        """Tells whether much has changed since the last reading, and what to plan for now."""
        engine = self._engine
        with engine.first_modes.applied(engine.model):
            changed = engine.planner.measure_again()
        return changed, engine.planner.problem(self._options)

    def _weigh(
        self, drift: Drift, old: Plan, new: Plan, problem: Problem
    ) -> tuple[float, float, bool]:
        """The step time of each plan, and whether the move pays. All ranks get rank 0's answer."""
        with self._engine.job.call("weighing a new plan") as call:
            now, then = simulated_seconds(old, problem), simulated_seconds(new, problem)
            pays = drift.repays(now, then, move_seconds(old, new, problem.cost_model))
            now, then, pays = call.exchange([now, then, pays])[0]
        return now, then, pays


def plan_again(engine: Engine) -> None:
    """Every rank calls this, when the split check has found what the planner did not know."""
    options = engine.settings.requested_plan
    assert isinstance(options, PlanOptions)
    engine.check.planned_for = engine.check.restrictions
    with engine.first_modes.applied(engine.model):
        plan = engine.best_plan(options, engine.executor.plan.channels_last)
    engine.check.planned_for = engine.check.restrictions
    if plan == engine.executor.plan or move_to(engine, plan):
        engine.plan = with_global_ranks(
            replace(plan, model=engine.plan.model), engine.job.global_ranks
        )


def move_to(engine: Engine, plan: Plan) -> bool:
    """Applies the plan, unless some rank's optimizer could not be rebuilt for it."""
    snapshot, changes = training_state.Snapshot(engine.budget.store()), None
    with engine.job.call("leaving a plan") as call:
        try:
            training_state.copy_into(snapshot, engine)
            changes = engine.optimizer.changes()
        except InputError as error:
            log.warning("A better plan cannot be taken up. %s", error)
        found = call.exchange(changes)
    if None in found:
        return False
    assert snapshot.header is not None
    with engine.job.errors_end_job():  # some ranks may have let go of their state
        parts = parts_of(engine.model.holders)
        training_state.restore(engine, plan, snapshot.store, parts, snapshot.header)
    engine.optimizer.repeat_changes([change for own in found for change in own])
    return True
