"""AMBP, the activation memory budget planner.

For a plan's cuts and shares it finds each stage's number of microbatches in flight, and the least
recomputation with which that number fits the stage's tightest rank. The simulator weighs one
against the other.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from loftnn.plan import Plan, Stage, homes_of, row_shares, shares_of
from loftnn.planning.cost_model import Problem
from loftnn.planning.costs import stage_of_each
from loftnn.planning.memory import Load, StageMemory, tied_bytes
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.schedule import deferred_microbatches
from loftnn.planning.simulator import Simulator, first_blocks, simulated_seconds

# Factors on the number in flight that covers the links in theory. The first allows for jitter.
SLACKS = (1.5, 1.0, 2.0, 3.0)
_SETUP_PIECES = 10  # a simulation takes as long to start as for this many pieces
_HELD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_LEAST_GAIN = 1.003  # the least speed-up for which a stage holds more microbatches
_FAR = 1.07  # behind a similar plan, for which other numbers would not make up


class MemoryFitter:
    """Chooses each stage's `budget`, `in_flight` and `deferred` so that a plan fits in memory.

    The plan's stages must start at layer numbers. `simulated_pieces` counts the simulator's work so
    far. A rank with several stages needs the sum of their peaks.
    """

    def __init__(self, plan: Plan, problem: Problem) -> None:
        self._plan, self._problem, self._cost_model = plan, problem, problem.cost_model
        firsts, memory = first_blocks(plan, problem.cost_model), problem.cost_model.memory
        self._blocks, self._homes = list(itertools.pairwise(firsts)), homes_of(plan)
        tied = tied_bytes(memory.sizes.ties, stage_of_each(firsts), self._homes)
        self._memory = [StageMemory(memory, *pair, tied[n]) for n, pair in enumerate(self._blocks)]
        pieces = cut_into_pieces(plan, problem.rows, problem.cost_model.costs.least_rows)
        self._microbatches, self.simulated_pieces = len(pieces), 0
        self._seconds = functools.cache(self._simulate)
        self._stage_bytes = functools.cache(self._bytes_of)
        # The first and the last microbatch have the two sizes that there are.
        self._rows = {
            (number, rank): max(
                len(stages[number].get(stage.ranks[0] if stage.shard else rank, ()))
                for stages in (pieces[0], pieces[-1])
            )
            for number, stage in enumerate(plan.stages)
            for rank in stage.ranks
        }

    def best(self, slacks: Sequence[float] = SLACKS) -> Plan | None:
        """The fastest version of the plan that fits, with its predicted time; None if none fits.

        Among times within 1%, it takes the least recomputation, then the earliest of `slacks`.
        """
        simulator = Simulator(self._plan, self._cost_model, self._problem.rows)
        count = len(self._blocks)
        requests = [simulator.in_flight(slack) for slack in slacks]
        if self._cost_model.costs.restrictions.coupled:  # which then needs no second forward pass
            requests.append([self._microbatches] * count)
        options = [self._fitted(counts, self._problem.options.use_ambp) for counts in requests]
        if any(stage.budget < 1 for plan in options if plan for stage in plan.stages):
            depths = [min(count - number, self._microbatches) for number in range(count)]
            options += [self._fitted(depths, True), self._fitted(requests[0], False)]
        seconds = {plan: self._seconds(plan) for plan in dict.fromkeys(options) if plan}
        if not seconds:
            return None
        near = [plan for plan in seconds if seconds[plan] <= 1.01 * min(seconds.values())]
        chosen = max(near, key=lambda plan: sum(stage.budget for stage in plan.stages))
        return replace(chosen, predicted_step_seconds=seconds[chosen])

    def tuned(self, plan: Plan) -> Plan:
        """Improves a result of `best` by holding more microbatches where that fits and pays."""
        count, most = len(plan.stages), self._microbatches
        if count == 1:  # it runs the model as it is
            return plan
        plan = self._deferring_more(plan)
        counts = sorted({0, most, *(n for n in _HELD_COUNTS if n < most)})
        for number, which in itertools.product(reversed(range(count)), (1, 0)):
            for value in counts[1 - which :]:
                held = list(map(list, _held(plan)))
                held[number][which] = value
                plan = self._better(plan, held)
        return plan

    def fit_like(self, other: Plan) -> Plan | None:
        """Starts from a similar plan's numbers in flight and deferred.

        Returns None if those would need recomputation.
        """
        found = self._with_held(self._plan, _held(other))
        if not found or len(found.stages) == 1:
            return found
        is_far = (found.predicted_step_seconds or 0) > _FAR * (other.predicted_step_seconds or 0)
        return found if is_far else self._deferring_more(found)

    def _deferring_more(self, plan: Plan) -> Plan:
        """Tries deferring on several stages at once, with more in flight: often only that pays.

        No stage waits for the first one's gradients, so that gains only from larger products.
        """
        count, most = len(plan.stages), self._microbatches
        firsts = sorted({0, 1, count - 1}, reverse=True)
        for deferred, first in itertools.product((most // 4, most // 2, most), firsts):
            held = [(most, deferred * (number >= first)) for number in range(count - 1)]
            plan = self._better(plan, [*held, (1, deferred)])
        return plan

    def _better(self, plan: Plan, held: Sequence[Sequence[int]]) -> Plan:
        """The plan with `held`, an (in flight, deferred) for each stage, if that fits and pays."""
        if not (other := self._with_held(plan, held)):
            return plan
        more = sum(map(sum, _held(other))) > sum(map(sum, _held(plan)))
        seconds = (other.predicted_step_seconds or 0) * (_LEAST_GAIN if more else 1)
        # Fewer in flight would leave no room for jitter, so that too must gain.
        fewer = any(new[0] < old[0] for new, old in zip(_held(other), _held(plan), strict=True))
        seconds *= _LEAST_GAIN if fewer else 1
        return other if seconds <= (plan.predicted_step_seconds or 0) else plan

    def _with_held(self, plan: Plan, held: Sequence[Sequence[int]]) -> Plan | None:
        stages, most = [], self._microbatches
        for number, stage in enumerate(plan.stages):
            in_flight, deferred = held[number]
            most = min(most, in_flight)
            if (most, deferred) != (stage.in_flight, stage.deferred):
                if stage.budget < 1:
                    return None
                stage = replace(stage, in_flight=most, deferred=deferred)
            stages.append(stage)
        if not self._fits(stages):
            return None
        found = Plan(stages, plan.num_microbatches)
        return replace(found, predicted_step_seconds=self._seconds(found))

    def _simulate(self, plan: Plan) -> float:
        self.simulated_pieces += self._microbatches * len(self._rows) + _SETUP_PIECES
        return simulated_seconds(plan, self._problem)

    def peak_bytes(self) -> dict[int, int]:
        """Every rank's peak memory in training, under the plan's budgets and numbers in flight."""
        held, capacities = self._bytes(self._plan.stages), self._cost_model.capacities
        return {rank: int(c.base_bytes + held[rank]) for rank, c in enumerate(capacities)}

    def _bytes(self, stages: Sequence[Stage], without: int = -1) -> Mapping[int, float]:
        """What each rank needs for its stages, or for those that share a home with `without`."""
        total: Counter[int] = Counter()
        for number, stage in enumerate(stages):
            if without < 0 or (number != without and self._homes[number] == self._homes[without]):
                held = max(stage.in_flight or 1, deferred_microbatches(stage, number))
                total.update(self._stage_bytes(number, held, stage.budget))
        return total

    def _bytes_of(self, number: int, held: int, budget: float) -> dict[int, float]:
        end = self._cost_model.memory.segments.recomputed_end(*self._blocks[number], budget)
        loads = {rank: self._load(number, rank, held) for rank in self._plan.stages[number].ranks}
        sizes = {
            load: float(self._memory[number].peak_bytes(load, end)) for load in {*loads.values()}
        }
        return {rank: sizes[load] for rank, load in loads.items()}

    def _fits(self, stages: Sequence[Stage]) -> bool:
        capacities = self._cost_model.capacities
        return all(n <= capacities[rank].available_bytes for rank, n in self._bytes(stages).items())

    def _fitted(self, requested: Sequence[int], recompute: bool) -> Plan | None:
        # Until its turn, a stage claims the least that it can do with.
        least = (
            replace(s, budget=1 - recompute, in_flight=1, deferred=0) for s in self._plan.stages
        )
        stages, most = list(least), self._microbatches
        for number, stage in enumerate(stages):
            for held in range(min(most, requested[number]), 0, -1):
                if (budget := self._budget(number, held, recompute, stages)) is not None:
                    break
            else:
                return None
            most = held
            deferred = deferred_microbatches(replace(stage, budget=budget, deferred=None), number)
            while deferred > most and self._budget(number, deferred, False, stages) is None:
                deferred -= 1
            stages[number] = replace(stage, budget=budget, in_flight=most, deferred=deferred)
        return Plan(stages, self._plan.num_microbatches)

    def _budget(
        self, number: int, held: int, recompute: bool, stages: Sequence[Stage]
    ) -> float | None:
        """The largest budget with which a stage can hold that many microbatches, if any."""
        (first, end), taken = self._blocks[number], self._bytes(stages, without=number)
        memory, capacities = self._memory[number], self._cost_model.capacities
        tightest: dict[Load, float] = {}
        for rank in stages[number].ranks:
            load = self._load(number, rank, held)
            available = capacities[rank].available_bytes - taken[rank]
            tightest[load] = min(available, tightest.get(load, available))
        needs = [memory.least_recomputation(*entry, recompute) for entry in tightest.items()]
        recomputed_end = max(int(block) for block, _ in needs)
        if any(memory.peak_bytes(load, recomputed_end) > tightest[load] for load in tightest):
            return None
        return self._cost_model.memory.segments.budget(first, recomputed_end, end)

    def _load(self, number: int, rank: int, held: int) -> Load:
        stage, rows = self._plan.stages[number], self._rows[number, rank]
        on_gpu = self._cost_model.capacities[rank].on_gpu
        replicated = len(row_shares(stage)) > 1
        outputs = self._problem.output_rows(rows, self._microbatches, replicated)
        load = Load(rows, min(held, self._microbatches), replicated, on_gpu, outputs)
        if not stage.shard:
            return load
        part = shares_of(stage)[stage.ranks.index(rank)] / sum(shares_of(stage))
        return load._replace(part=part, serving=rank != stage.ranks[0])


def _held(plan: Plan) -> list[tuple[int, int]]:
    return [(stage.in_flight or 1, stage.deferred or 0) for stage in plan.stages]
