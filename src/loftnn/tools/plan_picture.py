"""A picture of a plan: its stages on the cluster, above the predicted timeline of a step."""

import itertools
from typing import TYPE_CHECKING, Any

from loftnn.plan import Plan, ranks_of, shares_of
from loftnn.planning.cost_model import Problem
from loftnn.planning.simulator import Simulation, Simulator
from loftnn.tools.figures import COLOURS, GREY, escape_math, new_figure
from loftnn.tools.timeline import draw_timeline, timeline_inches
from loftnn.units import format_rate, format_seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_RANKS = 4  # of each stage, and of those left out


def draw_plan(plan: Plan, problem: Problem) -> "Figure":
    simulation = Simulator(plan, problem.cost_model, problem.rows).run()
    idle = sorted(set(problem.ranks).difference(ranks_of(plan)))
    columns = [list(stage.ranks) for stage in plan.stages] + ([idle] if idle else [])
    shown = dict.fromkeys(rank for stage in plan.stages for rank in stage.ranks[:_SHOWN_RANKS])
    heights = [1.0 + 0.95 * min(_SHOWN_RANKS, max(map(len, columns))), timeline_inches(len(shown))]
    figure = new_figure(max(10, 2.6 * len(columns)), sum(heights))
    above, below = figure.subplots(2, 1, height_ratios=heights)
    _draw_cluster(above, plan, problem, columns, simulation)
    members = problem.cost_model.cluster.members
    draw_timeline(below, {r: members[r].name for r in shown}, simulation, "Predicted step")
    return figure


def _draw_cluster(
    axes: Any, plan: Plan, problem: Problem, columns: list[list[int]], simulation: Simulation
) -> None:
    cluster, names = problem.cost_model.cluster, problem.cost_model.costs.layer_names
    starts = [*(int(stage.start) for stage in plan.stages), len(names)]
    tallest = min(_SHOWN_RANKS, max(map(len, columns)))
    places = {}
    for number, ranks in enumerate(columns):
        used = number < len(plan.stages)
        title = (
            f"Stage {number}: layers {starts[number]}-{starts[number + 1] - 1}"
            if used
            else "Left out"
        )
        if len(ranks) > _SHOWN_RANKS:
            title += f"\n({_SHOWN_RANKS} of {len(ranks)} ranks)"
        axes.text(
            number, tallest / 2 + 0.05, title, ha="center", va="bottom", weight="bold", fontsize=10
        )
        for place, rank in enumerate(ranks[:_SHOWN_RANKS]):
            places[number, rank] = (number, (len(ranks[:_SHOWN_RANKS]) - 1) / 2 - place)
            speed = problem.cost_model.capacities[rank].speed
            text = f"{escape_math(cluster.members[rank].name)}\nspeed {speed:.2g}"
            if used:
                unit = "% of the features" if plan.stages[number].shard else " rows"
                text += f", {shares_of(plan.stages[number])[place]:g}{unit}"
            box = {
                "boxstyle": "round,pad=0.4",
                "fc": "white",
                "ec": COLOURS[0] if used else GREY,
                "lw": 2,
            }
            axes.text(
                *places[number, rank],
                text,
                ha="center",
                va="center",
                fontsize=9,
                bbox=box,
                zorder=3,
            )
    busy = {
        frozenset({(sent.stage, rank), (sent.peer_stage, sent.peer)})
        for rank, sent, _, _ in simulation.transfers
    }
    rings = {
        ((number, a), (number, b))
        for number, stage in enumerate(plan.stages)
        for a, b in itertools.pairwise(stage.ranks)
    }
    few = len(places) <= 8
    for ends in itertools.combinations(places, 2):
        (x1, y1), (x2, y2) = map(places.__getitem__, ends)
        (_, a), (_, b) = ends
        in_use = ends in rings or frozenset(ends) in busy
        if in_use or (few and x2 - x1 == 1):
            colour = COLOURS[2] if ends in rings else "black" if in_use else "#CCCCCC"
            bend = 0.25 if x2 - x1 > 1 else 0.0  # below the stages that it skips
            line = {
                "arrowstyle": "-",
                "color": colour,
                "lw": 1.6,
                "connectionstyle": f"arc3,rad={bend / max(1, x2 - x1)}",
            }
            axes.annotate("", (x2, y2), (x1, y1), arrowprops=line, zorder=1)
            if in_use or x2 == len(plan.stages):
                rates = dict.fromkeys(
                    format_rate(cluster.bytes_per_second[p]) for p in ((a, b), (b, a))
                )
                delay = cluster.delay_seconds[a, b]
                label = ", back ".join(rates) + (
                    f"\n{format_seconds(delay)}" if delay >= 1e-3 else ""
                )
                box = {"fc": "white", "ec": "none", "pad": 1}
                axes.text(
                    (x1 + x2) / 2,
                    (y1 + y2) / 2 - 1.6 * bend,
                    label,
                    ha="center",
                    va="center",
                    fontsize=7,
                    bbox=box,
                )
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-tallest / 2, tallest / 2 + 0.5))
    axes.set_axis_off()
