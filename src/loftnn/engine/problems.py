"""From a model and a sample to the problem that the planners solve, without any job."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from loftnn import process_memory
from loftnn.cluster import Cluster
from loftnn.errors import CaptureError, PlanError
from loftnn.graph.capture import CaptureCache
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last, gains_from_channels_last
from loftnn.graph.state import ModelState
from loftnn.measure.blocks import Blocks
from loftnn.measure.optimizers import OptimizerFactory, takes_any_layout
from loftnn.measure.survey import MeasurementTarget, measure_locally
from loftnn.plan import Plan, PlanOptions, Stage
from loftnn.planning import exact
from loftnn.planning.cost_model import Problem
from loftnn.planning.explain import explained_plan
from loftnn.planning.restrictions import Restrictions
from loftnn.progress_bar import progress
from loftnn.runtime.diagnosis import ANY_LOSS, Diagnosis
from loftnn.runtime.loss import Loss, Objective
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.work import GlobalBatch, Workload, split_sample
from loftnn.units import format_ranks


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
    captures = CaptureCache(state, torch.device("cpu"))
    inputs, targets = split_sample(sample, captures)
    workload = Workload(captures, inputs)
    state.channels_last = wants_channels_last(workload, optimizer)
    objective, batch = (
        Objective(loss_fn or max, None),
        GlobalBatch(inputs, targets if loss_fn else None),
    )
    check = SplitCheck(captures, objective, lambda: [optimizer] if optimizer else [])
    known = check.examined(batch, graph_if_any(workload))
    if loss_fn:  # no step will raise the doubts, and this loss is only for planning
        known |= Diagnosis(state, captures.device, objective, batch).restrictions(ANY_LOSS)
    if known.collective:
        options = dataclasses.replace(options, parallelism="data", num_microbatches=1)
    targets = targets.as_one_row() if known.indivisible else targets
    target = target_for(
        workload, options, optimizer, known, (loss_fn, targets) if loss_fn else None
    )
    with progress("Timing the layers"):
        return Problem(measure_locally(target, cluster), as_measured(workload, known).rows, options)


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
    known: Restrictions,
    loss: tuple[Loss, Batch] | None = None,
    own_loop: bool = False,
) -> MeasurementTarget:
    """Captures the model for measuring. One that cannot be captured counts as a single block."""
    known, workload = known.under(options), as_measured(workload, known)
    captures, example, rows = workload.captures, workload.example, workload.rows
    if known.indivisible and (
        (options.num_microbatches or 1) > 1 or options.parallelism in ("data", "pipeline")
    ):
        raise PlanError(f"Those options would divide the model or the batch. {known.microbatches}")
    if (options.num_microbatches or 1) > rows:
        raise PlanError(
            f"num_microbatches is {options.num_microbatches}. Give at most the batch's {rows} rows."
        )
    graph = None
    try:
        if not (known.graph or known.stages or known.indivisible or known.collective):
            graph = workload.graph()
    except CaptureError as error:
        if options.parallelism == "pipeline":
            raise
        known = dataclasses.replace(known, graph=str(error))
    outline = captures.outline(example)
    blocks = Blocks(captures.state, graph, example, captures.device, loss)
    most_rows = -(-rows // (options.num_microbatches or 1))
    limit = process_memory.stated_limit(options.memory_limit)
    return MeasurementTarget(
        blocks,
        outline.norm_values,
        most_rows,
        optimizer,
        limit,
        options.compression,
        own_loop,
        known,
    )


def graph_if_any(workload: Workload) -> Graph | None:
    try:
        return workload.graph()
    except CaptureError:
        return None


def as_measured(workload: Workload, known: Restrictions) -> Workload:
    return workload.as_one_row() if known.indivisible else workload


def unmeasured_plan(known: Restrictions, data_ranks: Sequence[int]) -> Plan:
    """The plan for a model that runs only on its own weights."""
    ranks = data_ranks or [0]
    text = f"The model stays whole on {format_ranks(ranks)}, since it cannot be measured."
    return Plan([Stage(0, ranks)], explanation=f"{text} {known.unchecked}")
