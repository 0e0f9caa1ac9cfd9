"""`Trainer`: it owns the optimizer, so it is free to plan, to move state and to recover."""

import contextlib
import math
import multiprocessing.util
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from loftnn.accelerator import DeviceLike, resolve_device
from loftnn.api.generation import generate
from loftnn.comm.job import Job, uncaught_error
from loftnn.configuration import ProcessConfiguration, Recovery, Sites, checked_process
from loftnn.engine import commands
from loftnn.engine.engine import Command, Engine, Settings
from loftnn.engine.optimizer import LocalOptimizer, SchedulerFactory
from loftnn.engine.replanner import Replanner
from loftnn.errors import InputError, LoftError
from loftnn.files import PathLike
from loftnn.graph import quantized
from loftnn.graph.state import ModelState
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions, checked_compression, checked_plan, one_of
from loftnn.recovery.job import RecoverableJob, join
from loftnn.recovery.supervisor import Supervisor
from loftnn.runtime.loss import Loss, Objective
from loftnn.runtime.trace import Trace
from loftnn.serialization import to_json
from loftnn.sites.job import SiteJob
from loftnn.sites.merger import BeginSite, Merge, MergeIfDue, SiteMerger
from loftnn.state.checkpoint import checked_path
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.store import MemoryBudget
from loftnn.state.weights import WeightsLike
from loftnn.trees import map_tensors


class Trainer:
    """Trains `model` on all ranks of the job, with the result of one process.

    Every rank makes the same calls with the same batch. With `data="local"` each passes its own
    samples instead, and one without any calls `follow`. `optimizer` gets this rank's
    (name, parameter) pairs. Without a launcher it trains in one process. A model on meta needs
    `weights`: a hub name, a folder or a safetensors file, or a function that initialises one
    module.

    With `recovery` it outlives lost ranks. With `sites`, each site trains on its own, and all
    that is said here of the job holds for each site.
    """

    _private = True  # a command of LoftNN's may let local samples travel
    _keeps_previous = False  # and keep the checkpoint before the last
    _shared: Mapping[str, str] = {}  # and may have the ranks compare its own settings

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        optimizer: OptimizerFactory,
        *,
        sample: tuple[Any, Any] | None,
        plan: Plan | PlanOptions | None = None,
        scheduler: SchedulerFactory | None = None,
        max_grad_norm: float | None = None,
        loss_weight: Callable[[Any], Any] | None = None,
        data: str = "shared",
        compression: str | None = None,
        weights: WeightsLike | None = None,
        device: DeviceLike | None = None,
        process_config: ProcessConfiguration | None = None,
        recovery: Recovery | None = None,
        sites: Sites | None = None,
        scheduler_interval: str = "step",
    ) -> None:
        _check(recovery, sites)
        if compression and sites and not any(ranks[1:] for ranks in sites.ranks):
            warnings.warn(
                "compression= is for the links inside a site, and each site has one rank. Between "
                "sites, set Sites(compression=), or --sync-compression.",
                stacklevel=2,
            )
        quantized.expose(model)
        process, state, budget = checked_process(process_config), ModelState(model), MemoryBudget()
        job = self._join(
            process, resolve_device(device, process.local_rank), recovery, sites, budget
        )
        distributed = DistributedModel(job, state, weights)
        with distributed.starting():  # from here on, the other ranks hear of a bad argument
            settings = Settings(
                Objective(loss_fn, loss_weight),
                sample,
                one_of(data, "data", ["shared", "local"]),
                checked_plan(plan),
                checked_compression(compression),
                self._private,
                shared=self._shared,
            )
            local_optimizer = LocalOptimizer(
                distributed, optimizer, scheduler, max_grad_norm, scheduler_interval
            )
            self._engine = Engine(distributed, local_optimizer, settings, budget)
            self._runner = _start(self._engine, recovery)
        self._accumulated: list[tuple[Any, Any]] = []
        # With recovery or sites, the other ranks count on this one's last command.
        self._at_exit = None
        if job.recovers or sites:
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=1)

    def _join(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        recovery: Recovery | None,
        sites: Sites | None,
        budget: MemoryBudget,
    ) -> Job:
        if not sites:
            return join(process, device, recovery)
        recovers = bool(recovery) and all(process.rank not in r or r[1:] for r in sites.ranks)
        kind = RecoverableSiteJob if recovers else SiteJob
        return kind(process, device, sites, budget, any_recovers=bool(recovery))

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.optimizer.optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._engine.optimizer.scheduler

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's gradients, over all stages and before clipping."""
        return self._engine.progress.grad_norm

    @property
    def steps(self) -> int:
        return self._engine.progress.steps

    @property
    def ranks(self) -> list[int]:
        """The ranks that train together now, with this one. The lowest has the checkpoints."""
        return list(self._engine.job.global_ranks)

    @property
    def should_stop(self) -> bool:
        """Whether any rank had called `request_stop` before the last step. All ranks agree."""
        return self._engine.stop.agreed

    def request_stop(self) -> None:
        """Makes `should_stop` true after the next step. One rank may call it, in a handler too."""
        self._engine.stop.wanted = True

    def accumulate(self, inputs: Any, targets: Any = None) -> None:
        """Adds a batch of any shape to the next step, as if the two were one batch.

        It keeps a copy, which runs in that step.
        """
        self._accumulated.append(map_tensors(Tensor.clone, (inputs, targets)))

    def step(self, inputs: Any, targets: Any = None) -> float:
        """One optimizer step on the batch. Every rank gets the whole batch's loss."""
        samples, self._accumulated = (*self._accumulated, (inputs, targets)), []
        loss = float(self._run(commands.Step(samples)))
        if isinstance(self._engine.job, RecoverableSiteJob):
            self._runner.run(MergeIfDue())
        return loss

    def step_scheduler(self, metric: float | None = None) -> None:
        """Steps a scheduler whose interval is "manual". All ranks call this."""
        self._run(commands.StepScheduler(None if metric is None else float(metric)))

    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """The batch's loss in eval mode, on every rank."""
        return float(self._run(commands.Evaluate(((inputs, targets),))))

    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode, for this rank's inputs."""
        return self._run(commands.Predict(((inputs, None),)))

    def generate(self, input_ids: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """What the model's own `generate` gives, on every rank with data. All of those call this.

        Each token costs a forward pass over the whole text.
        """
        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        return generate(self._engine, self._run, input_ids, options)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this.

        With sites, it first calls `merge`.
        """
        self._merge_first()
        return dict(self._run(commands.GatherState()))

    def merge(self, wait_seconds: float = 0.0) -> bool:
        """With sites: waits for those in contact to call it too, and merges with them.

        It waits that long for the others' next contact. True if all sites then have one model.
        """
        if not isinstance(self._engine.job, SiteJob):
            raise InputError("merge() is for a Trainer with sites=. Other ranks have one model.")
        if not (isinstance(wait_seconds, (int, float)) and 0 <= wait_seconds < math.inf):
            raise InputError(f"wait_seconds is {wait_seconds!r}. Give a number of 0 or more.")
        return bool(self._run(Merge(wait_seconds)))

    def save(self, path: PathLike, extra: Any = None) -> None:
        """Writes a checkpoint into that folder, on the lowest rank. All ranks call this.

        `extra` is the script's own, such as its epoch: numbers and strings in lists and dicts.
        """
        self._run(
            commands.Save(str(checked_path(path)), to_json(extra, "extra"), self._keeps_previous)
        )

    def save_pretrained(self, path: PathLike) -> None:
        """Writes a folder for `from_pretrained`, on the lowest rank. All ranks call this.

        For a peft model it writes the adapter.
        """
        self._merge_first()
        self._run(commands.SavePretrained(str(checked_path(path))))

    def load(self, path: PathLike) -> Any:
        """Goes on from a checkpoint of any plan, and gives its `extra`. All ranks call this."""
        extra = self._run(commands.Load(str(checked_path(path))))
        self._accumulated = []
        return extra

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Records the steps inside a `with` block, which every rank enters."""
        if self._engine.tracer is not None:
            raise InputError("A trace is already under way. End its `with` block first.")
        trace = Trace([], None)
        self._run(commands.StartTrace())
        try:
            yield trace
            vars(trace).update(vars(self._run(commands.EndTrace())))
        finally:
            self._engine.tracer = None

    def follow(self) -> None:
        """On a rank without data: serves the other ranks' calls until they close or exit."""
        if not self._engine.follows:
            raise InputError("follow() is for a rank with data='local' and sample=None.")
        while self._runner.run(commands.Follow()) is not commands.CLOSED:
            pass
        self._leave()

    def close(self) -> None:
        """Leaves the job. With sites, it first calls `merge`."""
        try:
            if self._at_exit and not self._engine.follows:
                # A fault that ends the job has been raised already, by the call that it hit.
                with contextlib.suppress(LoftError):
                    self._merge_first()
                    self._runner.run(commands.Close())
        finally:
            self._leave()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        if not isinstance(error, SystemExit):
            self._engine.job.abort(error)
        self._leave()

    def _run(self, command: Command) -> Any:
        self._engine.follow_changes()
        return self._runner.run(command)

    def _merge_first(self) -> None:
        job = self._engine.job
        if isinstance(job, SiteJob) and job.sites.ranks[1:] and not self._engine.is_half_loaded:
            self._runner.run(Merge(0.0))

    def _exit(self) -> None:
        self.__exit__(None, uncaught_error(), None)

    def _leave(self) -> None:
        if self._at_exit:
            self._at_exit.cancel()
        self._runner, self._at_exit = self._engine, None  # a closed job has nothing to recover
        self._engine.model.close()


class RecoverableSiteJob(SiteJob, RecoverableJob):
    """A site that outlives the loss of its devices."""


def _start(engine: Engine, recovery: Recovery | None) -> Engine | Supervisor:
    """Adds the hooks, and applies the first plan. Gives what runs the commands from then on."""
    job, requested, supervisor = engine.job, engine.settings.requested_plan, None
    if recovery and isinstance(job, RecoverableJob):
        supervisor = Supervisor(engine, job, recovery)
    if isinstance(requested, PlanOptions) and (recovery or not requested.cluster):
        engine.hooks.append(Replanner(engine, requested))
    if isinstance(job, SiteJob):
        engine.hooks.append(SiteMerger(engine, job))
    (supervisor or engine).start()
    if isinstance(job, SiteJob) and not job.rejoining:
        (supervisor or engine).run(BeginSite())
    return supervisor or engine


def _check(recovery: Any, sites: Any) -> None:
    for name, value, kind in (("recovery", recovery, Recovery), ("sites", sites, Sites)):
        if not (value is None or isinstance(value, kind)):
            raise InputError(f"{name} must be a loftnn.{kind.__name__} or None, not {value!r}.")
