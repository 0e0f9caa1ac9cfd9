"""Pricing a plan by walking through its schedule."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loftnn.cluster import OWN_MEDIUM
from loftnn.errors import PlanError
from loftnn.plan import Plan
from loftnn.planning.costs import FORWARD, INPUTS, WEIGHTS, between_stages
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.prices import COPY_SECONDS_PER_BYTE, PIECE_SECONDS, Prices
from loftnn.planning.schedule import (
    WAITS_FOR,
    Instruction,
    Op,
    Wiring,
    in_flight_for,
    make_schedule,
)

_PASSES = {
    Op.FORWARD: [FORWARD],
    Op.BACKWARD: [INPUTS, WEIGHTS],
    Op.BACKWARD_INPUTS: [INPUTS],
    Op.BACKWARD_WEIGHTS: [WEIGHTS],
}


class Span(NamedTuple):
    rank: int
    instruction: Instruction
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class Simulation:
    step_seconds: float
    spans: list[Span]  # of computing and reducing
    transfers: list[Span]  # by sender, while the link is busy


def first_blocks(plan: Plan, prices: Prices) -> list[int]:
    """Of each stage, and then the number of blocks."""
    starts = [bisect.bisect_left(prices.costs.starts, int(stage.start)) for stage in plan.stages]
    return [*starts, prices.blocks]


class Simulator:
    """One training step of `plan`, whose stages start at layer numbers, on a batch of `rows`."""

    def __init__(self, plan: Plan, prices: Prices, rows: int) -> None:
        self._plan, self._prices = plan, prices
        self._first = first_blocks(plan, prices)
        self._recomputed_ends = [
            prices.memory.segments.recomputed_end(first, end, stage.budget)
            for stage, (first, end) in zip(
                plan.stages, itertools.pairwise(self._first), strict=True
            )
        ]
        self._stage = {rank: n for n, stage in enumerate(plan.stages) for rank in stage.ranks}
        self._values = between_stages(prices.costs.sizes.values, self._first)
        self._ties = between_stages(prices.costs.sizes.ties, self._first)
        self._pieces = cut_into_pieces(plan, rows, prices.costs.least_rows)
        self._compute: dict[tuple[int, int, Op], float] = {}
        self._transfer: dict[tuple[int, int, int, Op], tuple[float, float, float] | None] = {}

    def in_flight(self, slack: float = 1.0) -> list[int]:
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
        clocks = dict.fromkeys(schedule, 0.0)
        places = dict.fromkeys(schedule, 0)
        arrivals: dict[tuple[Op, int, int, int], tuple[float, float]] = {}
        sleepers: set[tuple[Op, int, int, int]] = set()
        link_free: dict[tuple[int, int] | int, float] = defaultdict(float)
        queue = [(0.0, rank) for rank in sorted(schedule)]
        while queue:
            now, rank = heapq.heappop(queue)
            for instruction in schedule[rank][places[rank] :]:
                op, microbatch, rows, peer = instruction
                if op in _PASSES:
                    start, now = now, now + self._compute_seconds(rank, len(rows), op)
                    spans.append(Span(rank, instruction, start, now))
                elif op in WAITS_FOR:
                    key = (WAITS_FOR[op], microbatch, peer, rank)
                    if self._transfer_seconds(peer, rank, len(rows), key[0]):
                        if key not in arrivals:
                            sleepers.add(key)
                            break
                        now = max(now, arrivals[key][0]) + arrivals[key][1]
                elif op is not Op.REDUCE and (
                    transfer := self._transfer_seconds(rank, peer, len(rows), op)
                ):
                    copying, busy, delay = transfer
                    medium = int(self._prices.cluster.media[rank, peer])
                    if medium != OWN_MEDIUM and queue and queue[0][0] < now:
                        heapq.heappush(queue, (now, rank))  # another rank may get there first
                        break
                    link = (rank, peer) if medium == OWN_MEDIUM else medium
                    now += copying
                    start = max(now, link_free[link])
                    link_free[link] = start + busy
                    transfers.append(Span(rank, instruction, start, start + busy))
                    key = (op, microbatch, rank, peer)
                    arrivals[key] = (start + busy + delay, copying)
                    if key in sleepers:
                        heapq.heappush(queue, (max(clocks[peer], arrivals[key][0]), peer))
                places[rank] += 1
            clocks[rank] = now
        if any(places[rank] < len(schedule[rank]) for rank in schedule):
            raise PlanError("The schedule deadlocks. This is a fault in LoftNN; please report it.")
        return Simulation(self._finish(clocks, spans), spans, transfers)

    def _finish(self, clocks: dict[int, float], spans: list[Span]) -> float:
        """Adds the sums over replicas, the exchange that ends the step, and the optimizer."""
        prices = self._prices
        last = {span.rank: span.end_seconds - span.start_seconds for span in spans}
        done = optimizer = 0.0
        for number, stage in enumerate(self._plan.stages):
            size = np.diff(prices.trainable_bytes[self._first[number : number + 2]])[0]
            slowest = max(stage.ranks, key=clocks.__getitem__)
            end = clocks[slowest]
            if len(stage.ranks) > 1:
                overlap = np.asarray(last.get(slowest, 0.0))
                end += float(prices.after_backward_seconds(prices.ring(stage.ranks), size, overlap))
                spans += [Span(r, Instruction(Op.REDUCE), clocks[r], end) for r in stage.ranks]
            done = max(done, end)
            optimizer = max(
                optimizer, size * max(map(prices.optimizer_seconds_per_byte, stage.ranks))
            )
        used = list(clocks)
        return float(done + prices.cluster.delay_seconds[np.ix_(used, used)].max() + optimizer)

    def _compute_seconds(self, rank: int, rows: int, op: Op) -> float:
        if (rank, rows, op) not in self._compute:
            totals, stage = self._prices.seconds(rank, rows), self._stage[rank]
            first, end = self._first[stage : stage + 2]
            seconds = sum(totals[n, end] - totals[n, first] for n in _PASSES[op])
            if INPUTS in _PASSES[op]:
                seconds += totals[FORWARD, self._recomputed_ends[stage]] - totals[FORWARD, first]
            if op is Op.FORWARD:
                seconds += PIECE_SECONDS / self._prices.capacities[rank].speed
            self._compute[rank, rows, op] = float(seconds)
        return self._compute[rank, rows, op]

    def _transfer_seconds(
        self, sender: int, receiver: int, rows: int, op: Op
    ) -> tuple[float, float, float] | None:
        """Each end's copying, the link's busy time and its delay. None if nothing is sent."""
        key = (sender, receiver, rows, op)
        if key not in self._transfer:
            back = op in (Op.SEND_GRADIENT, Op.REPAY)
            table = self._values if op in (Op.SEND, Op.SEND_GRADIENT) else self._ties
            pair = (self._stage[sender], self._stage[receiver])
            self._transfer[key] = None
            if (sizes := table.get(pair[::-1] if back else pair)) is not None:
                # A frozen tied parameter is sent once, and not in each step.
                per_row, fixed = sizes[int(back or op is Op.LEND)]
                size, cluster = float(per_row * rows + fixed), self._prices.cluster
                if size or not back:
                    self._transfer[key] = (
                        size * COPY_SECONDS_PER_BYTE,
                        size / float(cluster.bytes_per_second[sender, receiver]),
                        float(cluster.delay_seconds[sender, receiver]),
                    )
        return self._transfer[key]
