"""Pictures of a model, and of its traced steps."""

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from loftnn.errors import CaptureError
from loftnn.files import PathLike
from loftnn.graph.capture import CaptureCache
from loftnn.graph.flow import TransferMode
from loftnn.graph.inputs import Batch
from loftnn.graph.layers import layers
from loftnn.graph.state import ModelState
from loftnn.runtime.trace import Trace
from loftnn.tools.figures import COLOURS, FORMATS, GREY, escape_math, new_figure, save
from loftnn.tools.timeline import draw_trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot_model", "plot_parameters_by_layer", "plot_trace"]

_MOST_LABELS = 400
_ROW_INCHES = 0.17


def plot_model(model: nn.Module, name: str, *inputs: Any) -> "Figure":
    """Draws the numbered layers, what flows between them and their output sizes to `name`.png."""
    found = layers(model, inputs)
    figure = new_figure(10, 1.4 + _ROW_INCHES * min(len(found), _MOST_LABELS))
    flows, sizes = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2.4])
    turn = np.linspace(0, math.pi, 24)
    for source, user in _edges(model, inputs):
        reach = 0.0 if user == source + 1 else math.sqrt(user - source)
        heights = (source + user) / 2 - (user - source) / 2 * np.cos(turn)
        flows.plot(reach * np.sin(turn), heights, color=COLOURS[1] if reach else GREY, linewidth=1)
    numbers = [layer.number for layer in found]
    colours = [COLOURS[0] if layer.parameters else GREY for layer in found]
    flows.scatter([0] * len(found), numbers, c=colours, s=18, zorder=3)
    flows.set(xticks=[], title="Flow (skips in orange)")
    bars = sizes.barh(numbers, [layer.output_bytes / 2**20 for layer in found], color=colours)
    if len(found) <= _MOST_LABELS:
        shapes = (
            ", ".join("x".join(map(str, shape)) for shape in layer.output_shapes) for layer in found
        )
        sizes.bar_label(bars, list(shapes), padding=3, fontsize=7)
    sizes.set(xlabel="MiB", title="Output (layers with parameters in blue)")
    sizes.margins(x=0.18)
    _label_rows(flows, [f"{layer.name}  {layer.number}" for layer in found])
    has_format = Path(name).suffix.lower() in FORMATS
    figure.suptitle(escape_math(Path(name).stem if has_format else str(name)))
    save(figure, name if has_format else f"{name}.png")
    return figure


def plot_parameters_by_layer(model: nn.Module) -> "Figure":
    """Draws each module's own parameters to parameters_by_layer.png. A tied one counts once."""
    counts: Counter[str] = Counter()
    for name, parameter in ModelState(model).model.named_parameters():
        counts[name.rpartition(".")[0] or name] += parameter.numel()
    figure = new_figure(8, 1.4 + _ROW_INCHES * min(len(counts), _MOST_LABELS))
    axes = figure.subplots()
    bars = axes.barh(range(len(counts)), list(counts.values()), color=COLOURS[0])
    if len(counts) <= _MOST_LABELS:
        axes.bar_label(bars, [f"{count:,}" for count in counts.values()], padding=3, fontsize=7)
    axes.set(xlabel="Parameters", title=f"{sum(counts.values()):,} parameters")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(x=0.14)
    _label_rows(axes, list(counts))
    save(figure, "parameters_by_layer.png")
    return figure


def plot_trace(trace: Trace, path: PathLike) -> "Figure":
    """Draws a traced step, under the predicted one if the trainer made the plan."""
    save(figure := draw_trace(trace), path)
    return figure


def _label_rows(axes: Any, labels: list[str]) -> None:
    every = math.ceil(len(labels) / _MOST_LABELS) or 1
    axes.set_yticks(
        range(0, len(labels), every), list(map(escape_math, labels[::every])), fontsize=7
    )
    axes.set_ylim(len(labels) or 1, -1)


def _edges(model: nn.Module, inputs: Any) -> set[tuple[int, int]]:
    """The pairs of layers in which the second reads what the first made. Empty without a graph."""
    batch = Batch.of_inputs(inputs)
    device: torch.device = batch.tensors[0].device
    try:
        graph = CaptureCache(ModelState(model), device).for_batch(batch).graph
    except CaptureError:
        return set()
    return {
        (node.layer, user)
        for node, users in graph.users.items()
        for user in users
        if graph.travel[node] is not TransferMode.LOCAL and user != node.layer
    }
