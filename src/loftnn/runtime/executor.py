"""The one executor: runs a batch under any plan, on all ranks or on none."""

import contextlib
import functools
import math
import warnings
from typing import Any

import torch

from loftnn.accelerator import is_gpu
from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.call import Call
from loftnn.comm.consistency import alike
from loftnn.comm.job import Job
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.inputs import Batch
from loftnn.net.packing import digest
from loftnn.plan import replicas_of
from loftnn.planning.pieces import Pieces, Sources, cut_into_pieces, cut_local_rows, rows_for_norm
from loftnn.planning.schedule import Instruction, Op, Wiring, in_flight_for, make_schedule
from loftnn.runtime import checksums, loss, outputs, summary
from loftnn.runtime.clipping import squared_norm
from loftnn.runtime.feeding import feeds_for
from loftnn.runtime.memory_guard import MemoryGuard
from loftnn.runtime.programs import Programs
from loftnn.runtime.stage_runner import LocalStages, SplitBatch, StageRunner
from loftnn.runtime.summary import Result, Summary
from loftnn.runtime.trace import recorded
from loftnn.runtime.transaction import Transaction
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.units import dtype_name

_SAME_BATCH = (
    "Every rank must pass the same batch, with the model in the same mode. Seed the data loader "
    "alike on all ranks, and use no DistributedSampler."
)


class Executor:
    """Runs this rank's part of one plan. `stages` is None on a rank that the plan leaves out."""

    def __init__(
        self, job: Job, programs: Programs, stages: LocalStages | None, guard: MemoryGuard
    ) -> None:
        self._job, self._programs, self._stages, self._guard = job, programs, stages, guard
        self.plan, self._state = programs.plan, programs.workload.state
        count = len(self.plan.stages)
        self._splits = self.plan.num_microbatches > 1 or max(map(len, replicas_of(self.plan))) > 1
        self._in_flight = tuple(in_flight_for([1.0] * count, [0.5] * (count - 1)))
        self._pieces = functools.lru_cache(64)(self._cut)
        self._instructions = functools.lru_cache(64)(self._schedule)
        self._warned = False

    def shared_batch(
        self, purpose: Purpose, inputs: Any, targets: Any, with_loss: bool
    ) -> GlobalBatch:
        """Reads a batch that every rank was given. If one cannot use its own, all raise."""
        with self._job.sharing_input_errors(purpose.value):
            batch = Batch.of_inputs(inputs, self._programs.workload.example)
            return GlobalBatch(batch, Batch.of_targets(targets, batch.rows) if with_loss else None)

    def run(self, work: Work) -> Result:
        """Every rank calls this. If it raises, gradients and buffers are as they were."""
        batch = work.batch
        compared = None if batch.local else batch.targets
        invariants = {
            "the inputs' shape": checksums.shapes(batch.inputs),
            "the samples of the step, with those accumulated": [work.rows],
            "the targets": compared and checksums.checksums(compared),
            "which modules are in train mode": [randomness.seed_from(self._state.train_modes())],
        }
        with self._job.call(work.purpose.value, invariants, _SAME_BATCH) as call:
            result = self._run(call, work)
        self._guard.check()
        return result

    def _run(self, call: Call, work: Work) -> Result:
        batch, stages, plan = work.batch, self._stages, self.plan
        real = batch.local or batch
        given = (tensor for b in (real.inputs, real.targets) if b for tensor in b.tensors)
        if work.backward and any(tensor.requires_grad for tensor in given):
            raise InputError(
                "An input or a target requires a gradient, which LoftNN does not hand back. "
                "Detach it, or make what computes it part of the model."
            )
        program, outline = self._programs.for_batch(batch.inputs)
        is_split = self._splits and batch.inputs.rows > 1
        least_rows = (
            rows_for_norm(outline().norm_values) if self._state.has_norm and is_split else 1
        )
        rows = batch.local.counts if batch.local else batch.inputs.rows
        sources, pieces = self._pieces(rows, least_rows)
        transaction = Transaction(
            self._state, self._programs.owned, work.backward, not work.is_first
        )
        own = Summary(
            inputs=None if batch.local else checksums.checksums(batch.inputs),
            trainable=randomness.seed_from(*transaction.trainable),
            loaded=work.loaded,
        )
        kept: outputs.Outputs = []
        with transaction, stages.forgetting_on_error() if stages else contextlib.nullcontext():
            if work.backward and plan.all_reduce == "backend":  # it aborts on unequal sums
                summary.exchange(call, own, plan)
            feeds = feeds_for(call, program, batch, sources, pieces)
            if stages:
                is_part = is_split or work.rows > batch.inputs.rows
                loss_inside = is_part and batch.targets is not None and outline().has_scalars
                split = SplitBatch(work, program, pieces, feeds, loss_inside)
                runner = StageRunner(call, stages, split, transaction)
                schedule = (program.wiring, rows, least_rows, self._in_flight, work.backward)
                instructions = self._instructions(*schedule)
                if not work.is_last:
                    instructions = [i for i in instructions if i.op is not Op.REDUCE]
                with randomness.protected(call.device), torch.set_grad_enabled(work.backward):
                    runner.run(instructions)
                self._merge_buffers(call, stages, transaction, pieces)
                own, kept = self._summarise(own, stages, runner, transaction), runner.outputs
            if work.delivers:
                kept = outputs.deliver(call, kept, sources, pieces, outline())
            joined = kept[0][1] if kept else None
            if len(kept) > 1:
                joined = outputs.join(kept, outline())
            with recorded(call.connections.recorder, Instruction(Op.COMMIT)):
                own = own._replace(statuses=[source.status() for source in work.status_sources])
                summaries = summary.exchange(call, own, plan)
            self._conclude(summaries, work)
            losses = [*work.earlier_losses, *(e for found in summaries for e in found.losses)]
            value, factor = loss.combine(losses) if batch.targets and work.is_last else (None, 1.0)
        transaction.commit(factor)
        if work.select:
            joined = outputs.with_scalars_scaled(joined, factor)
        dtype = next((found.loss_dtype for found in summaries if found.losses), "float32")
        norm = summary.gradient_norm(summaries, plan) * factor
        statuses = zip(*(found.statuses for found in summaries), strict=True)
        return Result(value, getattr(torch, dtype), norm, joined, list(statuses), losses)

    def _cut(self, rows: Any, least_rows: int) -> tuple[Sources, Pieces]:
        if isinstance(rows, int):
            return [], cut_into_pieces(self.plan, rows, least_rows)
        return cut_local_rows(self.plan, rows, least_rows)

    def _schedule(
        self, wiring: Wiring, rows: Any, least_rows: int, in_flight: tuple[int, ...], backward: bool
    ) -> list[Instruction]:
        _, pieces = self._pieces(rows, least_rows)
        return make_schedule(self.plan, wiring, pieces, in_flight, backward)[self._job.rank]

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
