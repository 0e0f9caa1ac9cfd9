"""Finding a plan: a planner proposes some, AMBP fits them in memory, and the simulator decides."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from loftnn.plan import Plan, Stage, shares_of
from loftnn.planning import exact, returning
from loftnn.planning.ambp import SLACKS, MemoryFitter
from loftnn.planning.cost_model import Problem
from loftnn.planning.ecs import Layout, fast_ranks, plan_ecs, plan_layouts, shape_of
from loftnn.planning.estimate import Cuts, Estimator
from loftnn.planning.pieces import rows_for_norm, split
from loftnn.planning.simulator import first_blocks

_MICROBATCH_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# BatchNorm runs on two values for each channel, but learns little from so few.
_GOOD_NORM_VALUES = 16
_AUTO_EXACT_DEVICES = 6
_PROMISING = 1.08  # a finalist that is slower by less may yet win after small changes
_LOCAL_SEARCH_DEVICES = 32
_SIMULATED_PIECES = 60_000  # bounds the time that the simulator gets


def chosen_planner(problem: Problem) -> str:
    if problem.options.planner != "auto":
        return problem.options.planner
    return "exact" if len(problem.ranks) <= _AUTO_EXACT_DEVICES else "ecs"


def estimators_for(problem: Problem) -> Iterator[list[Estimator]]:
    """Yields the estimators for the usual search, then for fallbacks in case nothing fits.

    Those have more microbatches, fewer in flight, smaller pieces, and at last sharded stages.
    """
    costs, given = problem.cost_model.costs, problem.options.num_microbatches
    cuts = Cuts(problem)
    given = given or (1 if costs.restrictions.microbatches else None)
    good_rows = max(rows_for_norm(costs.norm_values, _GOOD_NORM_VALUES), costs.least_rows)
    smallest = min(problem.local_rows.values(), default=problem.rows)
    tiers = [(least_rows, False) for least_rows in dict.fromkeys((good_rows, costs.least_rows))]
    if (
        costs.sizes.shardable.any()
        and problem.options.parallelism == "hybrid"
        and not (problem.own_loop or costs.restrictions.shards)
    ):
        tiers.append((costs.least_rows, True))
    for least_rows, sharding in tiers:
        most = max(1, smallest // least_rows)
        usual = [count for count in _MICROBATCH_COUNTS if count <= most]
        many = [count for count in (2**power for power in range(7, 20)) if count < most]
        held = len(problem.ranks)
        for counts, most_held in ((usual, held), ([*many, most], held), ([usual[-1], most], 1)):
            counts = [given] if given else sorted(set(counts))
            estimators = [
                Estimator(problem, cuts, n, least_rows, most_held, sharding) for n in counts
            ]
            yield estimators
            if not (problem.row_limits or any(e.memory_is_tight for e in estimators)):
                break


def find_plan(problem: Problem, quick: bool = False, layouts: Sequence[Layout] = ()) -> Plan | None:
    """The fastest plan that the search finds, or None if none fits.

    `quick` skips all refinement, and `layouts` limits the search to those ranks for the stages,
    between and after which the plan may return to the first's.
    """
    folds = []
    if problem.options.parallelism == "hybrid":
        tight = any(estimator.memory_is_tight for estimator in next(estimators_for(problem)))
        folds = returning.folds(problem, tight)
    layouts = layouts or _fixed_layouts(problem)
    found = (_search(problem, fold, quick, layouts) for fold in (None, *folds))
    return min(filter(None, found), key=preference(problem), default=None)


def preference(problem: Problem) -> Callable[[Plan], tuple[bool, float]]:
    """A key that puts the best plan first: it keeps local targets in place, and is the fastest."""
    return lambda plan: (returning.moves_targets(plan, problem), seconds_of(plan))


def _search(
    problem: Problem, fold: returning.Fold | None, quick: bool, layouts: Sequence[Layout]
) -> Plan | None:
    """The best plan that returns to its first ranks for `fold`, or that never returns."""
    posed = returning.folded(problem, fold) if fold else problem
    for estimators in estimators_for(posed):
        finalists = _propose(posed, estimators, quick, layouts)
        if plan := _Referee(problem, fold, not quick).decide(estimators, finalists):
            return plan
    return None


def _fixed_layouts(problem: Problem) -> list[Layout]:
    ranks, data_ranks = tuple(problem.ranks), problem.first_stage_ranks
    if not problem.own_loop:
        ranks = tuple(sorted(ranks, key=lambda rank: rank not in data_ranks))
    distinct = {
        problem.cost_model.capacities[rank]: rank for rank in sorted(data_ranks, reverse=True)
    }
    layouts: dict[str, list[Layout]] = {
        "none": [((rank,),) for rank in sorted(distinct.values())],
        "data": [(ranks,)],
        "pipeline": [tuple((rank,) for rank in ranks)]
        if len(ranks) <= problem.cost_model.blocks
        else [((),)],
    }
    return layouts.get(problem.options.parallelism, [])


def _propose(
    problem: Problem, estimators: list[Estimator], quick: bool, layouts: Sequence[Layout]
) -> list[Plan]:
    if layouts:
        return plan_layouts(estimators, [layout for layout in layouts if all(layout)])
    finalists = plan_ecs(problem, estimators, refine=not quick)
    if not quick and chosen_planner(problem) == "exact":
        return list(dict.fromkeys([*exact.plan_exact(problem, estimators, finalists), *finalists]))
    return finalists


class _Referee:
    """Simulates the finalists, and then small changes to the best, as far as its budget goes.

    With a `fold`, it is given plans for the folded problem, and gives one for `problem`.
    """

    def __init__(self, problem: Problem, fold: returning.Fold | None, thorough: bool) -> None:
        self._problem, self._fold, self._thorough = problem, fold, thorough
        self._budget = _SIMULATED_PIECES if thorough else 0
        self._fitted: dict[Plan, Plan | None] = {}

    def decide(self, estimators: list[Estimator], finalists: list[Plan]) -> Plan | None:
        for plan in finalists:
            if not any(self._fitted.values()) or self._budget > 15 * _pieces(plan):
                self._fit(plan)
        best = min(self._fitted.values(), key=seconds_of, default=None)
        if best is None or not self._thorough or len(self._problem.ranks) > _LOCAL_SEARCH_DEVICES:
            return best
        self._budget = max(self._budget, _SIMULATED_PIECES // 3)
        by_count = {estimator.microbatches: estimator for estimator in estimators}
        for plan in self._leaders(estimators[0].problem):
            self._descend(plan, by_count)
        best = min(filter(None, self._fitted.values()), key=seconds_of)
        affordable = 80 * _pieces(best) < _SIMULATED_PIECES
        return MemoryFitter(best, self._problem).tuned(best) if affordable else best

    def _leaders(self, posed: Problem) -> list[Plan]:
        """The best plans of two numbers of microbatches, and the best of a few shapes."""
        ranked = sorted(self._fitted, key=self._seconds)
        near = [p for p in ranked if self._seconds(p) < _PROMISING * self._seconds(ranked[0])]
        by_count = {plan.num_microbatches: plan for plan in reversed(near)}
        fast = fast_ranks(posed)
        by_shape = {shape_of((s.ranks for s in p.stages), fast): p for p in reversed(near)}
        chosen = sorted(by_count.values(), key=near.index)[:2]
        return list(dict.fromkeys(chosen + sorted(by_shape.values(), key=near.index)[:3]))

    def _descend(self, best: Plan, estimators: Mapping[int, Estimator]) -> None:
        """Takes one small change after another while that gains. The `estimators` screen them."""
        tried = set[Plan]()
        while self._budget > 0:
            limit = 1.3 * estimators[best.num_microbatches].estimate_seconds(best)
            for plan in (p for p in _small_changes(best, estimators) if p not in tried):
                tried.add(plan)
                self._budget -= 20
                estimator = estimators[plan.num_microbatches]
                if self._budget > 0 and estimator.estimate_seconds(plan) < limit:
                    self._fit(plan, self._fitted[best])
                    if self._seconds(plan) < 0.998 * self._seconds(best):
                        best = plan
                        break
            else:
                return

    def _seconds(self, plan: Plan) -> float:
        return seconds_of(self._fitted.get(plan))

    def _fit(self, proposed: Plan, like: Plan | None = None) -> None:
        problem, fold = self._problem, self._fold
        if proposed in self._fitted:
            return
        if not (plan := returning.unfolded(proposed, problem, fold) if fold else proposed):
            return
        fitter, pieces = MemoryFitter(plan, problem), _pieces(plan)
        found = fitter.fit_like(like) if like and len(like.stages) == len(plan.stages) else None
        if not found:
            several = len(plan.stages) > 1 and 100 * pieces < _SIMULATED_PIECES
            found = fitter.best(SLACKS if several else SLACKS[:1])
            if found and 20 * len(plan.stages) * pieces < self._budget / 4:
                found = fitter.tuned(found)
        self._budget -= fitter.simulated_pieces
        self._fitted[proposed] = found


def seconds_of(plan: Plan | None) -> float:
    """A plan's predicted step time, or infinity without a plan or a prediction."""
    return (plan and plan.predicted_step_seconds) or math.inf


def _pieces(plan: Plan) -> int:
    return plan.num_microbatches * sum(len(stage.ranks) for stage in plan.stages)


def _small_changes(plan: Plan, estimators: Mapping[int, Estimator]) -> Iterator[Plan]:
    """Yields the plan with one cut moved, one row moved to another rank, or other microbatches.

    A cut moves by a few blocks, or further to the thinnest one in that stretch.
    """
    cost_model = estimators[plan.num_microbatches].problem.cost_model
    starts, blocks = cost_model.costs.starts, first_blocks(plan, cost_model)

    def changed(number: int, **fields: object) -> Plan:
        stages = [Stage(s.start, s.ranks, s.shares, shard=s.shard) for s in plan.stages]
        stages[number] = replace(stages[number], **fields)  # type: ignore[arg-type]
        return Plan(stages, plan.num_microbatches)

    for step in (1, -1, 2, -2, 3, -3, 4, -4, 6, -6):
        for number in range(1, len(plan.stages)):
            if blocks[number - 1] < blocks[number] + step < blocks[number + 1]:
                yield changed(number, start=starts[blocks[number] + step])
    for number, stage in enumerate(plan.stages):
        for giver, taker in itertools.permutations(range(len(stage.ranks)), 2):
            counts = list(shares_of(stage))
            counts[giver], counts[taker] = counts[giver] - 1, counts[taker] + 1
            if counts[giver] > 0:
                yield changed(number, shares=counts)
    for number, block in enumerate(blocks[1:-1], 1):
        earlier, later = (
            range(block - 7, blocks[number - 1], -1),
            range(block + 7, blocks[number + 1]),
        )
        for stretch in filter(None, (earlier[:6], later[:6])):
            yield changed(number, start=starts[min(stretch, key=cost_model.value_bytes[0, 0].item)])
    place = list(estimators).index(plan.num_microbatches)
    for other in (e for n, e in enumerate(estimators.values()) if abs(n - place) == 1):
        stages = list(plan.stages)
        for number, stage in enumerate(plan.stages):
            if not stage.shard:
                if not all(rows := split(other.rows, shares_of(stage))):
                    break
                stages[number] = replace(stage, shares=rows)
        else:
            yield Plan(stages, other.microbatches)
