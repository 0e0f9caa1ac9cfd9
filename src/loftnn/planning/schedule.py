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

from loftnn.plan import Plan, Stage, replicas_of
from loftnn.planning.pieces import Pieces, overlaps


class Op(Enum):
    """What an instruction does."""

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
    SEND_TIED_GRADIENT = auto()  # send the gradients of another stage's tensors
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


_CONTENTS = {
    Op.SEND_TIED: "tied weights",
    Op.SEND: "microbatch {}",
    Op.SEND_GRADIENT: "gradient {}",
    Op.SEND_TIED_GRADIENT: "tied gradients",
}


class Instruction(NamedTuple):
    """One thing that a rank does for `stage`. A transfer also names the other end."""

    op: Op
    microbatch: int = -1
    rows: range = range(0)
    peer: int = -1
    stage: int = -1
    peer_stage: int = -1

    @property
    def tag(self) -> str:
        """The name of a transfer's message, which is the same at both of its ends."""
        ends = (self.stage, self.peer_stage)
        source, sink = ends[::-1] if self.op in WAITS_FOR else ends
        contents = _CONTENTS[WAITS_FOR.get(self.op, self.op)].format(self.microbatch)
        return f"{contents} from stage {source} to {sink}"


@dataclass(frozen=True)
class Wiring:
    """Pairs of stages: (from, to) where values cross, and (owner, user) of tied tensors."""

    crossings: tuple[tuple[int, int], ...] = ()
    ties: tuple[tuple[int, int], ...] = ()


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
    """The instructions of each rank. `in_flight` is for the stages that do not state theirs."""
    wanted = (s.in_flight or default for s, default in zip(plan.stages, in_flight, strict=True))
    # A stage that waited for more microbatches than the one before it lets out would deadlock.
    limits = list(itertools.accumulate(wanted, min))
    # The transfers of each (stage, rank, microbatch), in forward. Tied tensors have no microbatch.
    receives: dict[tuple[int, int, int], list[Instruction]] = defaultdict(list)
    sends: dict[tuple[int, int, int], list[Instruction]] = defaultdict(list)

    def connect(send: Instruction, sender: int) -> None:
        op, microbatch, rows, receiver, source, sink = send
        sends[source, sender, microbatch].append(send)
        receive = Instruction(op, microbatch, rows, sender, sink, source)
        receives[sink, receiver, microbatch].append(receive)

    for microbatch, stages in enumerate(pieces):
        for source, sink in sorted(wiring.crossings):
            for sender, receiver, rows in overlaps(stages[source], stages[sink]):
                connect(Instruction(Op.SEND, microbatch, rows, receiver, source, sink), sender)
    replicas = replicas_of(plan)
    for owner, user in wiring.ties:
        for sender, receiver in zip(itertools.cycle(replicas[owner]), replicas[user]):
            connect(Instruction(Op.SEND_TIED, peer=receiver, stage=owner, peer_stage=user), sender)

    def instructions(stage: int, rank: int) -> Iterator[Instruction]:
        if rank not in replicas[stage]:
            yield Instruction(Op.SERVE, stage=stage)
            return
        deferred = deferred_microbatches(plan.stages[stage], stage)
        yield from sends[stage, rank, -1]
        yield from _with_op(Op.RECEIVE_TIED, receives[stage, rank, -1])
        weights_wait = False
        for op, microbatch in _passes(len(pieces), limits[stage], deferred, backward):
            if rows := pieces[microbatch][stage].get(rank):
                before, after = receives[stage, rank, microbatch], sends[stage, rank, microbatch]
                if op is Op.FORWARD:
                    yield from _with_op(Op.RECEIVE, before)
                    yield Instruction(op, microbatch, rows, stage=stage)
                    yield from after
                else:
                    weights_wait |= op is Op.BACKWARD_INPUTS
                    yield from _with_op(Op.RECEIVE_GRADIENT, after)
                    yield Instruction(op, microbatch, rows, stage=stage)
                    yield from _with_op(Op.SEND_GRADIENT, before)
        if plan.stages[stage].shard:
            yield Instruction(Op.RELEASE, stage=stage)
        if weights_wait:
            yield Instruction(Op.BACKWARD_WEIGHTS, stage=stage)
        if backward:
            yield from _with_op(Op.SEND_TIED_GRADIENT, receives[stage, rank, -1])
            yield from _with_op(Op.RECEIVE_TIED_GRADIENT, sends[stage, rank, -1])
            if len(replicas[stage]) > 1:
                yield Instruction(Op.REDUCE, stage=stage)

    return {
        rank: list(instructions(number, rank))
        for number, stage in enumerate(plan.stages)
        for rank in stage.ranks
    }


def _with_op(op: Op, transfers: Sequence[Instruction]) -> list[Instruction]:
    return [Instruction(op, *transfer[1:]) for transfer in transfers]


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
