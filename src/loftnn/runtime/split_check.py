"""When the split check runs, and how the ranks come to share what it finds."""

import contextlib
import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version

import torch

from loftnn.comm.call import Call
from loftnn.errors import InexactWarning, InputError
from loftnn.files import cache_folder, write_text
from loftnn.graph import surroundings
from loftnn.graph.capture import CaptureCache
from loftnn.graph.eager import EagerCall
from loftnn.graph.graph import Graph
from loftnn.graph.nodes import map_nodes
from loftnn.graph.randomness import seed_from
from loftnn.planning.restrictions import Restrictions, Splits
from loftnn.progress_bar import progress
from loftnn.runtime.diagnosis import Diagnosis
from loftnn.runtime.few_rows import distinct_rows, few_rows, may_index_rows
from loftnn.runtime.loss import Objective
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.optimizer_needs import OptimizerFactory, restrictions_for
from loftnn.runtime.probe import Ending, Probe
from loftnn.runtime.work import GlobalBatch

_MOST_ATTEMPTS = 3  # on batches that could show nothing


class SplitCheck:
    """Keeps what is known about splitting one model. Its `restrictions` are the same on all ranks.

    `planned_for` are those that the planner knew of, if the plan is its own and may be replaced.
    """

    def __init__(
        self,
        captures: CaptureCache,
        objective: Objective,
        optimizers: Callable[[], Sequence[OptimizerFactory]] = tuple,
    ) -> None:
        self._state, self._device = captures.state, captures.device
        self.objective, self.optimizers = objective, optimizers
        self.restrictions = Restrictions()
        self.planned_for: Restrictions | None = None
        self.has_trained = False
        self.is_off = False  # then it finds out nothing more
        self._attempts = Counter[int]()
        self._settled: set[int] = set()
        self._told: set[str] = set()

    @property
    def has_run(self) -> bool:
        return bool(self._attempts)

    def is_due(self, batch: GlobalBatch, training: bool) -> bool:
        """Whether the model has yet to be checked in these modes, on such a batch."""
        if self.is_off:
            return False
        if not training:
            return not self._attempts
        return self._attempts[self._key(batch)] < _MOST_ATTEMPTS

    def examine(self, call: Call, batch: GlobalBatch, graph: Callable[[], Graph | None]) -> None:
        """Every rank calls this. The lowest with samples checks the model, and tells the rest.

        All call `graph`, so that slower ranks capture the model while that one checks it.
        """
        captured, found = graph(), None
        if own := _own(call, batch):
            found = self.examined(own, captured), len(distinct_rows(own.inputs)) > 1
        # Before its first step, a follower may have other modes than the ranks with data.
        told = call.exchange(found and [asdict(found[0]), found[1], self._key(batch)])
        told = told[_examiner(batch)]
        restrictions = Restrictions(**told[0])
        self.restrictions = replace(self.restrictions, unchecked=None) | restrictions
        is_final = told[1] and not restrictions.unchecked
        self._attempts[told[2]] += _MOST_ATTEMPTS if is_final else 1

    def examined(self, batch: GlobalBatch, graph: Graph | None) -> Restrictions:
        """What this process finds by itself. A plain graph that has passed is not tried again."""
        found = Restrictions()
        for factory in self.optimizers():
            found |= restrictions_for(factory, self._state)
        key = graph and _digest(graph, batch)
        mark = cache_folder() / f"split-check-{key}"
        if key and mark.exists():
            return found
        with progress("Checking that the batch may be split"):
            diagnosis = Diagnosis(self._state, self._device, self.objective, batch)
            own = diagnosis.restrictions()
        if key and diagnosis.is_plain and len(distinct_rows(batch.inputs)) > 1:
            with contextlib.suppress(InputError):  # a read-only home only costs time
                write_text(mark, "")
        return found | own

    def open_doubts(self, batch: GlobalBatch, doubts: Sequence[Doubt]) -> list[Doubt]:
        """Those that have not been settled, the weightiest first."""
        found = {doubt for doubt in doubts if self._doubt_key(batch, doubt) not in self._settled}
        return [] if self.is_off else sorted(found, key=lambda d: (not d.failed, not d.certain, d))

    def settle(
        self, call: Call, batch: GlobalBatch, doubts: Sequence[Doubt], replicas: Sequence[int]
    ) -> bool:
        """Every rank calls this with the same doubts. It tells whether they have proved right.

        If they have not, it compares the losses of those `replicas`.
        """
        found = None
        if own := _own(call, batch):
            weightiest = doubts[0]._replace(certain=any(doubt.certain for doubt in doubts))
            with progress("Checking that the loss may be split"):
                found = Diagnosis(self._state, self._device, self.objective, own).restrictions(
                    weightiest
                )
        told = call.exchange(found and asdict(found))[_examiner(batch)]
        before, self.restrictions = self.restrictions, self.restrictions | Restrictions(**told)
        if self.restrictions == before and replicas[1:]:
            self._compare_losses(call, batch, replicas)
        self._settled.update(self._doubt_key(batch, doubt) for doubt in doubts)
        return self.restrictions != before

    def _compare_losses(self, call: Call, batch: GlobalBatch, ranks: Sequence[int]) -> None:
        """Every rank calls this. It raises if `ranks` give the same outputs different losses."""
        loss = None
        if call.rank in ranks and batch.targets:
            cpu = torch.device("cpu")
            given = GlobalBatch(batch.inputs.resized(3, cpu), batch.targets.resized(3, cpu))
            probe = Probe(
                self._state, self._device, few_rows(given, 3, False), self.objective, torch.float64
            )
            found = probe.run([3], Ending.PIECE_LOSSES).loss
            loss = found.item() if found is not None and found.isfinite() else None
        losses = {rank: x for rank, x in enumerate(call.exchange(loss)) if x is not None}
        low, high = (pick(losses, key=losses.__getitem__, default=0) for pick in (min, max))
        if losses and not math.isclose(losses[low], losses[high], rel_tol=1e-5):
            raise InputError(
                f"Ranks {min(low, high)} and {max(low, high)} hold the last stage, but differ in "
                f"loss_fn: on the same outputs and targets, it gives {losses[low]:.6g} on rank "
                f"{low} and {losses[high]:.6g} on rank {high}. Pass the same on every rank."
            )

    def share(self, call: Call) -> None:
        """Every rank calls this after a change of ranks, so that a new one knows what others do."""
        planned_for = self.planned_for and asdict(self.planned_for)
        own = [asdict(self.restrictions), planned_for, [*self._attempts.items()], [*self._settled]]
        found, self.restrictions = call.exchange(own), Restrictions()
        for known, planned_for, attempts, settled in found:
            self.restrictions |= Restrictions(**known)
            self.planned_for = Restrictions(**planned_for) if planned_for else self.planned_for
            self._attempts |= Counter(dict(attempts))
            self._settled.update(settled)

    def warn(self, splits: Splits, *others: str | None) -> None:
        """Tells once of each reason for which those splits are not exact."""
        divides = splits.microbatches or splits.replicas or splits.graph
        more = [
            self.restrictions.collective,
            self.restrictions.unchecked if divides else None,
            *others,
        ]
        for text in (*self.restrictions.objections(splits), *filter(None, more)):
            if text not in self._told:
                message = f"Training will not give the result of one process. {text}"
                warnings.warn(message, InexactWarning, stacklevel=2)
                self._told.add(text)

    def _key(self, batch: GlobalBatch) -> int:
        state = self._state
        # A weight of 0 or 1 may switch mixing off, as in mixup.
        flags = [x in (0, 1) and repr(x) for x in batch.inputs.leaves if type(x) in (bool, float)]
        return seed_from(batch.inputs.batched, flags, bytes(state.train_modes()), state.changes)

    def _doubt_key(self, batch: GlobalBatch, doubt: Doubt) -> int:
        return seed_from(batch.inputs.batched, batch.targets and batch.targets.batched, *doubt)


def _examiner(batch: GlobalBatch) -> int:
    return next(rank for rank, rows in batch.local.counts if rows) if batch.local else 0


def _own(call: Call, batch: GlobalBatch) -> GlobalBatch | None:
    """The samples that this rank checks, if it is the one to check."""
    if call.rank != _examiner(batch):
        return None
    if not batch.local:
        return batch
    assert batch.local.inputs is not None
    return GlobalBatch(batch.local.inputs, batch.local.targets)


def _digest(graph: Graph, batch: GlobalBatch) -> str | None:
    """A hash of all that the model does, or None if its graph may not show all of that."""
    targets = batch.targets
    if (
        graph.whole
        or graph.written_state
        or any(type(leaf) is float for leaf in batch.inputs.leaves)
        or may_index_rows(batch.inputs)
        or (targets and targets.lacks_rows)
        or any(isinstance(node.target, EagerCall) for node in graph.nodes)
    ):
        return None
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [
        (
            getattr(n.target, "__name__", n.target),
            map_nodes(numbers.get, [n.args, n.kwargs]),
            len(n.regions),
        )
        for n in graph.nodes
    ]
    facts = (
        version("loftnn"),
        nodes,
        map_nodes(numbers.get, graph.outputs),
        batch.inputs.row_shapes(),
        surroundings.scripts_code(graph.state),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
