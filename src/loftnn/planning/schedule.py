"""What each rank does in a step, as data.

The order is 1F1B (Narayanan et al., PipeDream, SOSP 2019). At the end of a step, backward for
weights waits behind backward for inputs (Qi et al., Zero Bubble Pipeline Parallelism, ICLR 2024).
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from loftnn.plan import Plan, Stage, row_shares
from loftnn.planning.pieces import Pieces, overlaps


class Op(Enum):
    SEND_TIED = auto()  # send the tied tensors that the peer's stage uses
    RECEIVE_TIED = auto()
    RECEIVE = auto()
    FORWARD = auto()
    SEND = auto()
    RECEIVE_GRADIENT = auto()
    BACKWARD = auto()  # for inputs and weights at once
    BACKWARD_INPUTS = auto()
    BACKWARD_WEIGHTS = auto()  # for all microbatches that left theirs
    SEND_GRADIENT = auto()
    SEND_TIED_GRADIENT = auto()  # send the gradients of borrowed tensors to their owner
    RECEIVE_TIED_GRADIENT = auto()
    SERVE = auto()  # compute slices for the first rank of a sharded stage
    RELEASE = auto()  # end that
    REDUCE = auto()  # finish the sum over replicas that the last backward began
    # These two follow every rank's instructions.
    COMMIT = auto()
    UPDATE = auto()  # the optimizer


COMPUTING = {Op.FORWARD, Op.BACKWARD, Op.BACKWARD_INPUTS, Op.BACKWARD_WEIGHTS, Op.SERVE, Op.UPDATE}
# Sends never block. Each of these waits for one.
WAITS_FOR = {
    Op.RECEIVE_TIED: Op.SEND_TIED,
    Op.RECEIVE: Op.SEND,
    Op.RECEIVE_GRADIENT: Op.SEND_GRADIENT,
    Op.RECEIVE_TIED_GRADIENT: Op.SEND_TIED_GRADIENT,
}


class Instruction(NamedTuple):
    op: Op
    microbatch: int = -1
    rows: range = range(0)
    peer: int = -1


@dataclass(frozen=True)
class Wiring:
    """Pairs of stages: (from, to) where values cross, and (owner, borrower) of tied tensors."""

    crossings: tuple[tuple[int, int], ...] = ()
    loans: tuple[tuple[int, int], ...] = ()


Schedule = dict[int, list[Instruction]]


def in_flight_for(
    stage_seconds: Sequence[float], hop_seconds: Sequence[float], slack: float = 1.0
) -> list[int]:
    """Enough microbatches for each stage to keep working while one goes to the end and back.

    Both arguments are for one microbatch; a hop is there and back between neighbouring stages.
    """
    period, count = max(*stage_seconds, 1e-9), len(stage_seconds)
    return [
        1 + math.ceil(slack * (count - 1 - stage + sum(hop_seconds[stage:]) / period))
        for stage in range(count)
    ]


def make_schedule(
    plan: Plan, wiring: Wiring, pieces: Pieces, in_flight: Sequence[int], backward: bool = True
) -> Schedule:
    """`in_flight` is for the stages that do not state theirs."""
    wanted = (s.in_flight or default for s, default in zip(plan.stages, in_flight, strict=True))
    # A stage that waited for more microbatches than the one before it lets out would deadlock.
    limits = list(itertools.accumulate(wanted, min))
    sources: dict[tuple[int, int], list[tuple[range, int]]] = defaultdict(list)
    sinks: dict[tuple[int, int], list[tuple[range, int]]] = defaultdict(list)
    for microbatch, stages in enumerate(pieces):
        for source, sink in sorted(wiring.crossings):
            for sender, receiver, rows in overlaps(stages[source], stages[sink]):
                sinks[sender, microbatch].append((rows, receiver))
                sources[receiver, microbatch].append((rows, sender))
    replicas = [list(row_shares(stage)) for stage in plan.stages]
    loans = [
        (replicas[owner][place % len(replicas[owner])], rank)
        for owner, borrower in wiring.loans
        for place, rank in enumerate(replicas[borrower])
    ]

    def instructions(stage: int, rank: int) -> Iterator[Instruction]:
        if rank not in replicas[stage]:
            yield Instruction(Op.SERVE)
            return
        deferred = deferred_microbatches(plan.stages[stage], stage)
        borrowers = [borrower for owner, borrower in loans if owner == rank]
        owners = [owner for owner, borrower in loans if borrower == rank]
        yield from (Instruction(Op.SEND_TIED, peer=peer) for peer in borrowers)
        yield from (Instruction(Op.RECEIVE_TIED, peer=peer) for peer in owners)
        weights_wait = False
        for op, microbatch in _passes(len(pieces), limits[stage], deferred, backward):
            if rows := pieces[microbatch][stage].get(rank):
                before, after = sources[rank, microbatch], sinks[rank, microbatch]
                if op is Op.FORWARD:
                    yield from (Instruction(Op.RECEIVE, microbatch, *part) for part in before)
                    yield Instruction(op, microbatch, rows)
                    yield from (Instruction(Op.SEND, microbatch, *part) for part in after)
                else:
                    weights_wait |= op is Op.BACKWARD_INPUTS
                    yield from (Instruction(Op.RECEIVE_GRADIENT, microbatch, *p) for p in after)
                    yield Instruction(op, microbatch, rows)
                    yield from (Instruction(Op.SEND_GRADIENT, microbatch, *p) for p in before)
        if plan.stages[stage].shard:
            yield Instruction(Op.RELEASE)
        if weights_wait:
            yield Instruction(Op.BACKWARD_WEIGHTS)
        if backward:
            yield from (Instruction(Op.SEND_TIED_GRADIENT, peer=peer) for peer in owners)
            yield from (Instruction(Op.RECEIVE_TIED_GRADIENT, peer=peer) for peer in borrowers)
            if len(replicas[stage]) > 1:
                yield Instruction(Op.REDUCE)

    return {
        rank: list(instructions(number, rank))
        for number, stage in enumerate(plan.stages)
        for rank in stage.ranks
    }


def deferred_microbatches(stage: Stage, number: int) -> int:
    """How many weight passes a stage leaves for the time in which the earlier ones drain."""
    if stage.deferred is not None:
        return stage.deferred
    # Waiting ones hold activations.
    return number + 1 if number and stage.budget == 1 and not stage.shard else 0


def _passes(count: int, in_flight: int, deferred: int, backward: bool) -> Iterator[tuple[Op, int]]:
    ahead = min(in_flight, count) if backward else count
    first_deferred = max(0, count - deferred)
    yield from ((Op.FORWARD, microbatch) for microbatch in range(ahead))
    if backward:
        for microbatch in range(count):
            yield Op.BACKWARD if microbatch < first_deferred else Op.BACKWARD_INPUTS, microbatch
            if microbatch + ahead < count:
                yield Op.FORWARD, microbatch + ahead
