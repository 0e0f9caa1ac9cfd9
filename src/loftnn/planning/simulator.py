"""Predicting the time of a step by walking through its schedule."""

import bisect
import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loftnn.cluster import OWN_MEDIUM, Array
from loftnn.errors import PlanError
from loftnn.plan import Plan, homes_of, row_shares, shares_of
from loftnn.planning.cost_model import (
    MESSAGE_SECONDS,
    PIECE_SECONDS,
    ZEROS_SECONDS_PER_BYTE,
    CostModel,
    Problem,
    after_backward_seconds,
)
from loftnn.planning.costs import FORWARD, INPUTS, WEIGHTS, between_stages, stage_of_each
from loftnn.planning.network import CODED
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.schedule import (
    WAITS_FOR,
    Agenda,
    Instruction,
    Op,
    Schedule,
    Wiring,
    all_in_flight,
    halves,
    in_flight_for,
    make_schedule,
)
from loftnn.planning.sharding import sharded_seconds

_PASSES = {
    Op.FORWARD: [FORWARD],
    Op.BACKWARD: [INPUTS, WEIGHTS],
    Op.BACKWARD_INPUTS: [INPUTS],
}


class Span(NamedTuple):
    """The time in which a rank carries out an instruction."""

    rank: int
    instruction: Instruction
    start_seconds: float
    end_seconds: float

    @property
    def seconds(self) -> float:
        return self.end_seconds - self.start_seconds


class _Transfer(NamedTuple):
    """The seconds that one message takes at each point of its way."""

    sending: float
    on_link: float
    delay: float
    receiving: float


class _Message(NamedTuple):
    """One message of a step, under the same name at both of its ends."""

    op: Op  # that sends it
    sender: int
    receiver: int
    source: int  # the sender's stage
    sink: int
    rows: int
    microbatch: int

    @classmethod
    def of(cls, rank: int, transfer: Instruction) -> "_Message":
        op, microbatch, rows, peer, stage, other = transfer
        if op in WAITS_FOR:
            return cls(WAITS_FOR[op], peer, rank, other, stage, len(rows), microbatch)
        return cls(op, rank, peer, stage, other, len(rows), microbatch)


@dataclass(frozen=True)
class Simulation:
    """The predicted course of one step."""

    step_seconds: float
    spans: list[Span]  # of computing and reducing
    transfers: list[Span]  # by sender, while the link is busy


def first_blocks(plan: Plan, cost_model: CostModel) -> list[int]:
    """The first block of each stage, followed by the number of blocks."""
    starts = (bisect.bisect_left(cost_model.costs.starts, int(s.start)) for s in plan.stages)
    return [*starts, cost_model.blocks]


def simulated_seconds(plan: Plan, problem: Problem) -> float:
    return Simulator(plan, problem.cost_model, problem.rows).run().step_seconds


class Simulator:
    """One training step of `plan`, whose stages start at layer numbers, on a batch of `rows`."""

    def __init__(self, plan: Plan, cost_model: CostModel, rows: int) -> None:
        self._plan, self._cost_model = plan, cost_model
        self._first = first_blocks(plan, cost_model)
        self._homes, stage_of = homes_of(plan), stage_of_each(self._first)
        self._values = between_stages(cost_model.costs.sizes.values, stage_of)
        self._nonzero = between_stages(cost_model.nonzero_values, stage_of)
        self._ties = between_stages(cost_model.costs.sizes.ties, [self._homes[n] for n in stage_of])
        self._pieces = cut_into_pieces(plan, rows, cost_model.costs.least_rows)
        self._network, self._sums = (
            network.using(plan.coded_links, plan.compressed_links)
            for network in (cost_model.network, cost_model.sums)
        )
        sizes = np.bincount(self._homes, np.diff(cost_model.trainable_bytes[self._first]))
        self._sizes = {home: sizes[home] for home in self._homes}  # of trainable parameters
        self.routes = {
            home: cost_model.sums.route([*row_shares(plan.stages[home])], size, plan.all_reduce)
            for home, size in self._sizes.items()
        }
        self._compute_seconds = functools.cache(self._time_pass)
        self._transfer_seconds = functools.cache(self._time_transfer)

    def in_flight(self, slack: float = 1.0) -> list[int]:
        """The microbatches that each stage needs in flight to keep working."""
        pieces, busy = self._pieces[0], defaultdict[int, float](float)
        for stage, by_rank in enumerate(pieces):
            for (rank, rows), op in itertools.product(by_rank.items(), (Op.FORWARD, Op.BACKWARD)):
                busy[rank] += self._compute_seconds(stage, rank, len(rows), op)
        hops = []
        for stage, (before, after) in enumerate(itertools.pairwise(pieces)):
            (sender, rows), receiver = next(iter(before.items())), next(iter(after))
            n = min(len(rows), len(after[receiver]))
            there = self._transfer_seconds(Op.SEND, sender, receiver, stage, stage + 1, n)
            back = self._transfer_seconds(Op.SEND_GRADIENT, receiver, sender, stage + 1, stage, n)
            hops.append(sum(there or ()) + sum(back or ()))
        seconds = [max(map(busy.__getitem__, by_rank)) for by_rank in pieces]
        return [min(count, len(self._pieces)) for count in in_flight_for(seconds, hops, slack)]

    def run(self, in_flight: Sequence[int] | None = None) -> Simulation:
        wiring = Wiring(tuple(self._values), tuple(self._ties))
        schedule = make_schedule(self._plan, wiring, self._pieces, in_flight or self.in_flight())
        # Steps follow each other. One starts when the first stage has its new weights, and the
        # other ranks get theirs in the meantime.
        lead, delays = self._plan.stages[0].ranks[0], self._cost_model.cluster.delay_seconds
        updates = {
            rank: float(size * self._cost_model.optimizer_seconds_per_byte(rank))
            * (share / sum(shares_of(stage)) if stage.shard else 1)
            for home, size in self._sizes.items()
            for stage in [self._plan.stages[home]]
            for rank, share in zip(stage.ranks, shares_of(stage), strict=True)
        }
        clocks = {
            r: max(0.0, float(delays[lead, r]) + updates[r] - updates[lead]) for r in schedule
        }
        spans, transfers, last = list[Span](), list[Span](), self._pieces[0][-1]
        if self._cost_model.costs.restrictions.coupled and (self._pieces[1:] or len(last) > 1):
            if all_in_flight(self._plan):
                forward = {rank: halves(own)[0] for rank, own in schedule.items()}
                schedule = {rank: halves(own)[1] for rank, own in schedule.items()}
            else:
                forward = make_schedule(self._plan, wiring, self._pieces, self.in_flight(), False)
            spans, transfers = self._walk(forward, clocks)
            self._add_gathering(clocks)
        for found, more in zip((spans, transfers), self._walk(schedule, clocks), strict=True):
            found += more
        self._add_sums(clocks, spans)
        done = float(max(clock + delays[rank, lead] for rank, clock in clocks.items()))
        spans += [Span(r, Instruction(Op.UPDATE), done, done + updates[r]) for r in schedule]
        return Simulation(done + updates[lead], spans, transfers)

    def _walk(self, schedule: Schedule, clocks: dict[int, float]) -> tuple[list[Span], list[Span]]:
        """Moves each rank's clock to its last instruction. Gives the passes and the transfers."""
        spans, transfers = list[Span](), list[Span]()
        agendas = {rank: Agenda(instructions) for rank, instructions in schedule.items()}
        arrivals: dict[_Message, float] = {}
        awaited: set[_Message] = set()
        link_free: dict[tuple[int, int] | int, float] = defaultdict(float)
        queue = sorted((clock, rank) for rank, clock in clocks.items())

        def ready_at(rank: int, choice: Instruction) -> float:
            if choice.op in WAITS_FOR:
                message = _Message.of(rank, choice)
                if self._transfer_seconds(*message[:-1]):
                    awaited.add(message)
                    return arrivals.get(message, math.inf)
            return 0.0

        while queue:
            now, rank = heapq.heappop(queue)
            now = max(now, clocks[rank])
            while choices := agendas[rank].choices():
                times = [max(now, ready_at(rank, choice)) for choice in choices]
                if (now := min(times)) == math.inf:
                    break
                instruction = choices[times.index(now)]
                op, _, rows, peer, stage, _ = instruction
                sends = peer not in (-1, rank) and op not in WAITS_FOR
                medium = int(self._cost_model.cluster.media[rank, peer]) if sends else OWN_MEDIUM
                if (len(choices) > 1 or medium != OWN_MEDIUM) and queue and queue[0][0] < now:
                    # Another rank may yet send something more urgent, or take the link first.
                    heapq.heappush(queue, (now, rank))
                    break
                if op in _PASSES:
                    start, now = now, now + self._compute_seconds(stage, rank, len(rows), op)
                    spans.append(Span(rank, instruction, start, now))
                elif op is Op.BACKWARD_WEIGHTS:
                    start, now = now, now + self._weights_seconds(stage, rank, schedule[rank])
                    spans.append(Span(rank, instruction, start, now))
                elif peer >= 0:
                    message = _Message.of(rank, instruction)
                    transfer = self._transfer_seconds(*message[:-1])
                    if transfer and op in WAITS_FOR:
                        now += transfer.receiving
                    elif transfer:
                        link = (rank, peer) if medium == OWN_MEDIUM else medium
                        now += transfer.sending
                        start = max(now, link_free[link])
                        end = link_free[link] = start + transfer.on_link
                        arrivals[message] = end + transfer.delay
                        if sends:
                            transfers.append(Span(rank, instruction, start, end))
                            if message in awaited:
                                heapq.heappush(queue, (arrivals[message], peer))
                agendas[rank].remove(instruction)
                clocks[rank] = now
        if any(agenda.choices() for agenda in agendas.values()):
            raise PlanError("The schedule deadlocks. This is a fault in LoftNN; please report it.")
        return spans, transfers

    def _add_gathering(self, clocks: dict[int, float]) -> None:
        """Brings the outputs to the first rank of the last stage, and their gradients back."""
        cluster, sizes = self._cost_model.cluster, self._cost_model.costs.sizes
        lead, *others = row_shares(self._plan.stages[-1])
        if not all_in_flight(self._plan):  # the first pass is a call of its own
            end = max(clock + cluster.delay_seconds[rank, lead] for rank, clock in clocks.items())
            clocks.update(dict.fromkeys(clocks, float(end)))

        def seconds(rank: int, *link: int) -> float:
            rows = sum(len(stages[-1].get(rank, ())) for stages in self._pieces)
            size = rows * sizes.output_per_row
            return float(size / cluster.bytes_per_second[link] + cluster.delay_seconds[link])

        clocks[lead] = max([clocks[lead], *(clocks[r] + seconds(r, r, lead) for r in others)])
        clocks.update({rank: clocks[lead] + seconds(rank, lead, rank) for rank in others})

    def _add_sums(self, clocks: dict[int, float], spans: list[Span]) -> None:
        cost_model = self._cost_model
        last = {span.rank: span.seconds for span in spans}
        for home, route in self.routes.items():
            stage, size = self._plan.stages[home], self._sizes[home]
            if len(row_shares(stage)) > 1:
                slowest = max(stage.ranks, key=clocks.__getitem__)
                cost, overlap = self._sums.sum_cost(route), np.asarray(last.get(slowest, 0.0))
                work = cost_model.summing_seconds_per_byte(slowest, cost)
                end = clocks[slowest] + float(after_backward_seconds(cost, work, size, overlap))
                summing = Instruction(Op.REDUCE, stage=home)
                spans += [Span(rank, summing, clocks[rank], end) for rank in stage.ranks]
                clocks.update(dict.fromkeys(stage.ranks, end))

    def _totals(self, number: int, rank: int, rows: int) -> Array:
        if (stage := self._plan.stages[number]).shard:
            return sharded_seconds(self._cost_model, stage.ranks, shares_of(stage), rows)
        return self._cost_model.seconds(rank, rows)

    def _weights_seconds(self, stage: int, rank: int, instructions: Sequence[Instruction]) -> float:
        """The time for the deferred weight gradients. Pieces are joined where that is quicker."""
        rows = [
            len(i.rows) for i in instructions if i.op is Op.BACKWARD_INPUTS and i.stage == stage
        ]
        blocks = slice(*self._first[stage : stage + 2])
        one, together = (
            np.diff(self._totals(stage, rank, n)[WEIGHTS])[blocks] for n in (rows[0], sum(rows))
        )
        return float(np.minimum(one * sum(rows) / rows[0], together).sum())

    def _time_pass(self, stage: int, rank: int, rows: int, op: Op) -> float:
        totals = self._totals(stage, rank, rows)
        first, end = self._first[stage : stage + 2]
        seconds = sum(totals[n, end] - totals[n, first] for n in _PASSES[op])
        if INPUTS in _PASSES[op]:
            budget = self._plan.stages[stage].budget
            recomputed_end = self._cost_model.memory.segments.recomputed_end(first, end, budget)
            seconds += totals[FORWARD, recomputed_end] - totals[FORWARD, first]
        if op is Op.FORWARD:
            seconds += PIECE_SECONDS / self._cost_model.capacities[rank].speed
        return float(seconds)

    def _time_transfer(
        self, op: Op, sender: int, receiver: int, source: int, sink: int, rows: int
    ) -> _Transfer | None:
        """The times of the message that a sending instruction makes, or None if it makes none."""
        cost_model, link = self._cost_model, (sender, receiver)
        back = op in (Op.SEND_GRADIENT, Op.SEND_TIED_GRADIENT)
        table = self._values if op in (Op.SEND, Op.SEND_GRADIENT) else self._ties
        if (sizes := table.get(ends := (sink, source) if back else (source, sink))) is None:
            return None
        # A frozen tied parameter is sent once, and not in each step.
        per_row, fixed = sizes[int(back or op is Op.SEND_TIED)]
        size = float(per_row * rows + fixed)
        if back and not size:
            return None
        if sender == receiver:
            return _Transfer(size * cost_model.handling_seconds_per_byte(sender, 0), 0, 0, 0)
        mode, whole = int(self._network.modes[link]), size
        if table is self._ties:
            mode &= CODED
        elif self._network.drops_zeros(*link):
            size = float(self._nonzero[ends][int(back)] @ (rows, 1))
        rate = float(cost_model.cluster.bytes_per_second[link])
        on_wire = size * float(self._network.codings.ratios[mode])
        sending, receiving = (
            (MESSAGE_SECONDS + (size < whole) * whole * ZEROS_SECONDS_PER_BYTE)
            / cost_model.capacities[rank].speed
            + size * cost_model.handling_seconds_per_byte(rank, mode)
            + on_wire * cost_model.packet_seconds_per_byte(rank, rate)
            for rank in link
        )
        delay = float(cost_model.cluster.delay_seconds[link])
        return _Transfer(sending, on_wire / rate, delay, receiving)
