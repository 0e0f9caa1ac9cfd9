"""The one executor: runs a batch under any plan, on all ranks or on none."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from loftnn.accelerator import is_gpu
from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.call import Call
from loftnn.comm.consistency import alike
from loftnn.comm.job import Job
from loftnn.errors import InputError
from loftnn.graph import randomness, surroundings
from loftnn.graph.inputs import Batch
from loftnn.graph.outline import ModelOutline
from loftnn.graph.sandbox import substituted
from loftnn.net.packing import digest
from loftnn.plan import replicas_of
from loftnn.planning.pieces import Pieces, Sources, cut_into_pieces, cut_local_rows, rows_for_norm
from loftnn.planning.schedule import (
    Instruction,
    Op,
    Wiring,
    all_in_flight,
    in_flight_for,
    make_schedule,
)
from loftnn.runtime import checksums, loss, outputs, summary
from loftnn.runtime.clipping import squared_norm
from loftnn.runtime.exactness import Exactness
from loftnn.runtime.feeding import feeds_for
from loftnn.runtime.gathered_loss import GatheredLoss
from loftnn.runtime.memory_guard import MemoryGuard
from loftnn.runtime.programs import Programs
from loftnn.runtime.stage_runner import LocalStages, SplitBatch, StageRunner
from loftnn.runtime.summary import Result, Summary
from loftnn.runtime.trace import recorded
from loftnn.runtime.transaction import BufferWatch, Transaction
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.trees import tensors_in
from loftnn.units import dtype_name

_SAME_BATCH = (
    "Every rank must pass the same batch, with the model in the same mode. Seed the data loader "
    "alike on all ranks, and use no DistributedSampler."
)


class _Again(Exception):
    """The ranks have learnt that the batches must run in another way."""


class Executor:
    """Runs this rank's part of one plan. `stages` is None on a rank that the plan leaves out."""

    def __init__(
        self,
        job: Job,
        programs: Programs,
        stages: LocalStages | None,
        guard: MemoryGuard,
        exactness: Exactness,
    ) -> None:
        self._job, self._programs, self._stages, self._guard = job, programs, stages, guard
        self.plan, self._state, self._exactness = programs.plan, programs.workload.state, exactness
        count = len(self.plan.stages)
        self._in_flight = tuple(in_flight_for([1.0] * count, [0.5] * (count - 1)))
        self._pieces = functools.lru_cache(64)(self._cut)
        self._instructions = functools.lru_cache(64)(self._schedule)
        self._warned = False
        self.busy_seconds = 0.0  # of this rank's passes in the last step; infinite on a GPU

    @property
    def residuals(self) -> dict[torch.Tensor, torch.Tensor] | None:
        """What is held back of each parameter's gradients, if this rank's sums are sparse."""
        replicas = self._stages and self._stages.replicas
        is_sparse = replicas and replicas.codec == "sparse" and replicas.ranks[1:]
        return replicas.residuals if replicas and is_sparse else None

    def shared_batch(
        self, purpose: Purpose, inputs: Any, targets: Any, with_loss: bool
    ) -> GlobalBatch:
        """Reads a batch that every rank was given. If one cannot use its own, all raise."""
        with self._job.sharing_input_errors(purpose.value):
            batch = Batch.of_inputs(inputs, self._programs.workload.example, targets)
            return GlobalBatch(batch, Batch.of_targets(targets, batch) if with_loss else None)

    def run(self, *works: Work) -> Result:
        """Every rank calls this with the batches of one step, and gets the last one's result.

        If it raises, buffers are as they were, and so are gradients if there is one batch.
        """
        buffers = BufferWatch(self._state, self._state.buffers if works[1:] else ())
        while True:
            loss_state = self._exactness.remember_loss(works)
            try:
                return self._run_step(works)
            except BaseException as error:
                buffers.restore()
                if not isinstance(error, _Again):
                    raise
            if loss_state:
                loss_state.restore()
            for parameter in self._state.local_parameters(self._programs.owned).values():
                parameter.grad = None if works[1:] else parameter.grad

    def _run_step(self, works: tuple[Work, ...]) -> Result:
        for work in filter(self._exactness.is_due, works):
            with self._call(work) as call:
                self._exactness.examine(call, work)
        gathered, result, self.busy_seconds = self._exactness.gathered_loss(works), None, 0.0
        if gathered and works[0].backward and (works[1:] or not all_in_flight(self.plan)):
            # Counters and generators of the model must be as they were for the second pass.
            with surroundings.restored(self._state), substituted(self._state, {}):
                for work in works:
                    dry = replace(work, dry=True, select=None, status_sources=())
                    self._run_batch(dry, gathered)
        for work in works:
            earlier = result.losses if result else ()
            result = self._run_batch(replace(work, earlier_losses=earlier), gathered)
        assert result is not None
        return result

    def _call(self, work: Work) -> contextlib.AbstractContextManager[Call]:
        batch = work.batch
        compared = None if batch.local else batch.targets
        invariants = {
            "the inputs' shape": checksums.shapes(batch.inputs),
            "the samples of the step, with those accumulated": [work.rows],
            "the targets": compared and checksums.checksums(compared),
            "how often modules were replaced": [self._state.changes],
            "which modules are in train mode": [randomness.seed_from(self._state.train_modes())],
        }
        return self._job.call(work.purpose.value, invariants, _SAME_BATCH)

    def _run_batch(self, work: Work, gathered: GatheredLoss | None) -> Result:
        result = None
        with self._call(work) as call, contextlib.suppress(_Again):
            result = self._run(call, work, gathered)
        if result is None:
            raise _Again
        self._guard.check()
        return result

    def _run(self, call: Call, work: Work, gathered: GatheredLoss | None) -> Result:
        batch, stages, plan, exactness = work.batch, self._stages, self.plan, self._exactness
        exactness.refuse(work)
        if stages:
            call.coded_peers = stages.cuts.coded_peers
        program, outline = self._programs.for_batch(batch.inputs)
        _check_gradients_wanted(work, outline)
        is_split, least_rows = exactness.is_split(work), exactness.least_rows
        if self._state.has_norm and is_split:
            least_rows = max(least_rows, rows_for_norm(outline().norm_values))
        rows = batch.local.counts if batch.local else batch.inputs.rows
        sources, pieces = self._pieces(rows, least_rows, count := exactness.microbatches(work))
        exactness.warn(work, pieces)
        transaction = Transaction(
            self._state,
            self._programs.owned,
            work.backward,
            not work.is_first,
            self._programs.borrowed,
        )
        own = Summary(
            inputs=None if batch.local else checksums.checksums(batch.inputs),
            trainable=randomness.seed_from(*transaction.trainable),
            loaded=work.loaded,
            optimizer=randomness.seed_from(work.optimizer),
            has_hooks=transaction.has_hooks,
        )
        kept: outputs.Outputs = []
        error = None
        with transaction, stages.forgetting_on_error() if stages else contextlib.nullcontext():
            if work.backward and plan.all_reduce == "backend":  # it aborts on unequal sums
                summary.exchange(call, own, plan, work.optimizer)
            feeds = feeds_for(call, program, batch, sources, pieces)
            if stages:
                is_part = batch.targets is not None and exactness.is_part(work)
                forgives = functools.partial(exactness.forgives, work)
                split = SplitBatch(
                    work,
                    program,
                    sources,
                    pieces,
                    feeds,
                    outline() if is_part else None,
                    gathered,
                    forgives,
                )
                runner = StageRunner(call, stages, split, transaction)
                schedule = (program.wiring, rows, least_rows, count, self._in_flight, work.backward)
                instructions = self._instructions(*schedule)
                if not work.is_last:
                    instructions = [i for i in instructions if i.op is not Op.REDUCE]
                records = work.backward or (work.dry and outline().differentiates)
                with randomness.protected(call.device), torch.set_grad_enabled(records):
                    runner.run(instructions)
                if work.dry:
                    transaction.buffers.restore()
                self._merge_buffers(call, stages, transaction, pieces)
                own, kept = self._summarise(own, stages, runner, transaction), runner.outputs
                self.busy_seconds += own.busy_seconds * len(pieces)
                error = next((piece.error for piece in runner.losses if piece.error), None)
            if work.delivers:
                at_once = [[{replicas_of(plan)[-1][0]: range(batch.inputs.rows)}]]
                kept = outputs.deliver(
                    call, kept, sources, at_once if gathered else pieces, outline()
                )
            joined = kept[0][1] if kept else None
            if len(kept) > 1:
                joined = outputs.join(kept, outline())
            with recorded(call.connections.recorder, Instruction(Op.COMMIT)):
                own = own._replace(statuses=[source.status() for source in work.status_sources])
                summaries = summary.exchange(call, own, plan, work.optimizer)
            if exactness.has_learnt(call, work, summaries, error):
                raise _Again
            self._conclude(summaries, work)
            losses = [*work.earlier_losses, *(e for found in summaries for e in found.losses)]
            is_whole = batch.targets and work.is_last and not work.dry
            value, factor = loss.combine(losses) if is_whole else (None, 1.0)
        transaction.commit(factor, run_hooks=work.is_last)
        norm = summary.gradient_norm([found.squared_norm for found in summaries], plan) * factor
        if work.with_norm and work.backward and any(found.has_hooks for found in summaries):
            after_hooks = call.exchange(squared_norm(transaction.trainable.values()))
            norm = summary.gradient_norm(after_hooks, plan)
        if work.select:
            joined = outputs.with_scalars_scaled(joined, factor)
        dtype = next((found.loss_dtype for found in summaries if found.losses), "float32")
        statuses = zip(*(found.statuses for found in summaries), strict=True)
        return Result(value, getattr(torch, dtype), norm, joined, list(statuses), losses)

    def _cut(self, rows: Any, least_rows: int, count: int) -> tuple[Sources, Pieces]:
        plan = replace(self.plan, num_microbatches=count)
        if isinstance(rows, int):
            return [], cut_into_pieces(plan, rows, least_rows)
        return cut_local_rows(plan, rows, least_rows)

    def _schedule(
        self,
        wiring: Wiring,
        rows: Any,
        least_rows: int,
        count: int,
        in_flight: tuple[int, ...],
        backward: bool,
    ) -> list[Instruction]:
        (_, pieces), paced = (
            self._pieces(rows, least_rows, count),
            count > self.plan.num_microbatches,
        )
        return make_schedule(self.plan, wiring, pieces, in_flight, backward, paced)[self._job.rank]

    def _merge_buffers(
        self, call: Call, stages: LocalStages, transaction: Transaction, pieces: Pieces
    ) -> None:
        ranks, buffers, owners = stages.replicas.ranks, transaction.buffers, self._programs.owners
        if len(ranks) == 1 or not buffers.before:
            return
        changed = buffers.changed()
        for stage in stages.numbers:  # each may share the rows otherwise
            rows = sum(len(by_stage[stage].get(call.rank, ())) for by_stage in pieces)
            own = {name: value for name, value in changed.items() if owners[name] == stage}
            offer_buffers(call, ranks, own, rows, tag := f"buffers of stage {stage}")
            buffers.write(merge_buffers(call, ranks, own, rows, buffers.before, tag))

    def _summarise(
        self, own: Summary, stages: LocalStages, runner: StageRunner, transaction: Transaction
    ) -> Summary:
        written = transaction.written() if len(stages.replicas.ranks) > 1 else ()
        trainable = transaction.trainable.values() if runner.work.with_norm else ()
        return own._replace(
            losses=loss.summarise(runner.losses),
            loss_dtype=dtype_name(runner.losses[0].value.dtype) if runner.losses else "float32",
            doubts=self._exactness.own_doubts(runner.losses),
            signatures=list({piece.signature for piece in runner.losses if piece.scale}),
            squared_norm=squared_norm(trainable),
            # A GPU runs behind the clock of the host, so it tells no time.
            busy_seconds=math.inf if is_gpu(self._job.device) else runner.microbatch_seconds,
            delivery_seconds=list(self._job.transport.take_delivery_seconds().items()),
            written=" ".join(map(digest, written)),
        )

    def _conclude(self, summaries: list[Summary], work: Work) -> None:
        """Warns of unlike inputs, and adapts the schedule to the times of this batch."""
        if not self._warned and not all(alike(s.inputs, summaries[0].inputs) for s in summaries):
            self._warned = True
            warnings.warn(
                "The ranks were given different inputs, and each uses its own. For the result of "
                "one process, seed the data loader and its augmentation alike on all ranks.",
                stacklevel=2,
            )
        if work.backward:
            self._in_flight = summary.fitting_in_flight(summaries, self.plan) or self._in_flight


def _check_gradients_wanted(work: Work, outline: Callable[[], ModelOutline]) -> None:
    """Only an input that the model itself differentiates by may require a gradient."""
    real = work.batch.local or work.batch
    given = tensors_in([part.nest() for part in (real.inputs, real.targets) if part])
    needy = [tensor for tensor in given if tensor.requires_grad and work.backward]
    if needy and not (all(x.is_leaf for x in needy) and outline().differentiates):
        raise InputError(
            "An input or a target requires a gradient, which LoftNN does not hand back. "
            "Detach it, or make what computes it part of the model."
        )
