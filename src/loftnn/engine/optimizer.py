"""The caller's optimizer and scheduler, built for this rank's parameters under any plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from loftnn.engine import param_groups as groups
from loftnn.engine.param_groups import Change, Record
from loftnn.errors import CheckpointError, InputError
from loftnn.measure.optimizers import OptimizerFactory, enable_fused_adam
from loftnn.plan import one_of, positive_norm
from loftnn.runtime.clipping import clip
from loftnn.runtime.optimizer_needs import needs_closure
from loftnn.runtime.ownership import Rows
from loftnn.serialization import from_json, to_json
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.transfer import Entry, Read

SchedulerFactory = Callable[[Optimizer], LRScheduler]


class LocalOptimizer:
    """Builds, steps and restores this rank's optimizer, which stays one object under every plan."""

    def __init__(
        self,
        model: DistributedModel,
        optimizer: OptimizerFactory,
        scheduler: SchedulerFactory | None,
        max_grad_norm: float | None,
        scheduler_interval: str = "step",
    ) -> None:
        if not callable(optimizer) or not (scheduler is None or callable(scheduler)):
            raise InputError(
                "optimizer and scheduler must be functions that build them, since a rank's "
                "parameters are known only after planning: "
                "lambda named: torch.optim.AdamW(named, lr=3e-4)."
            )
        self._model, self.factory, self._scheduler_factory = model, optimizer, scheduler
        self._max_norm = (
            None if max_grad_norm is None else positive_norm(max_grad_norm, "max_grad_norm")
        )
        interval = one_of(scheduler_interval, "scheduler_interval", ["step", "manual"])
        self._is_manual = interval == "manual"
        if self._is_manual and scheduler is None:
            raise InputError("scheduler_interval='manual' needs scheduler=. Add that, or drop it.")
        self._optimizer: Optimizer | None = None
        self._scheduler: LRScheduler | None = None
        self._placeholder = nn.Parameter(torch.empty(0, 0, device=model.job.device))
        self._stepped_options: list[groups.Options] = []  # as the last step left them

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None
        return self._optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._scheduler

    def forget_state(self) -> None:
        if self._optimizer is not None:
            self._optimizer.state.clear()

    def build(self) -> None:
        """Builds the optimizer and the scheduler for the parameters that this rank holds now."""
        fresh = self._fresh()
        if self._optimizer is None:
            self._optimizer = fresh
            fresh.register_step_pre_hook(_lay_out_state)
        else:  # the script's hooks stay, and so does what a scheduler has put around `step`
            own = {k: v for k, v in vars(fresh).items() if k != "step" and "_hooks" not in k}
            self._optimizer.__class__ = type(fresh)
            vars(self._optimizer).update(own)
        if self._scheduler_factory:
            scheduler = self._scheduler_factory(self._optimizer)
            self._scheduler = self._scheduler or scheduler  # a script may have kept the first
            self._scheduler.__class__, self._scheduler.__dict__ = type(scheduler), vars(scheduler)
        self._built_groups = len(self._optimizer.param_groups)
        self._stepped_options = self._options()

    def check_rebuildable(self) -> None:
        if len(self.optimizer.param_groups) != self._built_groups:
            raise InputError(
                "The script has added a group to trainer.optimizer, which another plan would lose. "
                "Give the optimizer all parameters from the start, frozen ones too."
            )

    def _fresh(self) -> Optimizer:
        named = list(self._model.named_parameters().items())
        if not any(parameter.requires_grad for _, parameter in named):
            # torch's optimizers refuse an empty list, and scripts read the rate on every rank.
            named.append(("placeholder", self._placeholder))
        optimizer = self.factory(list(named))
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer returned {optimizer!r}, not an optimizer.")
        if needs_closure(optimizer):
            raise InputError(
                f"{type(optimizer).__name__} runs the batch several times in one step, which "
                "Trainer does not do. Use another optimizer, or a wrapper with one stage in a loop "
                "of your own."
            )
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        known = [*self._model.state.model.parameters(), *(p for _, p in named)]
        if stepped and stepped.isdisjoint(known):
            raise InputError(
                "The optimizer has none of the model's parameters. Build it from the "
                "(name, parameter) pairs that it is given."
            )
        return enable_fused_adam(optimizer)

    def description(self) -> dict[str, str]:
        """What the replicas of a stage must agree on."""
        own = {"the scheduler": self._kinds()[1], "max_grad_norm": str(self._max_norm)}
        return groups.description_of(self.optimizer) | own

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()
        for parameter in self._model.named_parameters().values():  # it may leave some out
            parameter.grad = None

    def step(self, loss: float | None, gradient_norm: float) -> None:
        """Clips and steps. Without a loss the step had no samples, and only the schedule moves."""
        if loss is not None:
            if self._max_norm is not None:
                clip(self._model.named_parameters().values(), gradient_norm, self._max_norm)
            self.optimizer.step()
            torch.clear_autocast_cache()  # it would hold the old weights until autocast ends
        if not self._is_manual:
            self.step_scheduler(loss)
        self._stepped_options = self._options()

    def check_metric(self, metric: Any) -> None:
        """Raises unless the script may step the scheduler with that metric."""
        if not self._is_manual:
            raise InputError(
                "step_scheduler() is for a Trainer with scheduler_interval='manual'. "
                "Otherwise each step moves the scheduler."
            )
        if isinstance(self._scheduler, ReduceLROnPlateau) == (metric is None):
            raise InputError(
                f"step_scheduler() got the metric {metric!r} for {type(self._scheduler).__name__}. "
                "Give ReduceLROnPlateau one, such as the validation loss, and others none."
            )

    def step_scheduler(self, metric: float | None) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            if metric is not None:
                self._scheduler.step(metric)
        elif self._scheduler is not None:
            self._scheduler.step()
        self._stepped_options = self._options()

    def changes(self) -> list[Change]:
        """What the script has set by hand since the last step."""
        return groups.changes_between(self._stepped_options, self._options())

    def repeat_changes(self, changes: Sequence[Change]) -> None:
        """Makes the changes of another rank or another plan, in the place of this rank's own."""
        self._set(self._stepped_options)
        self._set(groups.changed(self._stepped_options, changes))

    def records(self, with_changes: bool) -> list[Record]:
        """Each group's options and schedule, with or without what the script has just set."""
        options = self._options() if with_changes else self._stepped_options
        schedule = self._scheduler.state_dict() if self._scheduler else None
        return [{**found, "kinds": self._kinds()} for found in groups.records_of(options, schedule)]

    def reader(self, with_changes: bool) -> Read:
        """A function that gives this rank's part of a tensor, with the optimizer's state for it."""
        state, records = self._model.state, self.records(with_changes)
        by_parameter = {
            parameter: record
            for group, record in zip(self.optimizer.param_groups, records, strict=False)
            for parameter in group["params"]
        }
        known = {self._placeholder, *state.model.parameters(), *state.slices.values()}
        if by_parameter.keys() - known:
            raise InputError(
                "The optimizer has parameters that are not the model's, so they have no name to "
                "be stored under. Make them part of the model."
            )

        def read(name: str, _: Rows) -> Entry:
            tensor = state.local(name)
            tensors, own = [tensor.detach()], self.optimizer.state.get(tensor) or None
            stored = to_json(own, f"The optimizer's state for {name!r}", tensors)
            return [{"state": stored, "group": by_parameter.get(tensor)}, *tensors]

        return read

    def checked(self, found: Mapping[str, Record | None], others: Sequence[Record]) -> list[Record]:
        """A record for each group, from those of this rank's parameters, or else from `others`."""
        names = {parameter: name for name, parameter in self._model.named_parameters().items()}
        records = []
        for place, group in enumerate(self.optimizer.param_groups):
            members = (names.get(parameter, "") for parameter in group["params"])
            own = {name: record for name in members if (record := found.get(name))}
            records.append(record := groups.common_record(own, others, place))
            if record["kinds"] != self._kinds():
                raise CheckpointError(
                    f"The checkpoint is for {' with '.join(record['kinds'])}, and this Trainer has "
                    f"{' with '.join(self._kinds())}. Build the same, or take only the weights "
                    "with loftnn.read_weights."
                )
        stepped = {names.get(p) for group in self.optimizer.param_groups for p in group["params"]}
        if idle := [name for name, record in found.items() if record and name not in stepped]:
            raise CheckpointError(
                f"{idle[0]!r} was trained when the state was stored, and this optimizer lacks it. "
                "Build the same optimizer, or take only the weights with loftnn.read_weights."
            )
        return records

    def restore_groups(self, records: Sequence[Record]) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(
                groups.schedule_for(self._scheduler.state_dict(), records)
            )
        self._set([from_json(record["options"]) for record in records])
        self._stepped_options = self._options()

    def restore_state(self, parameter: Tensor, entry: Entry) -> None:
        facts, *tensors = entry
        for group in self.optimizer.param_groups if facts["state"] else ():
            if any(member is parameter for member in group["params"]):
                stored = from_json(facts["state"], [t.clone() for t in tensors])
                self.optimizer.state[parameter] = placed_state(stored, parameter, group)

    def _kinds(self) -> list[str]:
        scheduler = type(self._scheduler).__name__ if self._scheduler else "no scheduler"
        return [type(self.optimizer).__name__, scheduler]

    def _set(self, options: Sequence[groups.Options]) -> None:
        for group, own in zip(self.optimizer.param_groups, options, strict=False):
            for key, value in own.items():
                set_option(group, key, value)

    def _options(self) -> list[groups.Options]:
        return groups.options_of(self.optimizer.param_groups)


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    group[key] = group[key].fill_(value) if isinstance(group.get(key), Tensor) else value


def placed_state(state: Mapping[str, Any], parameter: Tensor, group: Any) -> dict[str, Any]:
    """An optimizer's state for a parameter, on the device and in the layout that it needs.

    Fused kernels pair values by their place in memory. Others keep counts on the CPU.
    """
    placed = dict(state)
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if not value.dim() and (parameter.dim() or key == "step"):
            on_device = group.get("fused") or group.get("capturable")
            placed[key] = value.to(parameter.device if on_device else "cpu")
        elif value.shape != parameter.shape or value.is_sparse:
            placed[key] = value.to(parameter.device)
        elif (value.stride(), value.device) != (parameter.stride(), parameter.device):
            placed[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return placed


def _lay_out_state(optimizer: Optimizer, *_: Any) -> None:
    """Gives state that the script has loaded the layout of its channels-last parameter."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.dim() == 4 and (state := optimizer.state.get(parameter)):
                state.update(placed_state(state, parameter, group))
