"""Settling by measurement whether a plan beats the best device alone.

Both plans run for real, over the real links, but on stand-in weights. So nothing has to move, and
the model and the script's loss function see nothing of it.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loftnn import process_memory
from loftnn.engine.applying import build_executor, check_plan
from loftnn.engine.planner import Planner, planning_rank
from loftnn.graph.inputs import Batch
from loftnn.graph.sandbox import StandIns
from loftnn.plan import Plan, PlanOptions, from_json, ranks_of, to_json
from loftnn.planning.ambp import MemoryFitter
from loftnn.planning.cost_model import Problem
from loftnn.planning.restrictions import Restrictions
from loftnn.planning.schedule import Op
from loftnn.planning.search import find_plan, seconds_of
from loftnn.planning.simulator import Simulator
from loftnn.progress_bar import progress
from loftnn.runtime.executor import Executor
from loftnn.runtime.loss import Objective
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.trees import tensors_in
from loftnn.units import format_seconds

_CLOSE = 1.35  # a smaller predicted gain may be the error of the prediction
_CLEAR = 1.2  # a larger measured ratio needs no second round
_LEAST_GAIN = 1.05  # for which more devices are used, with all that can go wrong on them
_ROUNDS, _MOST_SECONDS = 3, 30.0


class Verdict(NamedTuple):
    """The plan to go on with, and the measured step time of the one that was in question."""

    plan: Plan
    questioned_seconds: float


def against_one_device(plan: Plan, planner: Planner, options: PlanOptions) -> Verdict | None:
    """Every rank calls this. It gives None if the plan is clearly better, or nothing else fits."""
    if options.parallelism != "hybrid" or options.cluster or len(ranks_of(plan)) == 1:
        return None
    if not planner.cost_model or planner.check.restrictions.collective:
        return None
    problem = planner.problem(replace(options, parallelism="none"))
    if not (alone := _close_rival(plan, planner, problem)):
        return None
    with progress("Trying the plan beside one device"):
        ours, theirs = _rehearse([plan, alone], planner, problem)
    remark = (
        f"Measured on stand-in weights: {format_seconds(theirs)} a step on one device, and "
        f"{format_seconds(ours)} under the best plan with more."
    )
    chosen = plan if _LEAST_GAIN * ours < theirs else planner.search(problem)
    remark += "" if chosen is plan else " So one device trains alone."
    seconds, text = ours if chosen is plan else theirs, f"{chosen.explanation}\n{remark}"
    return Verdict(replace(chosen, predicted_step_seconds=seconds, explanation=text), ours)


def _close_rival(plan: Plan, planner: Planner, problem: Problem) -> Plan | None:
    """The plan for one device, if it is nearly as quick and all ranks have room to try both."""
    with planner.job.call("looking for a rival plan") as call:
        rank = planning_rank(problem)
        found = find_plan(problem, quick=True) if call.rank == rank else None
        close = found and seconds_of(found) < _CLOSE * seconds_of(plan)
        if not (given := call.exchange(found and close and to_json(found))[rank]):
            return None
        alone = replace(from_json(given, "The planner's plan"), channels_last=plan.channels_last)
        capacity = problem.cost_model.capacities[call.rank]
        peak = max(MemoryFitter(p, problem).peak_bytes()[call.rank] for p in (plan, alone))
        needed = peak - capacity.base_bytes + process_memory.held_bytes(call.device)
        fits = needed <= capacity.limit_bytes and not any(stage.shard for stage in plan.stages)
        return alone if all(call.exchange(bool(fits))) else None


def _rehearse(plans: Sequence[Plan], planner: Planner, problem: Problem) -> list[float]:
    """The seconds of a step under each plan, which are the same on every rank."""
    workload, state = planner.workload, planner.workload.state
    check = SplitCheck(workload.captures, Objective(_stand_in_loss, lambda _: 1))
    check.is_off, check.restrictions = (
        True,
        Restrictions(coupled=planner.check.restrictions.coupled),
    )
    checked = [check_plan(plan, planner) for plan in plans]
    inputs = workload.example.resized(workload.rows, workload.example.tensors[0].device)
    work = Work(Purpose.TRAINING, GlobalBatch(inputs, Batch.of_targets(None, inputs)), seed=0)
    updates = [_update_seconds(plan, problem) for plan in plans]

    def step_seconds(executor: Executor) -> float:
        start = time.perf_counter()
        executor.run(work)
        for weight in state.weights():
            weight.grad = None
        with planner.job.call("timing a plan") as call:
            return float(call.exchange(time.perf_counter() - start)[0])

    with StandIns(state, workload.device).installed(keep_frozen=True):
        for name in {name for one in checked for name in one.programs.owned}:
            state[name].data = state[name].data.clone()  # they share their memory
        executors = [build_executor(one, planner, check) for one in checked]
        spent, rounds = sum(map(step_seconds, executors)), list[list[float]]()  # to warm up
        while True:
            rounds.append([step_seconds(e) + n for e, n in zip(executors, updates, strict=True)])
            best, spent = list(map(min, zip(*rounds, strict=True))), spent + sum(rounds[-1])
            if len(rounds) == _ROUNDS or spent > _MOST_SECONDS or max(best) > _CLEAR * min(best):
                return best


def _update_seconds(plan: Plan, problem: Problem) -> float:
    """What the optimizer is predicted to add to a step."""
    spans = Simulator(plan, problem.cost_model, problem.rows).run().spans
    lead = plan.stages[0].ranks[0]
    return next(s.seconds for s in spans if s.instruction.op is Op.UPDATE and s.rank == lead)


def _stand_in_loss(outputs: Any, _targets: None) -> Tensor:
    """It costs about what a cross-entropy does."""
    trained = [output for output in tensors_in(outputs) if output.requires_grad]
    return sum(
        (x.log_softmax(-1).mean() for x in trained),
        torch.zeros((), device="cpu", requires_grad=True),
    )
