"""AMBP, the activation memory budget planner.

For a plan's cuts and shares it finds each stage's number in flight, and the least recomputation
with which that number fits the stage's tightest rank. The simulator weighs one against the other.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from loftnn.plan import Plan, Stage
from loftnn.planning.memory import Load
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.prices import Problem
from loftnn.planning.schedule import deferred_microbatches
from loftnn.planning.simulator import Simulator, first_blocks

SLACKS = (1.0, 1.5, 2.0, 3.0)  # times the number in flight that covers the links in theory


class Fitting:
    """Of a plan whose stages start at layer numbers."""

    def __init__(self, plan: Plan, problem: Problem) -> None:
        self._plan, self._problem, self._prices = plan, problem, problem.prices
        self._blocks = list(itertools.pairwise(first_blocks(plan, problem.prices)))
        self._memory = [problem.prices.memory.stages(*pair) for pair in self._blocks]
        pieces = cut_into_pieces(plan, problem.rows, problem.prices.costs.least_rows)
        self._microbatches = len(pieces)
        # The first and the last microbatch have the two sizes that there are.
        self._rows = {
            rank: max(len(stages[number].get(rank, ())) for stages in (pieces[0], pieces[-1]))
            for number, stage in enumerate(plan.stages)
            for rank in stage.ranks
        }

    def best(self, slacks: Sequence[float] = SLACKS) -> Plan | None:
        """With its predictions. Among times within 1%, the one with the fewest in flight."""
        simulator, count = (
            Simulator(self._plan, self._prices, self._problem.rows),
            len(self._blocks),
        )
        wishes = [simulator.in_flight(slack) for slack in slacks]
        options = [self._fitted(wish, self._problem.options.use_ambp) for wish in wishes]
        if any(
            plan and stage.budget < 1 for plan in options for stage in (plan or self._plan).stages
        ):
            depths = [min(count - number, self._microbatches) for number in range(count)]
            options += [self._fitted(depths, True), self._fitted(wishes[0], False)]
        seconds = {
            plan: Simulator(plan, self._prices, self._problem.rows).run().step_seconds
            for plan in dict.fromkeys(options)
            if plan
        }
        if not seconds:
            return None
        near = [plan for plan in seconds if seconds[plan] <= 1.01 * min(seconds.values())]
        chosen = min(near, key=lambda plan: sum(stage.in_flight or 0 for stage in plan.stages))
        return replace(chosen, predicted_step_seconds=seconds[chosen])

    def peak_bytes(self) -> dict[int, int]:
        """Of every rank while it trains, under the plan's own budgets and numbers in flight."""
        memory, capacities = self._prices.memory, self._prices.capacities
        peaks = {rank: capacity.base_bytes for rank, capacity in enumerate(capacities)}
        for number, (stage, (first, end)) in enumerate(
            zip(self._plan.stages, self._blocks, strict=True)
        ):
            held = max(stage.in_flight or 1, deferred_microbatches(stage, number))
            again = memory.segments.recomputed_end(first, end, stage.budget)
            loads = {rank: self._load(stage, rank, held) for rank in stage.ranks}
            sizes = {
                load: float(self._memory[number].peak_bytes(load, again))
                for load in set(loads.values())
            }
            for rank, load in loads.items():
                peaks[rank] += sizes[load]
        return {rank: int(peak) for rank, peak in peaks.items()}

    def _fitted(self, wish: Sequence[int], recompute: bool) -> Plan | None:
        stages, most = [], self._microbatches
        for number, stage in enumerate(self._plan.stages):
            budgets = (
                (n, self._budget(number, n, recompute))
                for n in range(min(most, wish[number]), 0, -1)
            )
            most, budget = next(((n, b) for n, b in budgets if b is not None), (0, 0.0))
            if not most:
                return None
            deferred = deferred_microbatches(Stage(0, [0], budget=budget), number)
            while deferred > most and self._budget(number, deferred, False) is None:
                deferred -= 1
            stages.append(replace(stage, budget=budget, in_flight=most, deferred=deferred))
        return Plan(stages, self._plan.num_microbatches)

    def _budget(self, number: int, held: int, recompute: bool) -> float | None:
        stage, (first, end), memory = (
            self._plan.stages[number],
            self._blocks[number],
            self._prices.memory,
        )
        tightest: dict[Load, float] = {}
        for rank in stage.ranks:
            load, room = self._load(stage, rank, held), self._prices.capacities[rank].room_bytes
            tightest[load] = min(room, tightest.get(load, room))
        needs = [
            self._memory[number].least_recomputation(*entry, recompute)
            for entry in tightest.items()
        ]
        again = max(int(block) for block, _ in needs)
        if any(
            self._memory[number].peak_bytes(load, again) > room for load, room in tightest.items()
        ):
            return None
        return memory.segments.budget(first, again, end)

    def _load(self, stage: Stage, rank: int, held: int) -> Load:
        rows, on_gpu = self._rows[rank], self._prices.capacities[rank].on_gpu
        outputs = rows * self._microbatches * self._problem.own_loop
        return Load(rows, min(held, self._microbatches), len(stage.ranks) > 1, on_gpu, outputs)
