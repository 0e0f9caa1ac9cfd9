"""Measuring and planning on the ranks of a running job."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

from loftnn.comm.job import Job
from loftnn.engine.problems import (
    as_measured,
    check_size,
    graph_if_any,
    solve,
    target_for,
    unmeasured_plan,
    wants_channels_last,
)
from loftnn.errors import PlanError
from loftnn.measure.blocks import Blocks
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.measure.survey import remeasure, survey
from loftnn.plan import Plan, PlanOptions, from_json, ranks_of, renumbered, to_json
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.measurements import Measurements
from loftnn.planning.restrictions import Restrictions
from loftnn.planning.returning import moves_targets
from loftnn.planning.simulator import Simulator
from loftnn.progress_bar import progress
from loftnn.runtime import checksums
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.trace import Trace
from loftnn.runtime.work import GlobalBatch, Workload
from loftnn.units import format_ranks

log = logging.getLogger("loftnn")


class Planner:
    """Keeps a job's measurements, and plans from them. All ranks make each call, and get the same.

    With `own_loop`, the script builds and steps the optimizer itself.
    """

    workload: Workload  # its owner sets it, and does so again when the ranks with data change
    sample: GlobalBatch | None = None  # likewise, if there are targets for the split check

    def __init__(
        self, job: Job, compression: str | None, check: SplitCheck, own_loop: bool = False
    ) -> None:
        self.job, self.compression, self.check, self._own_loop = job, compression, check, own_loop
        self.measurements: Measurements | None = None

    @property
    def cost_model(self) -> CostModel | None:
        """The costs on the ranks that are there now, if anything has been measured."""
        ranks = tuple(self.job.global_ranks)
        return self.measurements.for_ranks(ranks) if self.measurements else None

    def plan(
        self,
        options: PlanOptions,
        optimizer: OptimizerFactory | None = None,
        row_limits: Sequence[int] = (),
        channels_last: bool | None = None,
    ) -> Plan:
        """Measures, and searches for a plan that is exact. If none fits, any other will do."""
        # A script's own code may count on its parameters' layout.
        self.measure(options, optimizer, False if self._own_loop else channels_last)
        if self.measurements is None:
            return unmeasured_plan(self.check.restrictions, list(self.workload.local_rows))
        try:
            return self.search(self.problem(options, row_limits))
        except PlanError:
            if not self.check.restrictions.may_be_dropped:
                raise
        self.measure(options, optimizer, self.workload.state.channels_last, exact=False)
        return self.search(self.problem(options, row_limits))

    def log(self, plan: Plan) -> Plan:
        """Logs the plan's explanation on the lowest rank."""
        if self.job.rank == 0:
            log.info("%s", plan.explanation)
        return plan

    def measure(
        self,
        options: PlanOptions,
        optimizer: OptimizerFactory | None,
        channels_last: bool | None,
        exact: bool = True,
    ) -> None:
        """Measures the model, the devices and the links. Without `channels_last`, it chooses.

        It measures nothing if the model does not run on stand-in weights.
        """
        job, workload, options = self.job, self.workload, self._with_compression(options)
        invariants = {
            "the planning options": str(replace(options, memory_limit=None)),
            "the sample's shape": checksums.shapes(workload.example),
        }
        with job.call("measuring", invariants) as call:
            cluster = options.cluster
            if cluster and job.recovers and self.measurements:  # devices may have joined since
                cluster = cluster if max(job.global_ranks) < len(cluster.members) else None
            elif cluster and len(cluster.members) != job.process.world_size:
                raise PlanError(
                    f"The cluster has {len(cluster.members)} devices, and the job has "
                    f"{job.process.world_size} ranks. Start one rank for each device, in file "
                    "order."
                )
            if cluster and cluster.of_ranks(job.global_ranks).contacts:
                raise PlanError(
                    "A plan cannot span a link that is only up at times. Give Trainer "
                    f"sites=loftnn.Sites({cluster.sites()})."
                )
            check_size(options, len(call.ranks))
            if channels_last is None:
                channels_last = all(call.exchange(wants_channels_last(workload, optimizer)))
            workload.state.channels_last = channels_last
            if self.sample and all(call.exchange(self.check.is_due(self.sample, training=True))):
                self.check.examine(call, self.sample, functools.partial(graph_if_any, workload))
            known = self.check.restrictions
            is_free = options == PlanOptions(compression=options.compression) and not job.recovers
            if known.unchecked and is_free and not all(call.exchange(workload.runs_on_stand_ins())):
                return
            known = known if exact else Restrictions(coupled=known.coupled)
            target = target_for(workload, options, optimizer, known, own_loop=self._own_loop)
            with progress("Measuring the layers, the devices and the links"):
                found = survey(call, target, cluster and cluster.of_ranks(job.global_ranks))
        self.measurements = Measurements(job.global_ranks, found)

    def measure_again(self) -> bool:
        """Measures speeds and links alone. Tells whether any has changed beside the others."""
        before = self.cost_model
        assert before is not None and self.measurements is not None
        workload = as_measured(self.workload, before.costs.restrictions)
        with self.job.call("measuring again") as call:
            graph = workload.graph() if before.blocks > 1 else None
            blocks = Blocks(workload.state, graph, workload.example, workload.device)
            now = remeasure(call, blocks, before)
        self.measurements = self.measurements.updated(self.job.global_ranks, now)
        return now.differs_from(before)

    def problem(self, options: PlanOptions, row_limits: Sequence[int] = ()) -> Problem:
        """What to plan for on the ranks that are there now, by the last measurements."""
        assert self.cost_model is not None
        workload = as_measured(self.workload, self.cost_model.costs.restrictions)
        rows, local_rows = workload.rows, workload.local_rows
        options = self._with_compression(options)
        if self.cost_model.costs.restrictions.collective:
            options = replace(options, parallelism="data", num_microbatches=1)
        return Problem(self.cost_model, rows, options, self._own_loop, row_limits, local_rows)

    def search(self, problem: Problem) -> Plan:
        """Has one rank solve the problem, and tell the others."""
        with self.job.call("planning", {"batch_size_limits": str([*problem.row_limits])}) as call:
            rank = planning_rank(problem)
            found = to_json(solve(problem, self.workload.state)) if call.rank == rank else None
            plan = from_json(call.exchange(found)[rank], "The planner's plan")
        if moves_targets(plan, problem):
            warnings.warn(
                f"With data='local', the targets travel to {format_ranks(plan.stages[-1].ranks)}, "
                "since no plan fits that computes the loss on the ranks with data. Give those more "
                "memory, and leave parallelism at 'hybrid'.",
                stacklevel=2,
            )
        return plan

    def agreed_compression(self, asked: str | None) -> str | None:
        """The script's compression. A saved plan must not turn on one that it did not ask for."""
        if asked not in (None, self.compression):
            raise PlanError(
                f"The plan is for compression={asked!r}, and training was given "
                f"{self.compression!r}. Give training that compression too, or plan without it."
            )
        return self.compression

    def new_trace(self, plan: Plan) -> Trace:
        """An empty trace, with the predicted step if a planner made the plan."""
        if not ((costs := self.cost_model) and plan.predicted_step_seconds):
            return Trace([f"rank-{rank}" for rank in self.job.global_ranks], None)
        names = [member.name for member in costs.cluster.members]
        return Trace(
            names,
            Simulator(plan, costs, as_measured(self.workload, costs.costs.restrictions).rows).run(),
        )

    def _with_compression(self, options: PlanOptions) -> PlanOptions:
        compression = self.agreed_compression(options.compression)
        return replace(options, compression=compression)


def planning_rank(problem: Problem) -> int:
    """The rank that searches. It is the fastest, since all others wait."""
    return min(problem.ranks, key=lambda rank: problem.cost_model.whole_seconds(rank, 1))


def with_global_ranks(plan: Plan, global_ranks: Sequence[int]) -> Plan:
    """Renumbers a plan for a group of ranks, to the numbers that they have in the whole job."""
    if plan.explanation and list(global_ranks) != list(range(len(global_ranks))):
        remark = f"This text counts from 0 among {format_ranks(global_ranks)} of the job."
        plan = replace(plan, explanation=f"{plan.explanation}\n{remark}")
    return renumbered(plan, dict(enumerate(global_ranks)))


def with_group_ranks(plan: Plan, job: Job) -> Plan:
    """Renumbers a script's plan, to the numbers that its ranks have in the present group."""
    if (global_ranks := job.global_ranks) == list(range(job.process.world_size)):
        return plan
    if others := set(ranks_of(plan)) - set(global_ranks):
        raise PlanError(
            f"The plan uses {format_ranks(others)}, but this site has "
            f"{format_ranks(global_ranks)}. Give each rank the plan of its own site."
        )
    return renumbered(plan, {found: rank for rank, found in enumerate(global_ranks)})
