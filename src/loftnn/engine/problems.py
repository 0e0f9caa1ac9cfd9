"""From a model and a sample to the problem that the planners solve, without any job."""

import dataclasses
import warnings
from typing import Any

import torch

from loftnn import process_memory
from loftnn.cluster import Cluster
from loftnn.errors import CaptureError, PlanError
from loftnn.graph.capture import CaptureCache
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last, gains_from_channels_last
from loftnn.graph.state import ModelState
from loftnn.measure.blocks import Blocks
from loftnn.measure.optimizers import OptimizerFactory, takes_any_layout
from loftnn.measure.survey import MeasurementTarget, measure_locally
from loftnn.plan import Plan, PlanOptions
from loftnn.planning import exact
from loftnn.planning.cost_model import Problem
from loftnn.planning.explain import explained_plan
from loftnn.progress_bar import progress
from loftnn.runtime.loss import Loss
from loftnn.runtime.work import Workload, split_sample


def problem_for(
    state: ModelState,
    sample: tuple[Any, Any],
    cluster: Cluster,
    options: PlanOptions,
    loss_fn: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
) -> Problem:
    """Measures the model in this process, for the devices and the links of a cluster file."""
    check_size(options, len(cluster.members))
    inputs, targets = split_sample(sample)
    workload = Workload(CaptureCache(state, torch.device("cpu")), inputs)
    state.channels_last = wants_channels_last(workload, optimizer)
    target = target_for(workload, options, optimizer, (loss_fn, targets) if loss_fn else None)
    with progress("Timing the layers"):
        return Problem(measure_locally(target, cluster), inputs.rows, options)


def solve(problem: Problem, state: ModelState) -> Plan:
    """The best plan that the planners find, with its explanation and the model's fingerprint."""
    with progress("Looking for the fastest plan"):
        return dataclasses.replace(explained_plan(problem), model=state.fingerprint())


def wants_channels_last(workload: Workload, optimizer: OptimizerFactory | None) -> bool:
    """Whether that layout is quicker on this device, and safe with this model and optimizer."""
    return (
        gains_from_channels_last(workload.state, workload.device)
        and takes_any_layout(optimizer, workload.state)
        and allows_channels_last(workload.state, workload.example, workload.device)
    )


def check_size(options: PlanOptions, devices: int) -> None:
    """Refuses at once what the chosen planner could not search."""
    if options.planner == "exact" and options.parallelism == "hybrid":
        exact.check_size(devices)


def target_for(
    workload: Workload,
    options: PlanOptions,
    optimizer: OptimizerFactory | None,
    loss: tuple[Loss, Batch] | None = None,
    own_loop: bool = False,
) -> MeasurementTarget:
    """Captures the model for measuring. One that cannot be captured counts as a single block."""
    captures, example, rows = workload.captures, workload.example, workload.rows
    if (options.num_microbatches or 1) > rows:
        raise PlanError(
            f"num_microbatches is {options.num_microbatches}. Give at most the batch's {rows} rows."
        )
    try:
        capture = captures.for_batch(example)
        graph, outline = capture.graph, capture.outline
    except CaptureError as error:
        if options.parallelism == "pipeline":
            raise
        graph, outline = None, captures.outline(example)
        if options.parallelism == "hybrid":
            warnings.warn(f"Only plans with one stage are considered. {error}", stacklevel=2)
    blocks = Blocks(captures.state, graph, example, captures.device, loss)
    most_rows = -(-rows // (options.num_microbatches or 1))
    limit = process_memory.stated_limit(options.memory_limit)
    return MeasurementTarget(
        blocks, outline.norm_values, most_rows, optimizer, limit, options.compression, own_loop
    )
