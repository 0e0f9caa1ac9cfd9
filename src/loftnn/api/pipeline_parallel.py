"""The pipeline wrappers, for scripts that keep their own loop and optimizer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.accelerator import DeviceLike
from loftnn.api.wrapper import Wrapper, distribute
from loftnn.configuration import (
    HybridPipelineConfiguration,
    PipelineConfiguration,
    ProcessConfiguration,
)
from loftnn.engine.applying import build_executor, check_plan
from loftnn.engine.leveling import level_replicas
from loftnn.engine.own_loop import OwnLoop
from loftnn.engine.planner import Planner
from loftnn.engine.progress import Progress
from loftnn.errors import InputError, PlanError
from loftnn.graph.capture import CaptureCache
from loftnn.plan import (
    Plan,
    PlanOptions,
    Stage,
    checked_compression,
    listed,
    shares_of,
    whole_number,
)
from loftnn.runtime.executor import Executor
from loftnn.runtime.loss import Objective
from loftnn.runtime.optimizer_needs import factory_like
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.work import Purpose, Work, Workload
from loftnn.state.distributed_model import DistributedModel
from loftnn.types import Device, Worker

Allocation = Sequence[Mapping[Worker, int] | Mapping[int, int]]


class _Pipelined(Wrapper):
    """A wrapper that runs forward and backward under a plan, and leaves the rest to the script."""

    def __init__(self, model: DistributedModel, config: Any, kind: type[Any]) -> None:
        super().__init__(model)
        if not isinstance(config, kind):
            raise InputError(f"The configuration must be a loftnn.{kind.__name__}, not {config!r}.")
        self._microbatches: int = config.num_microbatches
        self._size, self._progress = len(model.job.global_ranks), Progress(model.seed)
        objective, self._loop = Objective(config.loss_fn, config.loss_weight), OwnLoop(model)
        sample, captures = config.microbatch_sample, CaptureCache(model.state, model.job.device)
        loop = self._loop
        check = SplitCheck(captures, objective, lambda: list(map(factory_like, loop.optimizers())))
        self._planner = Planner(
            model.job, checked_compression(config.compression), check, own_loop=True
        )
        self._planner.workload = Workload(captures, captures.read(sample), self._microbatches)
        self._executor: Executor | None = None

    def forward(self, inputs: Any, targets: Any = None) -> tuple[Any, Tensor | None]:
        """Every rank passes the same batch, and gets (outputs, the whole batch's loss).

        In train mode this also runs backward, and adds to `.grad`. The outputs are this rank's
        rows on the last stage, and None elsewhere. Evaluation without targets has no loss.
        """
        model, executor = self._model, self._executor
        assert executor is not None
        model.state.follow_changes()
        backward = model.state.model.training and torch.is_grad_enabled()
        purpose = Purpose.TRAINING if backward else Purpose.EVALUATION
        batch = executor.shared_batch(purpose, inputs, targets, backward or targets is not None)
        seed = self._progress.next_seed(backward)
        work = Work(purpose, batch, seed, keep_outputs=True, loaded=model.loaded)
        if backward:
            level_replicas(model, self._progress.steps)
            work = replace(work, optimizer=self._loop.description(), with_norm=self._loop.scales)
        result = executor.run(work)
        self._loop.spread_overflow(result.gradient_norm)
        model.loaded, self._progress = None, self._progress.after_batch(backward)
        if result.loss is None:
            return result.outputs, None
        loss = torch.tensor(result.loss, dtype=result.loss_dtype, device=model.job.device)
        return result.outputs, loss

    def cleanup(self) -> None:
        """Leaves the job. A script that ends without this leaves it cleanly too."""
        self._loop.close()
        super().cleanup()

    def _apply_plan(self, plan: Plan) -> None:
        checked = check_plan(plan, self._planner)
        self._model.place(checked.programs.holders, checked.programs.borrowed)
        self._executor = build_executor(checked, self._planner, self._planner.check)


def _starts(split_points: Sequence[int | str] | None) -> list[int | str]:
    points = () if split_points is None else listed(split_points, "split_points")
    for point in points:
        if not isinstance(point, str):
            whole_number(point, "A split point", 0)
    return [0] if points == (0,) else [0, *points]


class PipelineParallel(_Pipelined):
    """One stage on each rank. Without split points, the cuts are measured and balanced."""

    def __init__(
        self,
        model: nn.Module,
        process_config: ProcessConfiguration,
        pipeline_config: PipelineConfiguration,
        device: DeviceLike = Device.cpu,
    ) -> None:
        distributed = distribute(model, process_config, device)
        with distributed.starting():
            super().__init__(distributed, pipeline_config, PipelineConfiguration)
            starts, ranks = _starts(pipeline_config.split_points), self._size
            if len(starts) == 1 and ranks > 1:
                options = PlanOptions(num_microbatches=self._microbatches, parallelism="pipeline")
                plan = self._planner.log(self._planner.plan(options))
            elif len(starts) == ranks:
                plan = Plan(
                    [Stage(start, [n]) for n, start in enumerate(starts)], self._microbatches
                )
            else:
                raise PlanError(
                    f"The split points {starts[1:]} make {len(starts)} stages, and the job has "
                    f"{ranks} ranks. Give {ranks - 1} split points, or None to have them chosen."
                )
            self._apply_plan(plan)


class HybridPipelineParallel(_Pipelined):
    """Any stage on any number of ranks. Call `compute_plan`, and then `prepare_schedule`."""

    def __init__(
        self,
        model: nn.Module,
        process_config: ProcessConfiguration,
        hybrid_pipeline_config: HybridPipelineConfiguration,
        device: DeviceLike = Device.cpu,
    ) -> None:
        distributed = distribute(model, process_config, device)
        with distributed.starting():
            super().__init__(distributed, hybrid_pipeline_config, HybridPipelineConfiguration)
            self._algorithm = str(hybrid_pipeline_config.planner)
            self._computed: Plan | None = None

    def forward(self, inputs: Any, targets: Any = None) -> tuple[Any, Tensor | None]:
        if self._executor is None:
            self.prepare_schedule(*self.compute_plan())
        return super().forward(inputs, targets)

    def compute_plan(
        self, use_ambp: bool = True, batch_size_limits: Sequence[int] = ()
    ) -> tuple[list[int], list[int], list[dict[Worker, int]], list[float]]:
        """Every rank calls this, and gets the same arguments for `prepare_schedule`.

        The plan keeps rank order, and gives every rank parameters and samples.
        """
        limits = [
            whole_number(limit, "A batch size limit", 1)
            for limit in listed(batch_size_limits, "batch_size_limits")
        ]
        if limits and len(limits) != self._size:
            raise PlanError(
                f"batch_size_limits has {len(limits)} entries. Give one for each of the "
                f"{self._size} ranks, or none."
            )
        options = PlanOptions(self._algorithm, self._microbatches, use_ambp=use_ambp)
        plan = self._computed = self._planner.log(self._planner.plan(options, row_limits=limits))
        cost_model = self._planner.cost_model
        rows = self._planner.workload.rows // self._microbatches
        assert cost_model is not None
        seconds = [cost_model.whole_seconds(rank, rows) for rank in range(self._size)]
        workers = [
            Worker(
                rank,
                min(seconds) / seconds[rank],
                limits[rank] if limits else rows,
                int(capacity.limit_bytes),
            )
            for rank, capacity in enumerate(cost_model.capacities)
        ]
        return (
            [int(stage.start) for stage in plan.stages[1:]],
            [stage.ranks[0] for stage in plan.stages[1:]],
            [
                {workers[r]: int(n) for r, n in zip(stage.ranks, shares_of(stage), strict=True)}
                for stage in plan.stages
            ],
            [stage.budget for stage in plan.stages],
        )

    def prepare_schedule(
        self,
        split_points: Sequence[int | str],
        device_groups: Sequence[int],
        samples_allocated: Allocation,
        budgets: Sequence[float] | None = (),
    ) -> None:
        """Applies a plan. All ranks pass the same arguments, and build the optimizer afterwards."""
        starts, size = _starts(split_points), self._size
        groups = [
            whole_number(g, "A device group", 0) for g in listed(device_groups, "device_groups")
        ]
        bounds = [0, *([] if groups == [0] else groups), size]
        if len(starts) > size:
            raise PlanError(
                f"The split points {starts[1:]} make {len(starts)} stages, and the job has {size} "
                f"ranks. Give at most {size - 1} split points."
            )
        if len(bounds) != len(starts) + 1 or any(a >= b for a, b in itertools.pairwise(bounds)):
            raise PlanError(
                f"device_groups is {groups}. For {len(starts)} stages it takes {len(starts) - 1} "
                f"rising ranks from 1 to {size - 1}: the first rank of each stage after the first."
            )
        allocations = listed(samples_allocated, "samples_allocated")
        budgets = listed(budgets or [1.0] * len(starts), "budgets")
        for name, values in (("samples_allocated", allocations), ("budgets", budgets)):
            if len(values) != len(starts):
                raise PlanError(
                    f"{name} has {len(values)} entries. Give one for each of {len(starts)} stages."
                )
        stages = [
            Stage(starts[n], ranks, _shares(n, ranks, allocations[n]), budgets[n])
            for n, ranks in enumerate(itertools.starmap(range, itertools.pairwise(bounds)))
        ]
        plan = Plan(stages, self._microbatches)
        if self._computed and _layout(self._computed) == _layout(plan):
            plan = self._computed  # it also knows how many to keep in flight
        self._apply_plan(plan)


def _layout(plan: Plan) -> Any:
    return [(stage.start, stage.ranks, stage.shares, stage.budget) for stage in plan.stages]


def _shares(stage: int, ranks: range, allocation: Any) -> list[int]:
    by_rank = {}
    if isinstance(allocation, Mapping):
        by_rank = {getattr(key, "rank", key): count for key, count in allocation.items()}
    if set(by_rank) != set(ranks) or len(by_rank) != len(allocation):
        raise PlanError(
            f"samples_allocated[{stage}] is {allocation!r}, but that stage has the ranks "
            f"{list(ranks)}. Give a dict from each of those to its samples of a microbatch."
        )
    return [by_rank[rank] for rank in ranks]
