"""Putting a new group of ranks to work: the state to go on from, a plan, or a last checkpoint."""

import logging
from collections.abc import Sequence
from typing import NoReturn

from loftnn.configuration import Recovery
from loftnn.engine import training_state
from loftnn.engine.engine import Engine
from loftnn.engine.planner import with_group_ranks
from loftnn.errors import LoftError, PeerLostError, PlanError
from loftnn.plan import Plan, PlanOptions, ranks_of
from loftnn.recovery.reports import Report, newest_whole
from loftnn.recovery.rescue import rescue
from loftnn.recovery.snapshots import Snapshots
from loftnn.units import format_ranks

log = logging.getLogger("loftnn")


class Unrecoverable(Exception):
    """Its cause is an error that no further attempt at recovery can mend."""


def restore(
    engine: Engine, snapshots: Snapshots, reports: Sequence[Report], recovery: Recovery
) -> None:
    """Every rank calls this. It goes back to the newest whole snapshot, under a plan that fits."""
    job, who = engine.job, format_ranks(engine.job.global_ranks)
    if not (found := newest_whole(reports, engine.state)):
        written = rescue(engine, snapshots, reports, recovery)
        raise Unrecoverable from PeerLostError(
            f"Only {who} can go on, and every copy of a part of the state was on the lost ranks. "
            f"Resume from a checkpoint, and raise Recovery(copies=).{written}"
        )
    parts, header = found
    version, steps = header.progress.version, header.progress.steps
    store = snapshots.at(version).store

    def give_up(error: LoftError) -> NoReturn:
        written = rescue(engine, snapshots, reports, recovery)
        raise Unrecoverable from type(error)(f"{error}{written}")

    if all(report.follows for report in reports):
        give_up(PeerLostError("No rank with data is left."))
    engine.agree_on_data()
    try:
        plan = _plan(engine)
    except PlanError as error:
        give_up(PlanError(f"The model no longer fits. {error}"))
    snapshots.keep_only(range(version + 1))
    training_state.restore(engine, plan, store, parts, header)
    for hook in engine.hooks:
        hook.after_restore()
    if job.rank == 0:
        repeats = max(0, max(report.reached for report in reports) - version)
        log.warning(
            "Training goes on with %s, from step %d. Steps to repeat: %d.", who, steps, repeats
        )
        log.info("%s", plan.explanation or plan)


def _plan(engine: Engine) -> Plan:
    """The script's own plan if all of its ranks are there, and else a new one."""
    requested, known = engine.settings.requested_plan, engine.planner.measurements
    options = PlanOptions() if isinstance(requested, Plan) else requested
    if known and not set(engine.job.global_ranks) <= set(known.global_ranks):  # a device is new
        with engine.first_modes.applied(engine.model):
            channels_last = known.whole.costs.channels_last
            engine.planner.measure(options, engine.optimizer.factory, channels_last)
    if isinstance(requested, Plan) and set(ranks_of(requested)) <= set(engine.job.global_ranks):
        return with_group_ranks(requested, engine.job)
    return engine.planner.search(engine.planner.problem(options))
