"""Planning for a model: on the ranks of a job, or in one process for a cluster file."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from loftnn import process_memory
from loftnn.cluster import Cluster
from loftnn.engine.session import Loss, Session
from loftnn.errors import CaptureError, InputError, PlanError
from loftnn.graph.capture import Captures
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last, gains_from_channels_last
from loftnn.graph.state import ModelState, uncompiled
from loftnn.measure.blocks import Blocks
from loftnn.measure.optimizers import OptimizerFactory, takes_any_layout
from loftnn.measure.survey import Subject, survey, survey_here
from loftnn.plan import Plan, PlanOptions, from_json, renumbered, to_json
from loftnn.planning import exact
from loftnn.planning.cost_model import CostModel, Problem
from loftnn.planning.explain import explained_plan
from loftnn.planning.search import seconds_of
from loftnn.runtime import checksums
from loftnn.units import format_ranks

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

    It assumes AdamW, and a softmax over the outputs as the loss, unless told. A plan never spans a
    link that is only up at times: it is for the fastest site that has data.
    """
    options = options or PlanOptions()
    if not isinstance(cluster, Cluster) or not isinstance(options, PlanOptions):
        raise PlanError("make_plan takes (model, (X, Y), loftnn.Cluster, loftnn.PlanOptions).")
    if options.cluster not in (None, cluster):
        raise PlanError("The options name another cluster than make_plan was given. Drop theirs.")
    state, sites, plans = ModelState(uncompiled(model)), cluster.sites(), []
    with_data = [site for site in sites if any(cluster.members[rank].data for rank in site)]
    for ranks in (sites := with_data or sites):
        try:
            problem = problem_for(
                state, sample, cluster.of_ranks(ranks), options, loss_fn, optimizer
            )
            plans.append(in_job(plan_for(problem, state), ranks))
        except PlanError:
            if ranks is sites[-1] and not plans:
                raise
    return min(plans, key=seconds_of)


def in_job(plan: Plan, global_ranks: Sequence[int]) -> Plan:
    """A plan for those ranks, with the numbers that they have in the job."""
    if plan.explanation and list(global_ranks) != list(range(len(global_ranks))):
        note = f"This text counts from 0 among {format_ranks(global_ranks)} of the job."
        plan = dataclasses.replace(plan, explanation=f"{plan.explanation}\n{note}")
    return renumbered(plan, dict(enumerate(global_ranks)))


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
    _check_size(options, len(cluster.members))
    inputs, targets = split_sample(sample)
    loss = loss_fn and (loss_fn, targets)
    example = inputs.resized(max(inputs.rows, 2), _CPU)
    captures = Captures(state, _CPU)
    state.channels_last = wants_channels_last(captures, example, optimizer)
    subject = _subject(captures, example, inputs.rows, options, optimizer, loss or None, False)
    return Problem(survey_here(subject, cluster), inputs.rows, options)


def split_sample(sample: Any) -> tuple[Batch, Batch]:
    if not isinstance(sample, (tuple, list)) or len(sample) != 2:
        raise InputError("sample must be one batch as a pair: (inputs, targets).")
    inputs = Batch.of_inputs(sample[0])
    return inputs, Batch.of_targets(sample[1], inputs.rows)


def measure_on_ranks(
    session: Session,
    captures: Captures,
    example: Batch,
    rows: int,
    options: PlanOptions,
    optimizer: OptimizerFactory | None,
    own_loop: bool,
    channels_last: bool | None,
) -> CostModel:
    """Every rank calls this, and gets the same. Without `channels_last`, it chooses."""
    cluster, global_ranks = options.cluster, session.transport.global_ranks
    invariants = {
        "the planning options": str(dataclasses.replace(options, memory_limit=None)),
        "the sample's shape": checksums.shapes(example),
    }
    with session.call("measuring", invariants, "Pass the same on every rank.") as call:
        if cluster and len(cluster.members) != session.job.process.world_size:
            raise PlanError(
                f"The cluster has {len(cluster.members)} devices, and the job has "
                f"{session.job.process.world_size} ranks. Start one rank for each device, in file "
                "order."
            )
        if cluster and (cluster := cluster.of_ranks(global_ranks)).contacts:
            assert options.cluster is not None
            raise PlanError(
                "A plan cannot span a link that is only up at times. Give Trainer "
                f"sites=loftnn.Sites({options.cluster.sites()})."
            )
        _check_size(options, session.world_size)
        if channels_last is None:
            channels_last = all(call.exchange(wants_channels_last(captures, example, optimizer)))
        session.state.channels_last = channels_last
        subject = _subject(captures, example, rows, options, optimizer, None, own_loop)
        return survey(call, subject, cluster)


def plan_on_ranks(session: Session, problem: Problem) -> Plan:
    """Every rank calls this, and gets the same plan."""
    invariants = {"batch_size_limits": str(list(problem.row_limits))}
    with session.call("planning", invariants, "Pass the same on every rank.") as call:
        rank = planning_rank(problem.cost_model)
        found = to_json(plan_for(problem, session.state)) if session.rank == rank else None
        return from_json(call.exchange(found)[rank], "The planner's plan")


def planning_rank(cost_model: CostModel) -> int:
    """The fastest, since all others wait."""
    return min(
        range(len(cost_model.capacities)), key=lambda rank: cost_model.whole_seconds(rank, 1)
    )


def wants_channels_last(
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
