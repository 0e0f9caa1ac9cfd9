"""Holding one plan to what the split check has found: going on, gathering, warning or refusing."""

import math
from collections.abc import Hashable, Sequence

import torch

from loftnn.comm.call import Call
from loftnn.errors import InputError, PlanError
from loftnn.graph.graph import Graph
from loftnn.graph.surroundings import Snapshot
from loftnn.plan import ranks_of, replicas_of
from loftnn.planning.pieces import Pieces, stages_with_data
from loftnn.planning.restrictions import Restrictions, Splits
from loftnn.runtime.gathered_loss import GatheredLoss
from loftnn.runtime.loss import PieceLoss
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.programs import Programs
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.summary import Summary
from loftnn.runtime.work import Purpose, Work

_UNLIKE_PIECES = Doubt("is not the same function for every piece")
_LOCAL_TARGETS = (
    "The loss couples samples, but with data='local' the targets stay on their ranks. So it is "
    "computed for each piece, and averaged. Give the last stage one rank, to which they may travel."
)


class NeedsAnotherPlan(Exception):
    """The planner did not know what the check has just found. Every rank raises this alike."""


class Exactness:
    """Answers the executor's questions about a batch. All ranks get the same answers.

    The plan's microbatches keep within every rank's memory for batches of up to `most_rows`.
    """

    def __init__(
        self, check: SplitCheck, programs: Programs, rank_count: int, most_rows: float
    ) -> None:
        self._most_rows = most_rows
        self._check, self._programs, self._plan = check, programs, programs.plan
        self._splits, self._rank_count = Splits.of(self._plan), rank_count
        self._snapshot: Snapshot | None = None
        self._signatures: dict[Hashable, set[int]] = {}  # in this step, by the shape of a row

    @property
    def least_rows(self) -> int:
        return 2 if self._check.restrictions.single_rows else 1

    def microbatches(self, work: Work) -> int:
        """The plan's number. A large batch that does not train gets more, where that is exact."""
        count, rows, check = self._plan.num_microbatches, work.batch.inputs.rows, self._check
        if work.purpose is Purpose.TRAINING or rows <= self._most_rows:
            return count
        known, targets = check.restrictions, work.batch.targets
        is_checked = (
            count > 1 or check.has_run or (targets and not (check.is_off or targets.lacks_rows))
        )
        is_whole = known.microbatches or known.coupled or known.unchecked or known.collective
        return count if is_whole or not is_checked else math.ceil(count * rows / self._most_rows)

    def is_split(self, work: Work) -> bool:
        return (self.microbatches(work) > 1 or self._splits.replicas) and work.batch.inputs.rows > 1

    def is_part(self, work: Work) -> bool:
        """Whether a piece has fewer samples than the loss is over."""
        return self.is_split(work) or work.rows > work.batch.inputs.rows

    def is_due(self, work: Work) -> bool:
        """Whether the split check must run before this batch."""
        targets = work.batch.targets
        if targets is None or targets.lacks_rows:
            return False
        divides = self.is_part(work) or self._splits.graph or self._rank_count > 1
        return divides and self._check.is_due(work.batch, work.backward)

    def examine(self, call: Call, work: Work) -> None:
        def graph() -> Graph | None:
            partition = self._programs.for_batch(work.batch.inputs)[0].partition
            return partition.graph if partition else None

        self._check.examine(call, work.batch, graph)

    def gathered_loss(self, works: Sequence[Work]) -> GatheredLoss | None:
        """What computes the loss of those batches once, if it needs that.

        It raises `NeedsAnotherPlan` first, if a planner could do better now.
        """
        check, work = self._check, works[0]
        known, before = check.restrictions, check.planned_for
        if work.batch.targets is None:
            return None
        if before is not None and before != known:
            is_new = known.coupled != before.coupled or known.collective != before.collective
            if is_new or set(known.objections(self._splits)) - set(before.objections(self._splits)):
                raise NeedsAnotherPlan
        if not (known.coupled and self.is_part(work)) or self._would_move_targets(work):
            return None
        inputs = work.batch.inputs
        if inputs.rows == 1:  # its outputs would not tell where the rows are
            outline = self._programs.workload.captures.outline(
                inputs.resized(2, torch.device("cpu"))
            )
        else:
            outline = self._programs.for_batch(inputs)[1]()
        return GatheredLoss(check.objective, [work.batch for work in works], outline)

    def remember_loss(self, works: Sequence[Work]) -> Snapshot | None:
        """What undoes a first attempt at the first step: counters, queues and generators."""
        check, work = self._check, works[0]
        self._snapshot = None
        if not check.has_trained and work.batch.targets and self.is_part(work):
            self._snapshot = Snapshot(self._programs.workload.state, check.objective.functions)
        return self._snapshot

    def own_doubts(self, losses: Sequence[PieceLoss]) -> list[Doubt]:
        """What this rank has to tell the others about its pieces."""
        doubts = list({piece.doubt for piece in losses if piece.doubt})
        is_apart = losses and not self._check.restrictions.coupled
        if is_apart and self._snapshot and self._snapshot.has_other_tensors():
            doubts.append(Doubt("keeps a state"))
        return doubts

    def refuse(self, work: Work) -> None:
        """Raises if the batch could not run at all under this plan."""
        known, targets = self._check.restrictions, work.batch.targets
        if targets and targets.lacks_rows and self.is_part(work):
            raise InputError(targets.why_no_rows())
        if known.indivisible and self.is_split(work):
            raise PlanError(f"The plan splits the batch. {known.objections(self._splits)[0]}")
        if known.collective and (
            self._splits.graph or len(ranks_of(self._plan)) < self._rank_count
        ):
            raise PlanError(f"Under this plan the ranks would hang. {known.collective}")

    def warn(self, work: Work, pieces: Pieces) -> None:
        """Warns once of each reason for which the batch will not give one process's result."""
        known = self._check.restrictions
        if known == Restrictions() or work.batch.targets is None:
            return
        stages = [by_rank for stages in pieces for by_rank in stages]
        if known.collective and any(len(by_rank) < self._rank_count for by_rank in stages):
            raise InputError(
                f"A rank has no rows of a microbatch, and would hang. {known.collective}"
            )
        is_part = self.is_part(work)
        splits = self._splits._replace(
            microbatches=len(pieces) > 1 or work.rows > work.batch.inputs.rows,
            replicas=any(len(by_rank) > 1 for by_rank in stages),
            single_rows=is_part and any(len(r) == 1 for found in stages for r in found.values()),
        )
        stays = known.coupled and is_part and self._would_move_targets(work)
        self._check.warn(splits, _LOCAL_TARGETS if stays else None)

    def forgives(self, work: Work, failure: Doubt) -> bool:
        """Whether a piece whose loss has raised may go on, so that the check can look into that."""
        divides = self.is_part(work) or self._splits.graph
        return divides and bool(self._check.open_doubts(work.batch, [failure]))

    def has_learnt(
        self, call: Call, work: Work, summaries: Sequence[Summary], error: Exception | None
    ) -> bool:
        """Every rank calls this, to settle the pieces' doubts. If true, the step must run again.

        `error` is what this rank's loss has raised. Unless the split explains it, it is raised now.
        """
        doubts = [Doubt(*doubt) for found in summaries for doubt in found.doubts]
        if work.is_first:
            self._signatures.clear()
        signatures = self._signatures.setdefault(work.batch.inputs.row_shapes(), set())
        signatures.update(signature for found in summaries for signature in found.signatures)
        if len(signatures) > 1:
            doubts.append(_UNLIKE_PIECES)
        if doubts and self._are_right(call, work, doubts, error):
            return True
        self._check.has_trained |= work.backward and work.is_last
        return False

    def _are_right(
        self, call: Call, work: Work, doubts: list[Doubt], error: Exception | None
    ) -> bool:
        known, has_failed = self._check.restrictions, any(doubt.failed for doubt in doubts)
        if known.microbatches and known.replicas and not has_failed:
            return False  # it has been told of
        compared = replicas_of(self._plan)[-1] if _UNLIKE_PIECES in doubts else ()
        unsettled = self._check.open_doubts(work.batch, doubts)
        if unsettled and self._check.settle(call, work.batch, unsettled, compared):
            return True
        # Then its numbers come from the data, and a few rows may have agreed by chance.
        varies = _UNLIKE_PIECES in unsettled and not (
            has_failed or self._check.objective.is_weighed
        )
        if varies and self._check.settle(
            call, work.batch, [_UNLIKE_PIECES._replace(certain=True)], ()
        ):
            return True
        if error:
            raise error
        if has_failed:
            call.exchange()  # which that error ends
        return False

    def _would_move_targets(self, work: Work) -> bool:
        local, targets, plan = work.batch.local, work.batch.targets, self._plan
        if not (local and targets and any(targets.batched)) or len(local.counts) == 1:
            return False
        return len(plan.stages) - 1 in stages_with_data(plan, [rank for rank, _ in local.counts])
