"""Planning for a session's model, and running batches under the plan."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from loftnn import process_memory
from loftnn.comm.call import Call
from loftnn.engine.local_data import Union
from loftnn.engine.planner import measure_on_ranks, plan_on_ranks, wants_channels_last
from loftnn.engine.session import Loss, Session
from loftnn.errors import CaptureError, InputError, PlanError
from loftnn.graph import randomness
from loftnn.graph.capture import Captures
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last
from loftnn.measure.blocks import Blocks
from loftnn.measure.footprints import measure_footprints
from loftnn.measure.links import network_for
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.measure.progress_bar import log
from loftnn.measure.survey import survey_again
from loftnn.plan import Plan, PlanOptions, checked_compression, row_shares
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.measurements import Measurements
from loftnn.planning.network import Route
from loftnn.planning.recompute import Segments
from loftnn.planning.simulator import Simulator
from loftnn.runtime import checksums
from loftnn.runtime.executor import Executor, Result
from loftnn.runtime.loss import Objective
from loftnn.runtime.memory_guard import MemoryGuard
from loftnn.runtime.programs import Programs
from loftnn.runtime.stage_runner import Work
from loftnn.runtime.trace import Trace
from loftnn.state.transfer import Holders
from loftnn.worker_utils import free_memory

_SAME_BATCH = (
    "Every rank must pass the same batch, with the model in the same mode. Seed the data loader "
    "alike on all ranks, and use no DistributedSampler."
)


class Pipeline:
    """`inputs` is an example, and `rows` the size of a whole batch. All ranks make each call.

    It takes over what an `earlier` one, on other ranks, has captured, measured and counted.
    """

    def __init__(
        self,
        session: Session,
        inputs: Any,
        loss_fn: Loss,
        loss_weight: Any,
        compression: str | None,
        repeats: int = 1,
        local_rows: Mapping[int, int] | None = None,
        earlier: "Pipeline | None" = None,
    ) -> None:
        self.session, self._compression = session, checked_compression(compression)
        self._local_rows = local_rows or {}
        self._objective = Objective(loss_fn, loss_weight)
        self._captures: Captures = (
            earlier._captures if earlier else Captures(session.state, session.device)
        )
        example = Batch.of_inputs(inputs)
        self.rows = example.rows * repeats
        # A graph for one row would hold for no other number.
        self._sample = example.resized(max(self.rows, 2), torch.device("cpu"))
        self._executor: Executor | None = None
        self.cost_model: CostModel | None = None
        self._stored: Measurements | None = None
        self.training_calls: int = earlier.training_calls if earlier else 0
        self.other_calls: int = earlier.other_calls if earlier else 0
        if earlier and earlier._stored:
            self.adopt_prices(earlier._stored)

    @property
    def executor(self) -> Executor:
        assert self._executor is not None
        return self._executor

    @property
    def has_plan(self) -> bool:
        return self._executor is not None

    def plan(
        self,
        options: PlanOptions,
        optimizer: OptimizerFactory | None = None,
        own_loop: bool = False,
        row_limits: Sequence[int] = (),
    ) -> Plan:
        """Measures and plans. Every rank gets the same plan."""
        # A script's own code may count on its parameters' layout.
        self.measure(options, optimizer, False if own_loop else None, own_loop)
        plan = plan_on_ranks(self.session, self.problem(options, own_loop, row_limits))
        if self.session.rank == 0:
            log.info("%s", plan.explanation)
        return plan

    def measure(
        self,
        options: PlanOptions,
        optimizer: OptimizerFactory | None,
        channels_last: bool | None,
        own_loop: bool = False,
    ) -> None:
        options = dataclasses.replace(options, compression=self._agreed(options.compression))
        session, example = self.session, self._sample
        cost_model = measure_on_ranks(
            session, self._captures, example, self.rows, options, optimizer, own_loop, channels_last
        )
        self.adopt_prices(Measurements(list(session.transport.global_ranks), cost_model))

    def measure_again(self) -> bool:
        """Speeds and links alone. False if they are much as they were, beside each other."""
        session, before = self.session, self.cost_model
        assert before is not None
        with session.call("measuring again") as call:
            graph = self._captures.for_batch(self._sample).graph if before.blocks > 1 else None
            blocks = Blocks(session.state, graph, self._sample, session.device)
            now = survey_again(call, blocks, before)
        self.adopt_prices(self.stored_prices().updated(session.transport.global_ranks, now))
        return now.differs_from(before)

    def problem(
        self, options: PlanOptions, own_loop: bool = False, row_limits: Sequence[int] = ()
    ) -> Problem:
        """For the ranks that are there now, from what was measured last."""
        assert self.cost_model is not None
        options = dataclasses.replace(options, compression=self._agreed(options.compression))
        return Problem(self.cost_model, self.rows, options, own_loop, row_limits, self._local_rows)

    @property
    def has_stored_prices(self) -> bool:
        return self._stored is not None

    def stored_prices(self) -> Measurements:
        assert self._stored is not None
        return self._stored

    def adopt_prices(self, stored: Measurements) -> None:
        self._stored, self.cost_model = (
            stored,
            stored.for_ranks(self.session.transport.global_ranks),
        )

    def warm_up(self, wish: Plan | PlanOptions, optimizer: OptimizerFactory) -> None:
        """Captures the model, on this rank alone."""
        self.session.state.channels_last = (
            wish.channels_last
            if isinstance(wish, Plan)
            else wants_channels_last(self._captures, self._sample, optimizer)
        )
        with contextlib.suppress(CaptureError):
            self._captures.for_batch(self._sample)

    def spare_bytes(self) -> float:
        """Of the host's memory, for copies of state."""
        session, limit = self.session, process_memory.stated_limit() or math.inf
        if self.cost_model:
            limit = self.cost_model.capacities[session.rank].limit_bytes
        peak = (self.executor.plan.predicted_peak_bytes or {}).get(session.rank)
        spare = free_memory("cpu") / (4 * session.transport.hosts.count(session.job.host))
        if session.device.type != "cpu":
            return spare
        if peak is None:  # nobody knows how much of a limit training leaves
            return 0.0 if process_memory.stated_limit() else spare
        return min(spare, (limit - peak) / 3)

    def _agreed(self, compression: str | None) -> str | None:
        """A saved plan must not turn on a lossy choice that the script did not make."""
        if compression not in (None, self._compression):
            raise PlanError(
                f"The plan is for compression={compression!r}, and training was given "
                f"{self._compression!r}. Pass the same to both, or plan again."
            )
        return self._compression

    def _segments(self, graph: Graph, layers: range, budget: float) -> list[range]:
        blocks = Blocks(self.session.state, graph, self._sample, self.session.device)
        first, end = (bisect.bisect_left(blocks.starts, n) for n in (layers.start, layers.stop))
        segments = (
            self.cost_model.memory.segments
            if self.cost_model and self.cost_model.blocks == len(blocks)
            else Segments(measure_footprints(blocks))
        )
        starts = [*blocks.starts, len(graph.layers)]
        return [
            range(starts[run.start], starts[run.stop]) for run in segments.runs(first, end, budget)
        ]

    def follow(self, plan: Plan, place: Callable[[Call, Holders], None] | None = None) -> None:
        """Checks the plan, and then gives each rank its stage. `place` does so for the session."""
        session = self.session
        invariants = {"the plan": str(plan), "compression": str(self._compression)}
        with session.call("taking up a plan", invariants, "Pass the same on every rank.") as call:
            needed = max(rank for stage in plan.stages for rank in stage.ranks) + 1
            if needed > session.world_size:
                raise PlanError(
                    f"The plan has {len(plan.stages)} stages and uses rank {needed - 1}, but the "
                    f"job has ranks 0 to {session.world_size - 1}. Use at most "
                    f"{session.world_size} stages on those ranks, or start {needed} ranks."
                )
            model = session.state.fingerprint()
            if plan.model not in (None, model):
                raise PlanError(
                    f"The plan was made for {plan.model}, and this model is {model}. Make a plan "
                    "for this model."
                )
            plan = dataclasses.replace(
                plan, model=model, compression=self._agreed(plan.compression)
            )
            if plan.compressed_links and not plan.compression:
                raise PlanError("The plan has compressed_links. Pass compression=, or drop them.")
            if (
                plan.channels_last
                and not session.state.channels_last
                and not allows_channels_last(session.state, self._sample, session.device)
            ):
                raise PlanError(
                    "The model raises, or gives other outputs, in the channels-last layout. "
                    "Use reshape in the place of view, or set channels_last=False."
                )
            session.state.channels_last = plan.channels_last
            limit: float | None = process_memory.stated_limit()
            programs = Programs(
                plan,
                self._captures,
                session.model,
                self._sample,
                session.rank,
                self._segments,
                list(self._local_rows),
            )
            holders = programs.holders()
            route = self._route(call, plan, holders)
            (place or session.place)(call, holders)
        groups = [list(row_shares(stage)) for stage in plan.stages if len(row_shares(stage)) > 1]
        group = session.job.backend_group(groups) if plan.all_reduce == "backend" else None
        self._executor = Executor(programs, self._objective, session.rank, route, group)
        if self.cost_model and plan.predicted_peak_bytes:
            limit = self.cost_model.capacities[session.rank].limit_bytes
        self._guard = MemoryGuard(
            session.device, limit, (plan.predicted_peak_bytes or {}).get(session.rank)
        )

    def _route(self, call: Call, plan: Plan, holders: Holders) -> Route:
        """For the sum of this rank's stage."""
        state, groups = self.session.state, [list(row_shares(stage)) for stage in plan.stages]
        ranks = next((group for group in groups if call.rank in group), [call.rank])
        network = (
            self.cost_model.network
            if self.cost_model
            else network_for(call, groups, plan.all_reduce)
        )
        held = (state[name] for name in state.parameters if call.rank in holders[name])
        return network.route(ranks, sum(t.nbytes for t in held if t.requires_grad), plan.all_reduce)

    def new_trace(self) -> Trace:
        if not (self.cost_model and self.executor.plan.predicted_step_seconds):
            return Trace([f"rank-{rank}" for rank in self.session.transport.global_ranks], None)
        names = [member.name for member in self.cost_model.cluster.members]
        return Trace(names, Simulator(self.executor.plan, self.cost_model, self.rows).run())

    def run(
        self,
        name: str,
        inputs: Any,
        targets: Any,
        *,
        with_loss: bool,
        backward: bool = False,
        keep_outputs: bool = False,
        with_norm: bool = False,
        gather: bool = False,
        union: Union | None = None,
        check: Callable[[], None] = lambda: None,
        note: Callable[[], Any] = lambda: None,
    ) -> Result:
        """A `union` takes the place of the batch. What `check` raises, all ranks hear of."""
        session = self.session
        invariants: dict[str, Any] = {}
        refusal = None
        try:
            check()
            if union:
                batch, wanted = union.inputs, union.targets
            else:
                batch = Batch.of_inputs(inputs, self._sample)
                wanted = Batch.of_targets(targets, batch.rows) if with_loss else None
            modes = [module.training for module in session.state.modules.values()]
            invariants["the inputs' shape"] = checksums.shapes(batch)
            invariants["the targets"] = (
                checksums.checksums(wanted) if wanted and not union else None
            )
            invariants["which modules are in train mode"] = [randomness.seed_from(modes)]
        except InputError as error:
            refusal = error  # the other ranks must hear of it, so it is raised inside the call
        if refusal:
            with session.call(name, None):
                raise refusal
        with session.call(name, invariants, _SAME_BATCH) as call:
            real = (union.local.inputs, union.local.targets) if union else (batch, wanted)
            if backward and any(t.requires_grad for b in real if b for t in b.tensors):
                raise InputError(
                    "An input or a target requires a gradient, which LoftNN does not hand back. "
                    "Detach it, or make what computes it part of the model."
                )
            count = self.training_calls if backward else self.other_calls
            seed = randomness.seed_from(session.seed, backward, count)
            work = Work(
                batch,
                wanted,
                backward,
                keep_outputs or gather,
                session.loaded,
                union.local if union else None,
                note,
            )
            result = self.executor.run(call, work, seed, with_norm, gather)
        session.loaded = None
        self._guard.check()
        self.training_calls += backward
        self.other_calls += not backward
        return result
