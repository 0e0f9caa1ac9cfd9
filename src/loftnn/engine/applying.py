"""From a plan to this rank's executor: `check_plan`, move the state, and `build_executor`."""

import bisect
import dataclasses
import math
import warnings
from typing import NamedTuple

from loftnn import process_memory
from loftnn.accelerator import is_gpu
from loftnn.comm.reducer import Replicas
from loftnn.engine.planner import Planner
from loftnn.errors import PlanError
from loftnn.graph.layout import allows_channels_last
from loftnn.graph.partition import resolve_starts
from loftnn.measure.blocks import Blocks
from loftnn.measure.footprints import measure_footprints
from loftnn.measure.links import network_for
from loftnn.plan import Plan, codec_between, homes_of, ranks_of, replicas_of, stages_of
from loftnn.planning.network import Route, compressible_links
from loftnn.planning.recompute import Segments
from loftnn.runtime.cut_codec import CutCodec
from loftnn.runtime.exactness import Exactness
from loftnn.runtime.executor import Executor
from loftnn.runtime.memory_guard import MemoryGuard
from loftnn.runtime.programs import Programs
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.stage_runner import LocalStages
from loftnn.runtime.tied_weights import TiedWeights
from loftnn.worker_utils import free_memory


class CheckedPlan(NamedTuple):
    """A plan that all ranks have laid onto the model."""

    programs: Programs
    route: Route  # along which this rank sums its gradients
    coded: set[tuple[int, int]]  # the links from and to this rank that use exact coding


def check_plan(plan: Plan, planner: Planner) -> CheckedPlan:
    """Every rank calls this with the same plan. If it does not fit the job, all raise."""
    job, workload, state = planner.job, planner.workload, planner.workload.state
    invariants = {"the plan": str(plan), "compression": str(planner.compression)}
    with job.call("taking up a plan", invariants) as call:
        if (needed := max(ranks_of(plan)) + 1) > (size := len(call.ranks)):
            raise PlanError(
                f"The plan has {len(plan.stages)} stages and uses rank {needed - 1}, but the job "
                f"has ranks 0 to {size - 1}. Put the stages on those ranks, or start {needed} "
                "ranks."
            )
        if plan.model not in (None, model := state.fingerprint()):
            raise PlanError(
                f"The plan was made for {plan.model}, and this model is {model}. Make a plan for "
                "this model."
            )
        compression = planner.agreed_compression(plan.compression)
        plan = dataclasses.replace(plan, model=model, compression=compression)
        if plan.compressed_links and not compression:
            raise PlanError("The plan has compressed_links. Pass compression=, or drop them.")
        is_unused = all(len(group) == 1 for group in replicas_of(plan)) and bool(plan.stages[1:])
        if compression == "sparse" and is_unused:
            warnings.warn(
                "compression='sparse' is for the sums of replicas, and the plan has none. Use "
                "'int8' or 'int4' for the activations between its stages.",
                stacklevel=2,
            )
        if plan.channels_last and not (
            state.channels_last or allows_channels_last(state, workload.example, job.device)
        ):
            raise PlanError(
                "The model raises, or gives other outputs, in the channels-last layout. "
                "Use reshape in the place of view, or set channels_last=False."
            )
        state.channels_last = plan.channels_last
        process_memory.stated_limit()  # a limit that cannot be read fails on all ranks
        recomputed = {n: _recomputed_runs(plan, n, planner) for n in stages_of(plan, call.rank)}
        programs = Programs(plan, workload, call.rank, recomputed)
        groups, costs = replicas_of(plan), planner.cost_model
        has_choice = plan.all_reduce != "backend" and any(group[2:] for group in groups)
        network = costs.sums if costs else network_for(call, has_choice or plan.coded_links is None)
        job.transport.slow_peers = network.slow_peers(call.rank)
        own = [link for peer in call.ranks for link in ((call.rank, peer), (peer, call.rank))]
        coded = {link for link in own if network.slow[link]}
        if plan.coded_links is not None:
            coded = set(own).intersection(plan.coded_links)
        held = (state[name] for name in set(programs.owned).intersection(state.parameters))
        replicas = next((group for group in groups if call.rank in group), [call.rank])
        size_bytes = sum(tensor.nbytes for tensor in held if tensor.requires_grad)
        route = network.route(replicas, size_bytes, plan.all_reduce)
        call.exchange()
    return CheckedPlan(programs, route, coded)


def build_executor(checked: CheckedPlan, planner: Planner, check: SplitCheck) -> Executor:
    """Every rank calls this, once it holds its part of the state."""
    (programs, route, coded), job, stages = checked, planner.job, None
    plan, state = programs.plan, planner.workload.state
    groups = replicas_of(plan)
    backend = None
    if plan.all_reduce == "backend":
        backend = job.backend_group(
            [groups[n] for n in sorted(set(homes_of(plan))) if groups[n][1:]]
        )
    tied = TiedWeights(state)
    if programs.tied:
        with job.call("comparing tied weights") as call:
            tied.compare(call, programs.tied)
    if programs.stages:
        codecs = (codec_between(plan, *link, in_sum=True) for link in compressible_links(route))
        replicas = Replicas(
            groups[programs.stages[0]],
            route,
            next(filter(None, codecs), None),
            channels_last=plan.channels_last,
            group=backend,
        )
        cuts = CutCodec(plan, job.rank, coded)
        stages = LocalStages(programs.stages, check.objective, replicas, tied, cuts)
    limit: float | None = process_memory.limit_bytes(
        job.device, sum(w.nbytes for w in state.weights())
    )
    if planner.cost_model and plan.predicted_peak_bytes:
        limit = planner.cost_model.capacities[job.rank].limit_bytes
    guard = MemoryGuard(job.device, limit, (plan.predicted_peak_bytes or {}).get(job.rank))
    with job.call("comparing the room for larger batches") as call:
        most_rows = planner.workload.rows * min(call.exchange(guard.room))
    return Executor(
        job, programs, stages, guard, Exactness(check, programs, len(call.ranks), most_rows)
    )


def spare_bytes(plan: Plan, planner: Planner) -> float:
    """How much of the host's memory this rank can fill with copies of state, under that plan."""
    job, stated = planner.job, process_memory.stated_limit()
    spare = free_memory("cpu") / (4 * job.transport.hosts.count(job.host))
    if is_gpu(job.device):
        return spare
    if (peak := (plan.predicted_peak_bytes or {}).get(job.rank)) is None:
        return 0.0 if stated else spare  # nobody knows how much of a limit training leaves
    costs = planner.cost_model
    limit = costs.capacities[job.rank].limit_bytes if costs else stated or math.inf
    return min(spare, (limit - peak) / 3)


def _recomputed_runs(plan: Plan, stage: int, planner: Planner) -> list[range]:
    """The runs of layers that a stage recomputes to keep within its budget."""
    workload, costs = planner.workload, planner.cost_model
    if (budget := plan.stages[stage].budget) == 1:
        return []
    graph = workload.graph()
    cuts = [*resolve_starts(graph, [found.start for found in plan.stages]), len(graph.layers)]
    blocks = Blocks(workload.state, graph, workload.example, workload.device)
    first, end = (bisect.bisect_left(blocks.starts, layer) for layer in cuts[stage : stage + 2])
    measured = costs and costs.blocks == len(blocks)
    segments = costs.memory.segments if costs and measured else Segments(measure_footprints(blocks))
    if not (runs := segments.runs(first, end, budget)):
        why = "its layers keep no activations, or have hooks or Python state"
        if first == end:
            why = "it begins and ends inside one block, and only whole ones are recomputed"
        warnings.warn(
            f"Stage {stage} has a budget of {budget:g}, but recomputes nothing: {why}.",
            stacklevel=2,
        )
    starts = [*blocks.starts, len(graph.layers)]
    return [range(starts[run.start], starts[run.stop]) for run in runs]
