"""A plan with its predictions, and the reasons for it in words."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from loftnn.errors import PlanError
from loftnn.plan import Plan, homes_of, ranks_of, row_shares, shares_of, stages_of
from loftnn.planning.ambp import MemoryFitter
from loftnn.planning.compression import with_compression
from loftnn.planning.cost_model import Problem
from loftnn.planning.ecs import Layout
from loftnn.planning.pieces import cut_into_pieces
from loftnn.planning.refusal import why_nothing_fits
from loftnn.planning.restrictions import Restrictions, Splits
from loftnn.planning.returning import moves_targets, returns
from loftnn.planning.schedule import COMPUTING, Op, all_in_flight
from loftnn.planning.search import chosen_planner, find_plan, preference, seconds_of
from loftnn.planning.simulator import Simulation, Simulator
from loftnn.units import format_bytes, format_ranks, format_rate, format_seconds, format_table

_BASELINES = {"none": "One device", "data": "Data parallelism", "pipeline": "A plain pipeline"}
_MOST_REASONS = 4
_RULED_OUT = {
    "microbatches": "microbatches",
    "replicas": "replicas",
    "single_rows": "pieces of one row",
    "graph": "cuts",
    "stages": "stages",
    "shards": "shards",
}


def explained_plan(problem: Problem) -> Plan:
    """Finds the best plan, and adds its predictions and its explanation. Raises if none fits."""
    plan = find_plan(problem)
    baselines = {
        name: find_plan(problem.with_options(parallelism=name), quick=True)
        for name in _BASELINES
        if len(problem.ranks) > 1 and name != problem.options.parallelism
    }
    if problem.options.parallelism == "hybrid" and not problem.own_loop:
        plan = min(filter(None, (plan, *baselines.values())), key=preference(problem), default=None)
    if plan is None:
        raise PlanError(why_nothing_fits(problem))
    plan = with_compression(
        replace(plan, channels_last=problem.cost_model.costs.channels_last), problem
    )
    peaks = MemoryFitter(plan, problem).peak_bytes()
    simulation = Simulator(plan, problem.cost_model, problem.rows).run()
    how = (
        f"the {chosen_planner(problem)} planner"
        if problem.options.parallelism == "hybrid"
        else "balancing"
    )
    is_whole = problem.cost_model.costs.restrictions.indivisible
    samples = "the whole batch" if is_whole else f"{problem.rows} samples"
    lines = [
        _table(plan, problem, simulation, peaks),
        "",
        f"Predicted: {format_seconds(seconds_of(plan))} a step, for {samples} in "
        f"{plan.num_microbatches} microbatch{'es' if plan.num_microbatches > 1 else ''}, by {how}.",
        f"Bottleneck: {bottleneck(plan, problem, simulation)}.",
    ]
    if plan.compression:
        links = [f"{sender} to {receiver}" for sender, receiver in plan.compressed_links or ()]
        where = f"from rank {_brief(links, ', ')}" if links else "no link, since it pays on none"
        if plan.compression == "sparse" and not Splits.of(plan).replicas:
            where = "no link, since it is for the sums of replicas, and the best plan has none"
        lines.append(f"{plan.compression} compresses {where}.")
    if plan.coded_links:
        links = [f"{sender} to {receiver}" for sender, receiver in plan.coded_links]
        lines.append(f"Exact coding is used from rank {_brief(links, ', ')}.")
    for name, baseline in baselines.items():
        verdict = "does not fit"
        some_hold_data = len(problem.first_stage_ranks) < len(problem.ranks)
        if (name == "data" and some_hold_data) or (name != "data" and len(problem.local_rows) > 1):
            verdict = "would move the data"
        known = problem.cost_model.costs.restrictions
        if {
            "data": known.replicas,
            "pipeline": known.graph or known.stages or known.indivisible,
        }.get(name):
            verdict = "is ruled out"
        if baseline:
            ratio = seconds_of(baseline) / seconds_of(plan)
            verdict = f"takes {format_seconds(seconds_of(baseline))}, {ratio:.2f} times as long"
            verdict += ", and would move the targets" * moves_targets(baseline, problem)
        which = f" (rank {baseline.stages[0].ranks[0]})" if baseline and name == "none" else ""
        lines.append(f"{_BASELINES[name]}{which} {verdict}.")
    if problem.options.parallelism == "hybrid":
        lines += [*_why_this_order(plan, problem), *_why_left_out(plan, problem)]
    lines += [*_restrictions(plan, problem), *_batch_norm(plan, problem)]
    for rank, capacity in enumerate(problem.cost_model.capacities):
        peaks[rank] = max(peaks[rank], int(capacity.earlier_peak_bytes))
    return replace(plan, predicted_peak_bytes=peaks, explanation="\n".join(lines))


def _busy_seconds(simulation: Simulation, plan: Plan) -> Mapping[tuple[int, int], float]:
    """How long each rank computes for each stage. The optimizer counts for its first."""
    busy: dict[tuple[int, int], float] = defaultdict(float)
    for span in simulation.spans:
        if span.instruction.op in COMPUTING:
            stage = max(span.instruction.stage, stages_of(plan, span.rank)[0])
            busy[span.rank, stage] += span.seconds
    return busy


def _layout(plan: Plan) -> Layout:
    """The ranks of each stage, less the stages that return."""
    return tuple(tuple(plan.stages[home].ranks) for home in dict.fromkeys(homes_of(plan)))


def _brief(values: list[str], separator: str) -> str:
    if len(values) <= 4:
        return separator.join(values)
    return f"{separator.join(values[:2])}{separator}... ({len(values)})"


def stages_in_brief(plan: Plan) -> str:
    """The ranks of each stage, as in `0, 1 > 2`."""
    return _brief([_brief([*map(str, stage.ranks)], ", ") for stage in plan.stages], " > ")


def _table(plan: Plan, problem: Problem, simulation: Simulation, peaks: Mapping[int, int]) -> str:
    cost_model, busy = problem.cost_model, _busy_seconds(simulation, plan)
    names = cost_model.costs.layer_names
    rows = []
    starts = [*(int(stage.start) for stage in plan.stages), len(names)]
    for number, stage in enumerate(plan.stages):
        first, last = starts[number], starts[number + 1] - 1
        tightest = max(
            stage.ranks, key=lambda r: (peaks[r] / cost_model.capacities[r].limit_bytes, peaks[r])
        )
        limit = cost_model.capacities[tightest].limit_bytes
        ranks = [
            f"{r} {cost_model.cluster.members[r].name}".removesuffix(f" rank-{r}")
            for r in stage.ranks
        ]
        rows.append(
            [
                str(number),
                f"{first}-{last} from {names[first]}" if len(names) > 1 else "all",
                _brief(ranks, ", "),
                _brief([f"{share:g}" for share in shares_of(stage)], ":")
                + " of the features" * stage.shard,
                format_seconds(max(busy[rank, number] for rank in row_shares(stage))),
                format_bytes(peaks[tightest])
                + (f" of {format_bytes(limit)}" if limit < math.inf else ""),
                f"{stage.budget:.0%}",
                str(stage.in_flight),
                str(stage.deferred),
            ]
        )
    headings = ["Stage", "Layers", "Ranks", "Shares", "Busy", "Memory", "Kept"]
    return format_table([*headings, "In flight", "Deferred"], rows)


def bottleneck(plan: Plan, problem: Problem, simulation: Simulation) -> str:
    """The processor or the link that is busy for longest, in words."""
    cluster, loads = problem.cost_model.cluster, defaultdict[str, float](float)
    for (rank, _), seconds in _busy_seconds(simulation, plan).items():
        stages = " and ".join(f"stage {number}" for number in stages_of(plan, rank))
        loads[f"computing {stages} on rank {rank}"] += seconds
    for span in simulation.transfers:
        pair = (span.rank, span.instruction.peer)
        link = (
            f"the link from rank {pair[0]} to rank {pair[1]}"
            if cluster.media[pair] < 0
            else "the shared link"
        )
        link += f" ({format_rate(cluster.bytes_per_second[pair])})"
        loads[link] += span.seconds
    for number in set(homes_of(plan)):
        sums = (s for s in simulation.spans if s.instruction.op is Op.REDUCE)
        if seconds_by_rank := [span.seconds for span in sums if span.instruction.stage == number]:
            loads[f"summing the gradients of stage {number}"] = min(seconds_by_rank)
    worst = max(loads, key=loads.__getitem__)
    return f"{worst}, for {loads[worst] / simulation.step_seconds:.0%} of the step"


def _restrictions(plan: Plan, problem: Problem) -> Iterator[str]:
    """What the planner has ruled out for the sake of one process's result, and what that costs."""
    model, splits = problem.cost_model, Splits.of(plan)
    known = model.costs.restrictions
    if known.coupled and (splits.microbatches or splits.replicas):
        passes = "" if all_in_flight(plan) else " That takes a second forward pass."
        yield f"{known.coupled}{passes}"
    kinds: dict[str, list[str]] = defaultdict(list)
    for name, words in _RULED_OUT.items():
        if cause := getattr(known, name):
            kinds[cause].append(words)
    for cause, ruled_out in kinds.items():
        yield f"No {' or '.join(ruled_out)}: {cause}"
    if known.collective:
        yield f"Every rank runs the whole model once: {known.collective}"
    if (known.microbatches or known.replicas) and not known.indivisible:
        costs = model.with_costs(restrictions=Restrictions(coupled=known.coupled))
        free = replace(problem, cost_model=costs)
        seconds = min(seconds_of(plan), seconds_of(find_plan(free, quick=True)))
        yield f"If the batch could be split, a step would take {format_seconds(seconds)}."


def _batch_norm(plan: Plan, problem: Problem) -> Iterator[str]:
    costs = problem.cost_model.costs
    pieces = cut_into_pieces(plan, problem.rows, costs.least_rows)
    sizes = sorted({len(rows) for stages in pieces for found in stages for rows in found.values()})
    if math.isfinite(costs.norm_values) and sizes != [problem.rows]:
        seen = " to ".join(map(str, dict.fromkeys((sizes[0], sizes[-1]))))
        yield (
            f"BatchNorm sees {seen} of the {problem.rows} rows at a time, so its statistics are "
            "not those of one process. To keep the batch whole, pass "
            "PlanOptions(parallelism='none', num_microbatches=1), or 'pipeline' if the model needs "
            "more memory. BatchNorm in eval mode is exact under any plan."
        )


def _why_this_order(plan: Plan, problem: Problem) -> Iterator[str]:
    if len(problem.first_stage_ranks) < len(problem.ranks):
        yield f"The first stage stays with the data, on {format_ranks(plan.stages[0].ranks)}."
    if returns(plan):
        stay = ["tied weights"] * bool(problem.cost_model.costs.sizes.ties)
        stay += ["the targets"] * bool(problem.local_rows)
        yield (
            f"The plan returns to {format_ranks(plan.stages[0].ranks)}, so that "
            f"{' and '.join(stay)} need not travel. A rank's memory is that of all its stages."
        )
    groups = list(map(sorted, _layout(plan)))
    if groups != sorted(groups):
        in_order = iter(sorted(ranks_of(plan)))
        layout = tuple(tuple(itertools.islice(in_order, len(group))) for group in groups)
        other = find_plan(problem, quick=True, layouts=[layout])
        cost = f"would take {format_seconds(seconds_of(other))}" if other else "are not possible"
        yield f"The devices are reordered: in rank order these stages {cost}."


def _why_left_out(plan: Plan, problem: Problem) -> Iterator[str]:
    cost_model, layout = problem.cost_model, _layout(plan)
    used = ranks_of(plan)
    rates = cost_model.cluster.bytes_per_second
    rates = np.minimum(rates, rates.T)  # of the slower direction
    alike: dict[object, list[int]] = {}
    for rank in sorted(set(problem.ranks) - set(used)):
        rate = rates[rank, used].max()
        alike.setdefault((cost_model.capacities[rank], rate), []).append(rank)
    fastest = min(cost_model.whole_seconds(rank, problem.rows) for rank in used)
    for ranks in list(alike.values())[:_MOST_REASONS]:
        rank = ranks[0]
        nearest = max(used, key=lambda other: rates[rank, other])
        home = next(n for n, group in enumerate(layout) if nearest in group)
        joined = (*layout[:home], (*layout[home], rank), *layout[home + 1 :])
        narrowed = problem
        if len(used) > 16:  # one number of microbatches keeps this quick
            narrowed = problem.with_options(num_microbatches=plan.num_microbatches)
        other = find_plan(
            narrowed, quick=True, layouts=[joined, ((rank,), *layout), (*layout, (rank,))]
        )
        reason = "no stage fits there"
        if other:
            which = "it" if len(ranks) == 1 else "one more"
            reason = f"with {which} a step takes {format_seconds(seconds_of(other))}"
        rate = format_rate(rates[rank, nearest])
        speed = fastest / cost_model.whole_seconds(rank, problem.rows)
        yield f"Left out: {format_ranks(ranks)} (speed {speed:.2g}, link {rate}); {reason}."
    if rest := [rank for ranks in list(alike.values())[_MOST_REASONS:] for rank in ranks]:
        yield f"Also left out: {format_ranks(rest)}; the search found no faster plan with them."
