"""Predicting the time of a step by walking through its schedule."""

import bisect
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loftnn.cluster import OWN_MEDIUM, Array
from loftnn.errors import PlanError
from loftnn.plan import Plan, row_shares, shares_of
from loftnn.planning.cost_model import (
    MESSAGE_SECONDS,
    PIECE_SECONDS,
    CostModel,
    Problem,
    after_backward_seconds,
)
from loftnn.planning.costs import FORWARD, INPUTS, WEIGHTS, between_stages
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.schedule import (
    WAITS_FOR,
    Instruction,
    Op,
    Wiring,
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
        self._stage = {rank: n for n, stage in enumerate(plan.stages) for rank in stage.ranks}
        self._values = between_stages(cost_model.costs.sizes.values, self._first)
        self._ties = between_stages(cost_model.costs.sizes.ties, self._first)
        self._pieces = cut_into_pieces(plan, rows, cost_model.costs.least_rows)
        self._network = cost_model.network.compressing(plan.compressed_links)
        self._sizes = np.diff(cost_model.trainable_bytes[self._first])
        self.routes = [
            cost_model.network.route(list(row_shares(stage)), size, plan.all_reduce)
            for stage, size in zip(plan.stages, self._sizes, strict=True)
        ]
        self._compute_seconds = functools.cache(self._time_pass)
        self._transfer_seconds = functools.cache(self._time_transfer)

    def in_flight(self, slack: float = 1.0) -> list[int]:
        """The microbatches that each stage needs in flight to keep working."""
        pieces = self._pieces[0]
        busy = [
            max(
                self._compute_seconds(rank, len(rows), Op.FORWARD)
                + self._compute_seconds(rank, len(rows), Op.BACKWARD)
                for rank, rows in stage.items()
            )
            for stage in pieces
        ]
        hops = []
        for before, after in itertools.pairwise(pieces):
            (sender, rows), receiver = next(iter(before.items())), next(iter(after))
            count = min(len(rows), len(after[receiver]))
            there = self._transfer_seconds(sender, receiver, count, Op.SEND)
            back = self._transfer_seconds(receiver, sender, count, Op.SEND_GRADIENT)
            hops.append(sum(there or ()) + sum(back or ()))
        return [min(count, len(self._pieces)) for count in in_flight_for(busy, hops, slack)]

    def run(self, in_flight: Sequence[int] | None = None) -> Simulation:
        wiring = Wiring(tuple(self._values), tuple(self._ties))
        schedule = make_schedule(self._plan, wiring, self._pieces, in_flight or self.in_flight())
        spans, transfers = list[Span](), list[Span]()
        # Steps follow each other. One starts when the first stage has its new weights, and the
        # other ranks get theirs in the meantime.
        lead, delays = self._plan.stages[0].ranks[0], self._cost_model.cluster.delay_seconds
        updates = {
            rank: float(size * self._cost_model.optimizer_seconds_per_byte(rank))
            * (share / sum(shares_of(stage)) if stage.shard else 1)
            for stage, size in zip(self._plan.stages, self._sizes, strict=True)
            for rank, share in zip(stage.ranks, shares_of(stage), strict=True)
        }
        clocks = {
            r: max(0.0, float(delays[lead, r]) + updates[r] - updates[lead]) for r in schedule
        }
        places = dict.fromkeys(schedule, 0)
        arrivals: dict[tuple[Op, int, int, int], tuple[float, float]] = {}
        sleepers: set[tuple[Op, int, int, int]] = set()
        link_free: dict[tuple[int, int] | int, float] = defaultdict(float)
        queue = sorted((clock, rank) for rank, clock in clocks.items())
        while queue:
            now, rank = heapq.heappop(queue)
            for instruction in schedule[rank][places[rank] :]:
                op, microbatch, rows, peer, _, _ = instruction
                if op in _PASSES:
                    start, now = now, now + self._compute_seconds(rank, len(rows), op)
                    spans.append(Span(rank, instruction, start, now))
                elif op is Op.BACKWARD_WEIGHTS:
                    start, now = now, now + self._weights_seconds(rank, schedule[rank])
                    spans.append(Span(rank, instruction, start, now))
                elif op in WAITS_FOR:
                    key = (WAITS_FOR[op], microbatch, peer, rank)
                    if self._transfer_seconds(peer, rank, len(rows), key[0]):
                        if key not in arrivals:
                            sleepers.add(key)
                            break
                        now = max(now, arrivals[key][0]) + arrivals[key][1]
                elif peer >= 0 and (transfer := self._transfer_seconds(rank, peer, len(rows), op)):
                    sending, busy, delay, receiving = transfer
                    medium = int(self._cost_model.cluster.media[rank, peer])
                    if medium != OWN_MEDIUM and queue and queue[0][0] < now:
                        heapq.heappush(queue, (now, rank))  # another rank may get there first
                        break
                    link = (rank, peer) if medium == OWN_MEDIUM else medium
                    now += sending
                    start = max(now, link_free[link])
                    link_free[link] = start + busy
                    transfers.append(Span(rank, instruction, start, start + busy))
                    key = (op, microbatch, rank, peer)
                    arrivals[key] = (start + busy + delay, receiving)
                    if key in sleepers:
                        heapq.heappush(queue, (max(clocks[peer], arrivals[key][0]), peer))
                places[rank] += 1
            clocks[rank] = now
        if any(places[rank] < len(schedule[rank]) for rank in schedule):
            raise PlanError("The schedule deadlocks. This is a fault in LoftNN; please report it.")
        self._add_sums(clocks, spans)
        done = float(max(clock + delays[rank, lead] for rank, clock in clocks.items()))
        spans += [Span(r, Instruction(Op.UPDATE), done, done + updates[r]) for r in schedule]
        return Simulation(done + updates[lead], spans, transfers)

    def _add_sums(self, clocks: dict[int, float], spans: list[Span]) -> None:
        cost_model = self._cost_model
        last = {span.rank: span.seconds for span in spans}
        for stage, route, size in zip(self._plan.stages, self.routes, self._sizes, strict=True):
            if len(row_shares(stage)) > 1:
                slowest = max(stage.ranks, key=clocks.__getitem__)
                cost, overlap = self._network.sum_cost(route), np.asarray(last.get(slowest, 0.0))
                work = cost_model.summing_seconds_per_byte(slowest, cost)
                end = clocks[slowest] + float(after_backward_seconds(cost, work, size, overlap))
                spans += [Span(r, Instruction(Op.REDUCE), clocks[r], end) for r in stage.ranks]
                clocks.update(dict.fromkeys(stage.ranks, end))

    def _totals(self, rank: int, rows: int) -> Array:
        if (stage := self._plan.stages[self._stage[rank]]).shard:
            return sharded_seconds(self._cost_model, stage.ranks, shares_of(stage), rows)
        return self._cost_model.seconds(rank, rows)

    def _weights_seconds(self, rank: int, instructions: Sequence[Instruction]) -> float:
        """The time for the deferred weight gradients. Pieces are joined where that is quicker."""
        rows = [len(i.rows) for i in instructions if i.op is Op.BACKWARD_INPUTS]
        blocks = slice(*self._first[self._stage[rank] : self._stage[rank] + 2])
        one, together = (
            np.diff(self._totals(rank, n)[WEIGHTS])[blocks] for n in (rows[0], sum(rows))
        )
        return float(np.minimum(one * sum(rows) / rows[0], together).sum())

    def _time_pass(self, rank: int, rows: int, op: Op) -> float:
        totals, stage = self._totals(rank, rows), self._stage[rank]
        first, end = self._first[stage : stage + 2]
        seconds = sum(totals[n, end] - totals[n, first] for n in _PASSES[op])
        if INPUTS in _PASSES[op]:
            budget = self._plan.stages[stage].budget
            recomputed_end = self._cost_model.memory.segments.recomputed_end(first, end, budget)
            seconds += totals[FORWARD, recomputed_end] - totals[FORWARD, first]
        if op is Op.FORWARD:
            seconds += PIECE_SECONDS / self._cost_model.capacities[rank].speed
        return float(seconds)

    def _time_transfer(self, sender: int, receiver: int, rows: int, op: Op) -> _Transfer | None:
        """The times of the message that a sending instruction makes, or None if it makes none."""
        cost_model, link = self._cost_model, (sender, receiver)
        back = op in (Op.SEND_GRADIENT, Op.SEND_TIED_GRADIENT)
        table = self._values if op in (Op.SEND, Op.SEND_GRADIENT) else self._ties
        pair = (self._stage[sender], self._stage[receiver])
        if (sizes := table.get(pair[::-1] if back else pair)) is None:
            return None
        # A frozen tied parameter is sent once, and not in each step.
        per_row, fixed = sizes[int(back or op is Op.SEND_TIED)]
        size = float(per_row * rows + fixed)
        if back and not size:
            return None
        lossy = table is self._values and self._network.compressed[link]
        rate = float(cost_model.cluster.bytes_per_second[link])
        on_wire = size * (cost_model.costs.compressed_ratio if lossy else 1)
        sending, receiving = (
            MESSAGE_SECONDS / cost_model.capacities[rank].speed
            + size * cost_model.handling_seconds_per_byte(rank, lossy)
            + on_wire * cost_model.packet_seconds_per_byte(rank, rate)
            for rank in link
        )
        busy = size / (float(self._network.rates[link]) if lossy else rate)
        return _Transfer(sending, busy, float(cost_model.cluster.delay_seconds[link]), receiving)
