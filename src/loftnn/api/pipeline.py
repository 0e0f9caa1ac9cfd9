"""Planning for a session's model, and running batches under the plan."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from loftnn.api.session import Loss, Session
from loftnn.errors import CaptureError, InputError, PlanError
from loftnn.graph import randomness
from loftnn.graph.capture import Captures
from loftnn.graph.inputs import Batch
from loftnn.measure.profiler import Profiler
from loftnn.measure.survey import survey
from loftnn.plan import Plan, PlanOptions, Stage
from loftnn.planning.costs import Prices
from loftnn.planning.estimate import Problem
from loftnn.planning.search import find_plan
from loftnn.runtime import checksums
from loftnn.runtime.executor import Executor, Result
from loftnn.runtime.loss import Objective
from loftnn.runtime.step import Work

_SAME_BATCH = (
    "Every rank must pass the same batch, with the model in the same mode. Seed the data loader "
    "alike on all ranks, and use no DistributedSampler."
)


class Pipeline:
    """`inputs` is an example, and `rows` the size of a whole batch. All ranks make each call."""

    def __init__(
        self, session: Session, inputs: Any, loss_fn: Loss, loss_weight: Any, repeats: int = 1
    ) -> None:
        self.session = session
        self._objective = Objective(loss_fn, loss_weight)
        self._captures = Captures(session.state, session.device)
        example = Batch.of_inputs(inputs)
        self.rows = example.rows * repeats
        # A graph for one row would hold for no other number.
        self._sample = example.resized(max(self.rows, 2), torch.device("cpu"))
        self._executor: Executor | None = None
        self.prices: Prices | None = None
        self.training_calls = self._other_calls = 0

    @property
    def executor(self) -> Executor:
        assert self._executor is not None
        return self._executor

    @property
    def has_plan(self) -> bool:
        return self._executor is not None

    def plan(
        self, options: PlanOptions, keep_ranks: bool = False, row_limits: Sequence[int] = ()
    ) -> Plan:
        """Measures and plans. Every rank gets the same plan."""
        session = self.session
        claims = {
            "the planning options": str((options, list(row_limits))),
            "the sample's shape": checksums.shapes(self._sample),
        }
        with session.call("planning", claims, "Pass the same on every rank.") as call:
            profiler, norm_values = self._profiler(options)
            most_rows = -(-self.rows // (options.num_microbatches or 1))
            self.prices = survey(call, profiler, norm_values, most_rows)
            problem = Problem(
                self.prices, self.rows, options.num_microbatches, keep_ranks, row_limits
            )
            found = dataclasses.asdict(find_plan(problem, options)) if session.rank == 0 else None
            fields = call.exchange(found)[0]
        return Plan(**{**fields, "stages": [Stage(**stage) for stage in fields["stages"]]})

    def _profiler(self, options: PlanOptions) -> tuple[Profiler, float]:
        session, graph = self.session, None
        if session.world_size > 1 and options.parallelism in ("pipeline", "hybrid"):
            try:
                capture = self._captures.for_batch(self._sample)
                graph, outline = capture.graph, capture.outline
            except CaptureError as error:
                if options.parallelism == "pipeline":
                    raise
                warnings.warn(f"Only plans with one stage are considered. {error}", stacklevel=2)
        if graph is None:
            outline = self._captures.outline(self._sample)
        return Profiler(session.state, graph, self._sample, session.device), outline.norm_values

    def follow(self, plan: Plan) -> None:
        """Checks the plan, and then gives each rank its stage."""
        session = self.session
        with session.call(
            "taking up a plan", {"the plan": str(plan)}, "Pass the same plan."
        ) as call:
            needed = max(rank for stage in plan.stages for rank in stage.ranks) + 1
            if needed > session.world_size:
                raise PlanError(
                    f"The plan has {len(plan.stages)} stages and uses rank {needed - 1}, but the "
                    f"job has ranks 0 to {session.world_size - 1}. Use at most "
                    f"{session.world_size} stages on those ranks, or start {needed} ranks."
                )
            executor = Executor(
                plan, self._captures, session.model, self._sample, self._objective, session.rank
            )
            session.place(call, {n: plan.stages[s].ranks for n, s in executor.owners.items()})
        self._executor = executor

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
    ) -> Result:
        session = self.session
        claims: dict[str, Any] = {}
        refusal = None
        try:
            batch = Batch.of_inputs(inputs, self._sample)
            wanted = Batch.of_targets(targets, batch.rows) if with_loss else None
            modes = [module.training for module in session.state.modules.values()]
            claims["the inputs' shape"] = checksums.shapes(batch)
            claims["the targets"] = checksums.checksums(wanted) if wanted else None
            claims["which modules are in train mode"] = [randomness.seed_from(modes)]
        except InputError as error:
            refusal = error  # the other ranks must hear of it, so it is raised inside the call
        if refusal:
            with session.call(name, None):
                raise refusal
        with session.call(name, claims, _SAME_BATCH) as call:
            if backward and any(t.requires_grad for b in (batch, wanted) if b for t in b.tensors):
                raise InputError(
                    "An input or a target requires a gradient, which LoftNN does not hand back. "
                    "Detach it, or make what computes it part of the model."
                )
            count = self.training_calls if backward else self._other_calls
            seed = randomness.seed_from(session.seed, backward, count)
            work = Work(batch, wanted, backward, keep_outputs or gather, session.loaded)
            result = self.executor.run(call, work, seed, with_norm, gather)
        session.loaded = None
        self.training_calls += backward
        self._other_calls += not backward
        return result
