"""The engine behind a `Trainer`: all that a training holds, and the commands that act on it."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from loftnn import process_memory, serialization
from loftnn.engine.applying import CheckedPlan, build_executor, check_plan, spare_bytes
from loftnn.engine.hooks import StepHook, StopRequest
from loftnn.engine.local_data import LocalData
from loftnn.engine.modes import Modes
from loftnn.engine.optimizer import LocalOptimizer
from loftnn.engine.planner import Planner, with_global_ranks, with_group_ranks
from loftnn.engine.progress import Progress
from loftnn.engine.rehearsal import against_one_device
from loftnn.errors import CheckpointError, InputError
from loftnn.graph.capture import CaptureCache
from loftnn.plan import Plan, PlanOptions, Stage
from loftnn.runtime.executor import Executor
from loftnn.runtime.loss import Objective
from loftnn.runtime.split_check import SplitCheck
from loftnn.runtime.trace import Tracer
from loftnn.runtime.work import GlobalBatch, Workload, split_sample
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.store import MemoryBudget

_Hook = TypeVar("_Hook", bound=StepHook)
_COMMANDS: list[type] = []


@dataclass(frozen=True)
class Command(abc.ABC):
    """An operation of all ranks, as a value. Running it makes one or more calls.

    Followers receive it, and recovery runs it again if a loss interrupts it. A subclass with
    fields is a frozen dataclass too, and they must be values that `serialization` can encode.
    """

    name: ClassVar[str]  # for error messages
    needs_state: ClassVar[bool] = True  # if so, it is refused after a load that failed halfway
    read_only: ClassVar[bool] = False  # if so, a recovery may run it again after it has returned

    def __init_subclass__(cls) -> None:
        _COMMANDS.append(cls)

    @abc.abstractmethod
    def run(self, engine: "Engine") -> Any:
        """Does this rank's part, and gives what the script gets."""

    def announce(self, local_data: LocalData) -> "Command":
        """With local data, tells the other ranks of this command. Gives the one to run."""
        local_data.announce(self.name, self.to_json())
        return self

    def to_json(self) -> Any:
        return serialization.to_json(self, classes=_COMMANDS)

    @staticmethod
    def from_json(data: Any) -> "Command":
        command: Command = serialization.from_json(data, classes=_COMMANDS)
        return command


@dataclass(frozen=True)
class Settings:
    """What the script has asked for. A rank without a `sample` is a follower."""

    objective: Objective
    sample: Any
    data: str
    requested_plan: Plan | PlanOptions
    compression: str | None
    private: bool = True  # whether plans keep local samples on their ranks
    may_replan: bool = True  # whether the optimizer can follow another plan
    shared: Mapping[str, str] = field(default_factory=dict)  # what else all ranks must agree on


class Engine:
    """Runs commands on the ranks that are there now. Every rank has one."""

    # These are set for each new plan. `plan` has the ranks' numbers in the whole job.
    executor: Executor
    plan: Plan

    def __init__(
        self,
        model: DistributedModel,
        optimizer: LocalOptimizer,
        settings: Settings,
        budget: MemoryBudget,
    ) -> None:
        self.model, self.optimizer, self.settings, self.budget = model, optimizer, settings, budget
        self.job, self.state, self.follows = model.job, model.state, settings.sample is None
        self.progress = Progress(model.seed, run=self.job.transport.name)
        self.holds_version = False  # whether the model and the optimizer are at `progress.version`
        self._captures = CaptureCache(self.state, self.job.device)
        self.check = SplitCheck(self._captures, settings.objective, lambda: [optimizer.factory])
        self.planner = Planner(self.job, settings.compression, self.check)
        self.first_modes = Modes.of(model)
        self.hooks: list[StepHook] = []
        self.statuses: list[Any] | None = None  # of each hook, from the last step
        self.stop = StopRequest()
        self.local_data: LocalData | None = None
        self.tracer: Tracer | None = None
        self.last_checkpoint: Path | None = None  # that this job has saved or loaded
        self.saved_at, self.saved_version = 0.0, 0  # of that; its time never runs backwards
        self.is_half_loaded = False

    def run(self, command: Command) -> Any:
        """Every rank calls this with the same kind of command, in the same order."""
        if self.local_data:
            command = command.announce(self.local_data)
        if self.is_half_loaded and command.needs_state:
            with self.job.call(command.name):
                raise CheckpointError(
                    f"A load has failed halfway, so the weights are mixed, and {command.name} is "
                    "refused. Load a checkpoint again."
                )
        return command.run(self)

    def follow_changes(self) -> None:
        """Takes up what the script has changed in the model, or refuses it."""
        unable = "a recovery would repeat earlier steps with it" if self.job.recovers else None
        if self.model.has_followers:
            unable = "the ranks without data cannot follow that"
        if self.state.follow_changes(unable):
            self.first_modes = self.first_modes._replace(training=Modes.of(self.model).training)

    def hook(self, kind: type[_Hook]) -> _Hook:
        return next(hook for hook in self.hooks if isinstance(hook, kind))

    def agree_on_data(self) -> None:
        """Agrees with the current ranks on who has data.

        All call it at the start and after each change of membership, and then apply a plan.
        """
        sample, shared = self.settings.sample, self.settings.data == "shared"
        with self.job.call(
            "starting", {"data": self.settings.data, **self.settings.shared}
        ) as call:
            if shared and sample is None:
                raise InputError("A rank without a sample needs data='local', on every rank.")
            if shared:
                self.planner.sample = GlobalBatch(*split_sample(sample, self._captures))
                self.planner.workload = Workload(self._captures, self.planner.sample.inputs)
            self.check.share(call)
        if not shared:
            self.local_data = LocalData(self.model, self.optimizer, sample, self._captures)
            example = self.planner.sample = self.local_data.example
            self.model.has_followers = len(self.local_data.data_ranks) < len(self.job.global_ranks)
            assert example.local is not None
            rows = dict(example.local.counts) if self.settings.private else None
            self.planner.workload = Workload(self._captures, example.inputs, local_rows=rows)
        self.statuses = None
        self.tracer = self.tracer and Tracer(self.job.transport)

    def start(self) -> None:
        """Every rank calls this once. It makes or checks the first plan, and applies it."""
        self.agree_on_data()
        requested, factory = self.settings.requested_plan, self.optimizer.factory
        if isinstance(requested, Plan):
            if self.job.recovers:  # the survivors of a loss will need a plan of their own
                self.planner.measure(PlanOptions(), factory, requested.channels_last)
            plan = with_group_ranks(requested, self.job)
        elif len(self.job.global_ranks) == 1 and not (
            process_memory.stated_limit(requested.memory_limit)
            or requested.cluster
            or process_memory.limit_bytes(
                self.job.device, sum(w.nbytes for w in self.state.weights())
            )
        ):  # there is nothing to choose
            microbatches = requested.num_microbatches or 1
            plan = Plan([Stage(0, [0])], microbatches, compression=requested.compression)
        else:
            plan = self.best_plan(requested)
            if self.settings.may_replan:
                self.check.planned_for = self.check.restrictions
        self.take_up(plan)

    def best_plan(self, options: PlanOptions, channels_last: bool | None = None) -> Plan:
        """Every rank calls this. It measures and searches, and tries a plan that is in doubt."""
        plan = self.planner.plan(options, self.optimizer.factory, channels_last=channels_last)
        if verdict := against_one_device(plan, self.planner, options):
            plan = verdict.plan
        return self.planner.log(plan)

    def take_up(self, plan: Plan) -> None:
        """Every rank calls this. It moves the weights to where that plan has them."""
        checked = check_plan(plan, self.planner)
        self.model.place(checked.programs.holders, checked.programs.borrowed)
        self.apply_plan(checked)
        self.optimizer.build()
        self.holds_version = True

    def apply_plan(self, checked: CheckedPlan) -> None:
        """Runs batches under that plan from now on. Its state must be in place."""
        self.executor = build_executor(checked, self.planner, self.check)
        self.plan = with_global_ranks(self.executor.plan, self.job.global_ranks)
        self.budget.resize(spare_bytes(self.executor.plan, self.planner))
