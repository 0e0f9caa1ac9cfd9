"""Checking that a graph does what the model does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.graph.eager import Untraceable
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.neutral import HEADS, LoadedCoins, Neutral
from loftnn.graph.partition import Partition
from loftnn.graph.sandbox import StandIns
from loftnn.graph.sizes import shapes_of
from loftnn.graph.trial import Trial, reached_by_backward, without_saving
from loftnn.trees import flatten, tensors_in


def verify(graph: Graph, stand_ins: StandIns, trial: Trial) -> None:
    """Raises unless the graph gives the model's outputs and reaches the same parameters.

    This catches whatever the more specific checks miss.
    """
    batch = trial.batch.resized(trial.batch.rows, stand_ins.device)
    if not graph.sizes.accepts(shapes_of(batch.tensors)):
        return  # the trial took another branch than the whole batch does
    differs = functools.partial(Untraceable, "its graph gives other outputs than it does itself")
    with stand_ins.installed() as tensors, without_saving(), LoadedCoins():
        try:
            _, computed = Partition(graph, [0]).code(0)(batch.tensors, {})
        except Exception as error:
            raise Untraceable(f"its graph raises {type(error).__name__}: {error}") from error
    got, expected = flatten(graph.build_output(computed))[0], flatten(trial.output)[0]
    if len(got) != len(expected):
        raise differs()
    if reached_by_backward(got, tensors) != trial.reached:
        raise Untraceable("its graph would run another backward pass than it does itself")
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, Tensor) and not is_close(ours, theirs):
            raise differs()


def verify_dropping(graph: Graph, stand_ins: StandIns, trial: Trial, owner: nn.Module) -> None:
    """Raises unless the graph also gives the model's outputs when coins drop some layers."""

    def outputs(run: Callable[[Batch], Any], coins: Sequence[float]) -> list[Tensor]:
        with stand_ins.installed(), without_saving(), Neutral(coins=coins):
            return tensors_in(run(trial.batch.resized(trial.batch.rows, stand_ins.device)))

    code = Partition(graph, [0]).code(0)
    for coins in ((0.0, HEADS), (HEADS, 0.0)):
        ours = outputs(lambda batch: code(batch.tensors, {})[1], coins)
        theirs = outputs(lambda batch: batch.call_model(graph.state.model), coins)
        if len(ours) != len(theirs) or not all(map(is_close, ours, theirs)):
            raise Untraceable("it branches at random, and does more than skip a layer", owner)


def is_close(ours: Any, theirs: Tensor) -> bool:
    """Whether `ours` equals `theirs` in shape, in `requires_grad`, and in value up to rounding."""
    if not isinstance(ours, Tensor) or ours.shape != theirs.shape:
        return False
    if ours.requires_grad != theirs.requires_grad:
        return False
    if not theirs.is_floating_point() or not theirs.numel():
        return torch.allclose(ours, theirs, equal_nan=True)
    scale = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
    tolerance = torch.finfo(theirs.dtype).eps ** 0.5 * scale
    return torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance, equal_nan=True)
