"""What each rank does in a step, as data.

The order is 1F1B (Narayanan et al., PipeDream, SOSP 2019). At the end of a step, backward for
weights waits behind backward for inputs (Qi et al., Zero Bubble Pipeline Parallelism, ICLR 2024).
A rank with several stages keeps each one's order, and chooses among them by what has arrived.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from loftnn.plan import Plan, Stage, homes_of, replicas_of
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
    SEND_CREDIT = auto()  # in the place of a gradient, so that forward passes alone do not pile up
    RECEIVE_CREDIT = auto()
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
    Op.RECEIVE_CREDIT: Op.SEND_CREDIT,
    Op.RECEIVE_TIED_GRADIENT: Op.SEND_TIED_GRADIENT,
}

_FORWARD = {Op.SEND_TIED, Op.RECEIVE_TIED, Op.RECEIVE, Op.FORWARD, Op.SEND}
_SENDS = set(WAITS_FOR.values())
# A rank does these once for all its stages, before or after their passes.
_FOR_ALL_STAGES = {
    Op.SEND_TIED,
    Op.RECEIVE_TIED,
    Op.SEND_TIED_GRADIENT,
    Op.RECEIVE_TIED_GRADIENT,
    Op.REDUCE,
}

_CONTENTS = {
    Op.SEND_TIED: "tied weights",
    Op.SEND: "microbatch {}",
    Op.SEND_GRADIENT: "gradient {}",
    Op.SEND_CREDIT: "credit {}",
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
    """Pairs of stages: (from, to) where values cross, and the homes (owner, user) of ties."""

    crossings: tuple[tuple[int, int], ...] = ()
    ties: tuple[tuple[int, int], ...] = ()


Schedule = dict[int, list[Instruction]]


class Agenda:
    """What is left of a rank's instructions. The executor and the simulator both choose here.

    They take the first of the `choices` that need not wait. So no stage ever holds up another, and
    stages that could not deadlock on ranks of their own cannot on shared ones.
    """

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._phases = deque(
            {stage: deque(own) for stage, own in itertools.groupby(phase, lambda i: i.stage)}
            for _, phase in itertools.groupby(instructions, lambda i: i.op in _FOR_ALL_STAGES)
        )

    def choices(self) -> list[Instruction]:
        """The next instruction of each stage, the most urgent first. It is empty at the end."""
        found = [left[0] for left in self._phases[0].values()] if self._phases else []
        return sorted(found, key=_patience) if len(found) > 1 else found

    def remove(self, choice: Instruction) -> None:
        stages = self._phases[0]
        stages[choice.stage].popleft()
        if not stages[choice.stage]:
            del stages[choice.stage]
            if not stages:
                self._phases.popleft()


def _patience(instruction: Instruction) -> tuple[int, ...]:
    """Sends come first, then the oldest microbatch, and last what no other rank waits for."""
    op, stage = instruction.op, instruction.stage
    ends_here = stage == 0 and op in (Op.RECEIVE_GRADIENT, Op.BACKWARD, Op.BACKWARD_INPUTS)
    return op is Op.BACKWARD_WEIGHTS, ends_here, op not in _SENDS, instruction.microbatch, -stage


def in_flight_for(
    stage_seconds: Sequence[float], hop_seconds: Sequence[float], slack: float = 1.0
) -> list[int]:
    """Enough microbatches for each stage to keep working while one goes to the end and back.

    Both arguments are for one microbatch. A stage's seconds are those of all stages on its ranks,
    and a hop is there and back between neighbouring stages.
    """
    period, count = max(*stage_seconds, 1e-9), len(stage_seconds)
    return [
        1 + math.ceil(slack * (count - 1 - stage + sum(hop_seconds[stage:]) / period))
        for stage in range(count)
    ]


def make_schedule(
    plan: Plan,
    wiring: Wiring,
    pieces: Pieces,
    in_flight: Sequence[int],
    backward: bool = True,
    paced: bool = False,
) -> Schedule:
    """The instructions of each rank, stage by stage, for an `Agenda`.

    `in_flight` is for the stages that do not state theirs. Without `backward` it holds only if
    `paced`.
    """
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

    def passes(stage: int, rank: int) -> Iterator[Instruction]:
        deferred = deferred_microbatches(plan.stages[stage], stage)
        weights_wait = False
        for op, microbatch in _passes(len(pieces), limits[stage], deferred, backward or paced):
            if rows := pieces[microbatch][stage].get(rank):
                before, after = receives[stage, rank, microbatch], sends[stage, rank, microbatch]
                if op is Op.FORWARD:
                    yield from _with_op(Op.RECEIVE, before)
                    yield Instruction(op, microbatch, rows, stage=stage)
                    yield from after
                elif not backward:
                    yield from _with_op(Op.RECEIVE_CREDIT, after)
                    yield from _with_op(Op.SEND_CREDIT, before)
                else:
                    weights_wait |= op is Op.BACKWARD_INPUTS
                    yield from _with_op(Op.RECEIVE_GRADIENT, after)
                    yield Instruction(op, microbatch, rows, stage=stage)
                    yield from _with_op(Op.SEND_GRADIENT, before)
        if plan.stages[stage].shard:
            yield Instruction(Op.RELEASE, stage=stage)
        if weights_wait:
            yield Instruction(Op.BACKWARD_WEIGHTS, stage=stage)

    def instructions(home: int, rank: int) -> Iterator[Instruction]:
        if rank not in replicas[home]:
            yield Instruction(Op.SERVE, stage=home)
            return
        yield from sends[home, rank, -1]
        yield from _with_op(Op.RECEIVE_TIED, receives[home, rank, -1])
        for stage in at_home[home]:
            yield from passes(stage, rank)
        if backward:
            yield from _with_op(Op.SEND_TIED_GRADIENT, receives[home, rank, -1])
            yield from _with_op(Op.RECEIVE_TIED_GRADIENT, sends[home, rank, -1])
            if len(replicas[home]) > 1:
                yield Instruction(Op.REDUCE, stage=home)

    at_home = defaultdict(list)
    for stage, home in enumerate(homes_of(plan)):
        at_home[home].append(stage)
    return {r: list(instructions(home, r)) for home in at_home for r in plan.stages[home].ranks}


def all_in_flight(plan: Plan) -> bool:
    """Whether every stage may hold all microbatches, so that a gathered loss needs one pass."""
    return all((stage.in_flight or 1) >= plan.num_microbatches for stage in plan.stages)


def halves(instructions: Sequence[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """The instructions that lead up to the outputs, and the rest. Neither part can deadlock."""
    first = [i for i in instructions if i.op in _FORWARD]
    return first, [i for i in instructions if i.op not in _FORWARD]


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
