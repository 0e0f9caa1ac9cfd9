"""Steps as bars over time: predicted ones, and traced ones."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loftnn.planning.schedule import Instruction, Op
from loftnn.planning.simulator import Simulation, Span
from loftnn.runtime.trace import Trace
from loftnn.tools.figures import COLOURS, escape_math, new_figure
from loftnn.units import format_seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_RANKS = 32
_KINDS = {
    Op.FORWARD: ("forward", COLOURS[0]),
    Op.BACKWARD: ("backward", COLOURS[1]),
    Op.BACKWARD_INPUTS: ("backward for inputs", COLOURS[5]),
    Op.BACKWARD_WEIGHTS: ("backward for weights", COLOURS[6]),
    Op.SERVE: ("serving shards", COLOURS[4]),
    Op.REDUCE: ("summing gradients", COLOURS[2]),
    Op.UPDATE: ("optimizer", COLOURS[3]),
}


def timeline_inches(ranks: int) -> float:
    """The height of a timeline for that many ranks."""
    return 1.3 + 0.42 * ranks


def draw_timeline(axes: Any, names: Mapping[int, str], step: Simulation, title: str) -> None:
    """Draws a step on `axes`, with one row for each rank in `names`."""
    labels: dict[str, Any] = {}

    def draw(spans: list[Span], height: tuple[float, float], label: str, colour: str) -> None:
        bars = [(s.start_seconds, s.seconds) for s in spans]
        if any(length for _, length in bars):
            labels[label] = axes.broken_barh(bars, height, fc=colour, ec="white", lw=0.3)

    for row, rank in enumerate(names):
        own = [span for span in step.spans if span.rank == rank]
        for op, kind in _KINDS.items():
            draw([span for span in own if span.instruction.op is op], (row - 0.35, 0.55), *kind)
        draw(
            [s for s in step.transfers if s.rank == rank], (row + 0.24, 0.12), "sending", "#444444"
        )
    axes.set_yticks(range(len(names)), list(map(escape_math, names.values())))
    axes.set(xlim=(0, step.step_seconds), ylim=(len(names) - 0.5, -0.5), xlabel="Seconds")
    axes.set_title(f"{title}: {format_seconds(step.step_seconds)}", loc="left", fontsize=10)
    place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": 8}
    axes.legend(
        labels.values(), labels, ncols=len(labels), columnspacing=1, handlelength=1, **place
    )


def draw_trace(trace: Trace) -> "Figure":
    """Draws the traced step of median length, under the predicted one if there is one."""
    start, end = sorted(trace.checked_steps(), key=lambda s: s[1] - s[0])[len(trace.steps) // 2]
    sends = (Span(t.sender, Instruction(Op.SEND), *t[-2:]) for t in trace.transfers)
    spans, transfers = (
        [
            Span(rank, instruction, first - start, last - start)
            for rank, instruction, first, last in found
            if first < end and last > start
        ]
        for found in (trace.spans, sends)
    )
    steps = {
        "Predicted step": trace.predicted,
        "Measured step": Simulation(end - start, spans, transfers),
    }
    shown = {title: step for title, step in steps.items() if step}
    working = dict.fromkeys(
        s.rank
        for s in (trace.predicted or trace).spans
        if s.instruction.op in (Op.FORWARD, Op.SERVE)
    )
    names = {rank: trace.names[rank] for rank in list(working)[:_MOST_RANKS]}
    figure = new_figure(10, len(shown) * timeline_inches(len(names)))
    for axes, (title, step) in zip(
        figure.subplots(len(shown), squeeze=False)[:, 0], shown.items(), strict=True
    ):
        draw_timeline(axes, names, step, title)
        axes.set_xlim(0, max(step.step_seconds for step in shown.values()))
    return figure
