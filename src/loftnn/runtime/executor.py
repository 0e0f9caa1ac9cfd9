"""The one executor: runs a batch under any plan, on all ranks or on none."""

import contextlib
import functools
import itertools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.call import Call
from loftnn.comm.consistency import alike
from loftnn.comm.reducer import Replicas
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.trial import BATCH_NORMS
from loftnn.net.packing import digest
from loftnn.plan import codec_between, row_shares
from loftnn.planning.network import Route, ring_of
from loftnn.planning.pieces import Pieces, Sources, cut_into_pieces, cut_local_rows, rows_for_norm
from loftnn.planning.schedule import Instruction, Op, Wiring, in_flight_for, make_schedule
from loftnn.runtime import checksums, loss, outputs
from loftnn.runtime.feeding import Feed, LocalFeed
from loftnn.runtime.programs import Programs
from loftnn.runtime.stage_runner import Program, Step, Work
from loftnn.runtime.tied_weights import TiedWeights
from loftnn.runtime.trace import recorded
from loftnn.runtime.transaction import BufferWatch, Transaction, squared_norm
from loftnn.units import dtype_name, format_ranks

_TRAINABLE = "trainable parameters"
_LOADED = "state that load_state_dict gave them"
_WRITTEN = "parameters that forward writes to, as Embedding(max_norm=) does"
# What the replicas of a stage must agree on.
_REMEDIES = {
    _TRAINABLE: "Freeze the same on every rank.",
    _LOADED: "Load it on every rank.",
    _WRITTEN: "Give that stage a single rank.",
}
_MOST_IN_FLIGHT_FOR_EACH_STAGE = 4  # where no planner has checked the memory


@dataclass(frozen=True)
class Result:
    loss: float | None
    loss_dtype: torch.dtype
    gradient_norm: float  # of this call's gradients, if it was asked for
    outputs: Any
    notes: list[Any]  # by rank
    rows: int


class Executor:
    def __init__(
        self, programs: Programs, objective: loss.Objective, rank: int, route: Route, group: Any
    ) -> None:
        """`route`, or a backend's `group`, is how this rank's stage sums its gradients."""
        plan = self.plan = programs.plan
        self._programs, self._objective, self._rank = programs, objective, rank
        self._state, self.stage = programs.state, programs.stage
        self.owned = [name for name, ranks in programs.holders().items() if rank in ranks]
        self._sharing = [] if self.stage is None else list(row_shares(plan.stages[self.stage]))
        self._ledger = TiedWeights(self._state)
        codecs = (codec_between(plan, *link) for link in ring_of(route))
        self._replicas = Replicas(
            route, next(filter(None, codecs), None), plan.channels_last, group
        )
        self._has_norm = any(isinstance(m, BATCH_NORMS) for m in self._state.modules.values())
        stages = len(plan.stages)
        self._in_flight = tuple(in_flight_for([1.0] * stages, [0.5] * (stages - 1)))
        self._pieces = functools.lru_cache(64)(self._cut)
        self._instructions = functools.lru_cache(64)(self._schedule)
        self._warned = False

    def run(
        self, call: Call, work: Work, seed: int, with_norm: bool = False, gather: bool = False
    ) -> Result:
        """Every rank calls this. If it raises, gradients and buffers are as they were.

        With `gather` every rank gets all outputs, and otherwise those of its own pieces.
        """
        program, outline = self._programs.for_batch(work.inputs)
        least_rows = (
            rows_for_norm(outline().norm_values) if self._has_norm and self._is_split(work) else 1
        )
        rows = work.local.counts if work.local else work.inputs.rows
        sources, pieces = self._pieces(rows, least_rows)
        wiring = Wiring(
            tuple(program.cutting.crossings if program.cutting else ()), (*program.loans,)
        )
        key = (wiring, rows, least_rows, self._in_flight, work.backward)
        parameters = self._state.local_parameters(self.owned)
        trainable: dict[str, Tensor] = {
            name: tensor for name, tensor in reversed(parameters.items()) if tensor.requires_grad
        }
        buffers = BufferWatch(self._state, [name for name in self.owned if name not in parameters])
        transaction = Transaction(list(parameters.values()) if work.backward else [])
        report: dict[str, Any] = {
            "inputs": None if work.local else checksums.checksums(work.inputs),
            "losses": [],
            _LOADED: work.loaded,
        }
        kept: outputs.Outputs = []
        with contextlib.ExitStack() as undo, self._replicas.forgetting_on_error():
            for action in (
                transaction.abandon,
                buffers.restore,
                self._ledger.forget,
            ):
                undo.callback(action)
            if work.backward and self.plan.all_reduce == "backend":  # it aborts on unequal sums
                self._compare(call.exchange({_TRAINABLE: randomness.seed_from(*trainable)}))
            feeds = _feeds(call, program, work, sources, pieces)
            if self.stage is not None:
                on_leaf = functools.partial(self._adopt, transaction if work.backward else None)
                inside = self._is_split(work) and work.targets is not None and outline().has_scalars
                versions = {name: tensor._version for name, tensor in parameters.items()}
                step = Step(
                    call,
                    program,
                    pieces,
                    work,
                    feeds,
                    self._objective,
                    self._ledger,
                    trainable,
                    seed,
                    on_leaf,
                    inside,
                )
                with (
                    randomness.protected(call.transport.device),
                    torch.set_grad_enabled(work.backward),
                ):
                    step.run(self._instructions(*key), self._replicas)
                self._merge_buffers(call, buffers, pieces)
                kept = step.outputs
                written = [t for name, t in parameters.items() if t._version != versions[name]]
                report[_WRITTEN] = " ".join(map(digest, written if self._is_replicated else ()))
                report.update(self._report(call, step, pieces, trainable, with_norm))
            if gather and work.local:
                kept = outputs.hand_back(call, kept, sources, pieces, outline())
            elif gather:
                kept = outputs.gather(call, kept, pieces, outline())
            joined = kept[0][1] if kept else None
            if len(kept) > 1:
                joined = outputs.join(kept, outline())
            with recorded(call.transport.recorder, Instruction(Op.COMMIT)):
                reports = call.exchange({**report, "note": work.note()})
            value, factor = self._conclude(reports, work)
            undo.pop_all()
        transaction.commit(factor)
        counted = (stage.ranks if stage.shard else stage.ranks[:1] for stage in self.plan.stages)
        norms = (reports[rank]["squared norm"] for ranks in counted for rank in ranks)
        dtype = next((r["dtype"] for r in reports if r["losses"]), "float32")
        notes = [report["note"] for report in reports]
        norm = math.sqrt(sum(norms)) * factor
        return Result(value, getattr(torch, dtype), norm, joined, notes, work.inputs.rows)

    @property
    def _is_replicated(self) -> bool:
        return len(self._sharing) > 1

    def _adopt(self, transaction: Transaction | None, parameter: Tensor) -> None:
        """A parameter that the loss uses need not be the model's."""
        if transaction and parameter not in self._model_parameters:
            if self._is_replicated:
                raise InputError(
                    "loss_fn has trainable parameters of its own, which the replicas of the last "
                    "stage would not keep equal. Move them into the model."
                )
            transaction.include(parameter)

    @functools.cached_property
    def _model_parameters(self) -> set[Tensor]:
        return {self._state[name] for name in self._state.parameters}

    def _is_split(self, work: Work) -> bool:
        whole = self.plan.num_microbatches == 1 and all(
            len(row_shares(s)) == 1 for s in self.plan.stages
        )
        return not whole and work.inputs.rows > 1

    def _cut(self, rows: Any, least_rows: int) -> tuple[Sources, Pieces]:
        if isinstance(rows, int):
            return [], cut_into_pieces(self.plan, rows, least_rows)
        return cut_local_rows(self.plan, rows, least_rows)

    def _schedule(
        self, wiring: Wiring, rows: Any, least_rows: int, in_flight: tuple[int, ...], backward: bool
    ) -> list[Instruction]:
        _, pieces = self._pieces(rows, least_rows)
        return make_schedule(self.plan, wiring, pieces, in_flight, backward)[self._rank]

    def _merge_buffers(self, call: Call, buffers: BufferWatch, pieces: Pieces) -> None:
        assert self.stage is not None
        ranks = self._sharing
        if len(ranks) > 1 and not set(self.owned).isdisjoint(self._state.buffers):
            rows = sum(len(stages[self.stage].get(self._rank, ())) for stages in pieces)
            changed = buffers.changed()
            offer_buffers(call, ranks, changed, rows)
            buffers.write(merge_buffers(call, ranks, changed, rows, buffers.before))

    def _report(
        self, call: Call, step: Step, pieces: Pieces, trainable: dict[str, Tensor], with_norm: bool
    ) -> dict[str, Any]:
        assert self.stage is not None
        deliveries = call.transport.take_delivery_seconds()
        neighbours = [
            self.plan.stages[stage].ranks if 0 <= stage < len(self.plan.stages) else ()
            for stage in (self.stage - 1, self.stage + 1)
        ]
        dtype = step.losses[0].value.dtype if step.losses else torch.float32
        return {
            "losses": loss.summarise(step.losses),
            "dtype": dtype_name(dtype),
            "squared norm": squared_norm(list(trainable.values())) if with_norm else 0.0,
            # A GPU runs behind the clock of the host, so it tells no time.
            "busy": math.inf
            if call.transport.device.type == "cuda"
            else step.busy_seconds / len(pieces),
            "links": [
                max((deliveries.get(r, 0.0) for r in ranks), default=0.0) for ranks in neighbours
            ],
            _TRAINABLE: randomness.seed_from(*trainable),
        }

    def _compare(self, reports: list[dict[str, Any]]) -> None:
        for stage, topic in itertools.product(self.plan.stages, _REMEDIES):
            if len({reports[rank].get(topic) for rank in row_shares(stage)}) > 1:
                raise InputError(
                    f"{format_ranks(stage.ranks).capitalize()} hold one stage, but differ in "
                    f"the {topic}. {_REMEDIES[topic]}"
                )

    def _conclude(self, reports: list[dict[str, Any]], work: Work) -> tuple[float | None, float]:
        """The same on every rank: the loss, and the factor for the gradients."""
        by_stage = [[reports[rank] for rank in row_shares(stage)] for stage in self.plan.stages]
        self._compare(reports)
        if not self._warned and not all(alike(r["inputs"], reports[0]["inputs"]) for r in reports):
            self._warned = True
            warnings.warn(
                "The ranks were given different inputs, and each uses its own. For the result of "
                "one process, seed the data loader and its augmentation alike on all ranks.",
                stacklevel=2,
            )
        busy = [max(report["busy"] for report in found) for found in by_stage]
        if work.backward and math.isfinite(sum(busy)):
            back, ahead = (
                [max(r["links"][way] for r in found) for found in by_stage] for way in (0, 1)
            )
            hops = [there + home for there, home in zip(ahead, back[1:], strict=False)]
            counts = in_flight_for(busy, hops)
            self._in_flight = tuple(
                min(n, _MOST_IN_FLIGHT_FOR_EACH_STAGE * len(busy)) for n in counts
            )
        if work.targets is None:
            return None, 1.0
        return loss.combine([entry for report in reports for entry in report["losses"]])


def _feeds(
    call: Call, program: Program, work: Work, sources: Sources, pieces: Pieces
) -> list[Feed]:
    if not work.local:
        return [Feed(call, batch) for batch in (work.inputs, work.targets) if batch]
    stages, cutting = range(len(program.plan.stages)), program.cutting
    read = [
        cutting.code(n).inputs_read if cutting else range(len(work.inputs.tensors)) for n in stages
    ]
    feeds: list[Feed] = [
        LocalFeed(call, work.inputs, work.local.inputs, "inputs", sources, pieces, read)
    ]
    if work.targets:
        read = [range(len(work.targets.tensors) * (n == stages[-1])) for n in stages]
        feeds.append(
            LocalFeed(call, work.targets, work.local.targets, "targets", sources, pieces, read)
        )
    return feeds
