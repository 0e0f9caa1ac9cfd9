"""Planning for a model: on the ranks of a job, or in one process for a cluster file."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from loftnn.api.session import Loss, Session
from loftnn.cluster import Cluster
from loftnn.errors import CaptureError, InputError, PlanError
from loftnn.graph.capture import Captures
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last, gains_from_channels_last
from loftnn.graph.state import ModelState, uncompiled
from loftnn.measure import process_memory
from loftnn.measure.blocks import Blocks
from loftnn.measure.optimizers import OptimizerFactory, takes_any_layout
from loftnn.measure.progress import log
from loftnn.measure.survey import Subject, survey, survey_here
from loftnn.plan import Plan, PlanOptions, from_json, to_json
from loftnn.planning import exact
from loftnn.planning.explain import explained_plan
from loftnn.planning.prices import Problem
from loftnn.runtime import checksums

_CPU = torch.device("cpu")


def make_plan(
    model: nn.Module,
    sample: tuple[Any, Any],
    cluster: Cluster,
    options: PlanOptions | None = None,
    loss_fn: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
) -> Plan:
    """Plans for `cluster` in this process, for batches like `sample`. The model may be on meta.

    It assumes AdamW, and a softmax over the outputs as the loss, unless told.
    """
    state = ModelState(uncompiled(model))
    problem = problem_for(state, sample, cluster, options or PlanOptions(), loss_fn, optimizer)
    return plan_for(problem, state)


def plan_for(problem: Problem, state: ModelState) -> Plan:
    return dataclasses.replace(explained_plan(problem), model=state.fingerprint())


def problem_for(
    state: ModelState,
    sample: tuple[Any, Any],
    cluster: Cluster,
    options: PlanOptions,
    loss_fn: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
) -> Problem:
    if not isinstance(cluster, Cluster) or not isinstance(options, PlanOptions):
        raise PlanError("make_plan takes (model, (X, Y), loftnn.Cluster, loftnn.PlanOptions).")
    if options.cluster not in (None, cluster):
        raise PlanError("The options name another cluster than make_plan was given. Drop theirs.")
    _check_size(options, len(cluster.members))
    inputs, targets = split_sample(sample)
    loss = loss_fn and (loss_fn, targets)
    example = inputs.resized(max(inputs.rows, 2), _CPU)
    captures = Captures(state, _CPU)
    state.channels_last = _wants_channels_last(captures, example, optimizer)
    subject = _subject(captures, example, inputs.rows, options, optimizer, loss or None, False)
    return Problem(survey_here(subject, cluster), inputs.rows, options)


def split_sample(sample: Any) -> tuple[Batch, Batch]:
    if not isinstance(sample, (tuple, list)) or len(sample) != 2:
        raise InputError("sample must be one batch as a pair: (inputs, targets).")
    inputs = Batch.of_inputs(sample[0])
    return inputs, Batch.of_targets(sample[1], inputs.rows)


def plan_on_ranks(
    session: Session,
    captures: Captures,
    example: Batch,
    rows: int,
    options: PlanOptions,
    optimizer: OptimizerFactory | None,
    row_limits: Sequence[int],
    own_loop: bool,
    local_rows: Mapping[int, int],
) -> tuple[Plan, Problem]:
    """Every rank calls this, and gets the same plan."""
    cluster = options.cluster
    claims = {
        "the planning options": str(dataclasses.replace(options, memory_limit=None)),
        "batch_size_limits": str(list(row_limits)),
        "the sample's shape": checksums.shapes(example),
    }
    with session.call("planning", claims, "Pass the same on every rank.") as call:
        if cluster and len(cluster.members) != session.world_size:
            raise PlanError(
                f"The cluster has {len(cluster.members)} devices, and the job has "
                f"{session.world_size} ranks. Start one rank for each device, in file order."
            )
        _check_size(options, session.world_size)
        if not own_loop:  # a script's own code may count on its parameters' layout
            wishes = call.exchange(_wants_channels_last(captures, example, optimizer))
            session.state.channels_last = all(wishes)
        subject = _subject(captures, example, rows, options, optimizer, None, own_loop)
        prices = survey(call, subject, cluster)
        problem = Problem(prices, rows, options, own_loop, row_limits, local_rows)
        found = to_json(plan_for(problem, session.state)) if session.rank == 0 else None
        plan = from_json(call.exchange(found)[0], "Rank 0's plan")
    if session.rank == 0:
        log.info("%s", plan.explanation)
    return plan, problem


def _wants_channels_last(
    captures: Captures, example: Batch, optimizer: OptimizerFactory | None
) -> bool:
    state, device = captures.state, captures.device
    return (
        gains_from_channels_last(state, device)
        and takes_any_layout(optimizer, state)
        and allows_channels_last(state, example, device)
    )


def _check_size(options: PlanOptions, devices: int, blocks: int = 0) -> None:
    if options.planner == "exact" and options.parallelism == "hybrid":
        exact.check_size(devices, blocks)


def _subject(
    captures: Captures,
    example: Batch,
    rows: int,
    options: PlanOptions,
    optimizer: OptimizerFactory | None,
    loss: tuple[Loss, Batch] | None,
    own_loop: bool,
) -> Subject:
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
    _check_size(options, 0, len(blocks))
    most_rows = -(-rows // (options.num_microbatches or 1))
    limit = process_memory.stated_limit(options.memory_limit)
    return Subject(
        blocks, outline.norm_values, most_rows, optimizer, limit, options.compression, own_loop
    )
