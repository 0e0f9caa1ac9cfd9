"""`Trainer`: it owns the optimizer, so it is free to plan, to move state and to recover."""

import contextlib
import math
import multiprocessing.util
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from loftnn.accelerator import DeviceLike, resolve_device
from loftnn.comm.job import Job, uncaught_error
from loftnn.configuration import ProcessConfiguration, Recovery, Sites, checked_process
from loftnn.engine import commands
from loftnn.engine.engine import Engine, Settings
from loftnn.engine.optimizer import LocalOptimizer, SchedulerFactory
from loftnn.engine.replanner import Replanner
from loftnn.errors import InputError, LoftError, PlanError
from loftnn.files import PathLike
from loftnn.graph.state import ModelState
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions, checked_compression, one_of
from loftnn.recovery.job import RecoverableJob
from loftnn.recovery.supervisor import Supervisor
from loftnn.runtime.loss import Loss, Objective
from loftnn.runtime.trace import Trace
from loftnn.serialization import to_json
from loftnn.sites.job import SiteJob
from loftnn.sites.merger import Merge, SiteMerger
from loftnn.state.checkpoint import checked_path
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.store import MemoryBudget
from loftnn.state.weights import WeightsLike


class Trainer:
    """Trains `model` on all ranks of the job, with the result of one process.

    Every rank makes the same calls with the same batch. With `data="local"` each passes its own
    samples instead, and one without any calls `follow`. `optimizer` gets this rank's
    (name, parameter) pairs. Without a launcher it trains in one process. A model on meta needs
    `weights`: a safetensors path, or a function that initialises one module.

    With `recovery` it outlives lost ranks. With `sites`, each site trains on its own, and all
    that is said here of the job holds for each site.
    """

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
    ) -> None:
        _check(recovery, sites)
        process, state, budget = checked_process(process_config), ModelState(model), MemoryBudget()
        device = resolve_device(device, process.local_rank)
        if sites:
            job: Job = SiteJob(process, device, sites, budget)
        else:
            job = (RecoverableJob if recovery and process.world_size > 1 else Job)(process, device)
        distributed = DistributedModel(job, state, weights)
        with distributed.starting():  # from here on, the other ranks hear of a bad argument
            settings = Settings(
                Objective(loss_fn, loss_weight),
                sample,
                one_of(data, "data", ["shared", "local"]),
                _checked_plan(plan),
                checked_compression(compression),
            )
            local_optimizer = LocalOptimizer(distributed, optimizer, scheduler, max_grad_norm)
            self._engine = Engine(distributed, local_optimizer, settings, budget)
            self._runner = _start(self._engine, recovery)
        # With recovery or sites, the other ranks count on this one's last command.
        self._at_exit = None
        if job.recovers or sites:
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=1)

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.optimizer.optimizer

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

    def step(self, inputs: Any, targets: Any = None) -> float:
        """One optimizer step on the batch. Every rank gets the whole batch's loss."""
        return float(self._runner.run(commands.Step(inputs, targets)))

    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """The batch's loss in eval mode, on every rank."""
        return float(self._runner.run(commands.Evaluate(inputs, targets)))

    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode, for this rank's inputs."""
        return self._runner.run(commands.Predict(inputs))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this.

        With sites, it first calls `merge`.
        """
        return dict(self._runner.run(commands.GatherState()))

    def merge(self, wait_seconds: float = 0.0) -> bool:
        """With sites: waits for those in contact to call it too, and merges with them.

        It waits that long for the others' next contact. True if all sites then have one model.
        """
        if not isinstance(self._engine.job, SiteJob):
            raise InputError("merge() is for a Trainer with sites=. Other ranks have one model.")
        if not (isinstance(wait_seconds, (int, float)) and 0 <= wait_seconds < math.inf):
            raise InputError(f"wait_seconds is {wait_seconds!r}. Give a number of 0 or more.")
        return bool(self._runner.run(Merge(wait_seconds)))

    def save(self, path: PathLike, extra: Any = None) -> None:
        """Writes a checkpoint into that folder, on the lowest rank. All ranks call this.

        `extra` is the script's own, such as its epoch: numbers and strings in lists and dicts.
        """
        self._runner.run(commands.Save(str(checked_path(path)), to_json(extra, "extra")))

    def load(self, path: PathLike) -> Any:
        """Goes on from a checkpoint of any plan, and gives its `extra`. All ranks call this."""
        return self._runner.run(commands.Load(str(checked_path(path))))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Records the steps inside a `with` block, which every rank enters."""
        if self._engine.tracer is not None:
            raise InputError("A trace is already under way. End its `with` block first.")
        trace = Trace([], None)
        self._runner.run(commands.StartTrace())
        try:
            yield trace
            vars(trace).update(vars(self._runner.run(commands.EndTrace())))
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

    def _exit(self) -> None:
        self.__exit__(None, uncaught_error(), None)

    def _leave(self) -> None:
        if self._at_exit:
            self._at_exit.cancel()
        self._runner, self._at_exit = self._engine, None  # a closed job has nothing to recover
        self._engine.model.close()


def _start(engine: Engine, recovery: Recovery | None) -> Engine | Supervisor:
    """Adds the hooks, and applies the first plan. Gives what runs the commands from then on."""
    job, requested, supervisor = engine.job, engine.settings.requested_plan, None
    if recovery and isinstance(job, RecoverableJob):
        supervisor = Supervisor(engine, job, recovery)
    if isinstance(requested, PlanOptions) and (recovery or not requested.cluster):
        engine.hooks.append(Replanner(engine, requested))
    (supervisor or engine).start()
    if isinstance(job, SiteJob):
        engine.hooks.append(SiteMerger(engine, job))
    return supervisor or engine


def _check(recovery: Any, sites: Any) -> None:
    for name, value, kind in (("recovery", recovery, Recovery), ("sites", sites, Sites)):
        if not (value is None or isinstance(value, kind)):
            raise InputError(f"{name} must be a loftnn.{kind.__name__} or None, not {value!r}.")
    if recovery and sites:
        raise InputError(
            "recovery= and sites= cannot be combined. The other sites outlive a lost one anyway: "
            "save checkpoints, and restart that site from its last."
        )


def _checked_plan(plan: Any) -> Plan | PlanOptions:
    if not (plan is None or isinstance(plan, (Plan, PlanOptions))):
        raise PlanError(f"plan must be a loftnn.Plan, a loftnn.PlanOptions or None, not {plan!r}.")
    return plan or PlanOptions()
