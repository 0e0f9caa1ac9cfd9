"""`Trainer`: it owns the optimizer, so it is free to plan."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from loftnn.api.local_data import LocalData, Union
from loftnn.api.optimizer import build_optimizer, learning_rates, set_learning_rate
from loftnn.api.pipeline import Pipeline
from loftnn.api.planner import split_sample
from loftnn.api.session import Loss, Session, positive_norm
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PeerLostError, PlanError, RankFailedError
from loftnn.measure import process_memory
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions, Stage, one_of
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.trace import Trace, Tracer, recorded
from loftnn.runtime.transaction import clip
from loftnn.runtime.weights import WeightsLike
from loftnn.worker_utils import DeviceLike


class Trainer:
    """Trains `model` on all ranks of the job, with the result of one process.

    Every rank makes the same calls with the same batch. With `data="local"` each passes its own
    samples instead, and one without any calls `follow`. `optimizer` gets this rank's
    (name, parameter) pairs. Without a launcher it trains in one process. A model on meta needs
    `weights`: a safetensors path, or a function that initialises one module.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        optimizer: OptimizerFactory,
        *,
        sample: tuple[Any, Any] | None,
        plan: Plan | PlanOptions | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        max_grad_norm: float | None = None,
        loss_weight: Callable[[Any], Any] | None = None,
        data: str = "shared",
        compression: str | None = None,
        weights: WeightsLike | None = None,
        device: DeviceLike | None = None,
        process_config: ProcessConfiguration | None = None,
    ) -> None:
        self._session = Session(model, process_config, device, weights)
        with self._session.starting():
            one_of(data, "data", ["shared", "local"])
            if not callable(optimizer) or not (scheduler is None or callable(scheduler)):
                raise InputError(
                    "optimizer and scheduler must be functions that build them, since a rank's "
                    "parameters are known only after planning: "
                    "lambda named: torch.optim.AdamW(named, lr=3e-4)."
                )
            self._local = self._meet(sample, data)
            if max_grad_norm is not None:
                max_grad_norm = positive_norm(max_grad_norm, "max_grad_norm")
            self._max_grad_norm = max_grad_norm
            example = self._local.example if self._local else None
            self._pipeline = Pipeline(
                self._session,
                example.inputs if example else split_sample(sample)[0],
                loss_fn,
                loss_weight,
                compression,
                local_rows=dict(example.local.counts) if example else None,
            )
            self._pipeline.follow(self._choose(PlanOptions() if plan is None else plan, optimizer))
            self._optimizer = build_optimizer(optimizer, self._session)
            self._scheduler = None if scheduler is None else scheduler(self._optimizer)
            self._tracer: Tracer | None = None
            self._rates = learning_rates(self._optimizer)

    def _meet(self, sample: Any, data: str) -> LocalData | None:
        with self._session.call("starting", {"data": data}, "Pass the same on every rank.") as call:
            if data == "shared":
                if sample is None:
                    raise InputError("A rank without a sample needs data='local', on every rank.")
                split_sample(sample)
            call.exchange()
        return LocalData(self._session, sample) if data == "local" else None

    def _choose(self, plan: Plan | PlanOptions, optimizer: OptimizerFactory) -> Plan:
        if isinstance(plan, Plan):
            return plan
        if not isinstance(plan, PlanOptions):
            raise PlanError(
                f"plan must be a loftnn.Plan, a loftnn.PlanOptions or None, not {plan!r}."
            )
        limited = process_memory.stated_limit(plan.memory_limit) or plan.cluster
        if self._session.world_size == 1 and not limited:  # there is nothing to choose
            return Plan([Stage(0, [0])], plan.num_microbatches or 1, compression=plan.compression)
        return self._pipeline.plan(plan, optimizer)

    @property
    def plan(self) -> Plan:
        return self._pipeline.executor.plan

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def steps(self) -> int:
        return self._pipeline.training_calls

    def step(self, inputs: Any, targets: Any = None) -> float:
        """One optimizer step on the batch. Every rank gets the whole batch's loss."""
        return self._step(inputs, targets, lambda: None)

    def _step(self, inputs: Any, targets: Any, check: Callable[[], None]) -> float:
        parameters: list[Tensor] = [parameter for _, parameter in self._session.named_parameters()]
        self._optimizer.zero_grad()
        for parameter in parameters:  # the optimizer may leave some out
            parameter.grad = None
        with self._tracer.step() if self._tracer else contextlib.nullcontext():
            result = self._pipeline.run(
                "a training step",
                inputs,
                targets,
                with_loss=True,
                backward=True,
                with_norm=self._max_grad_norm is not None,
                union=self._announce("step", (inputs, targets, True)),
                check=check,
            )
            assert result.loss is not None
            with recorded(self._session.transport.recorder, Instruction(Op.UPDATE)):
                self._update(parameters, result.loss, result.gradient_norm)
        self._rates = learning_rates(self._optimizer)
        return result.loss

    def _update(self, parameters: list[Tensor], loss: float, gradient_norm: float) -> None:
        try:
            if self._max_grad_norm is not None:
                clip(parameters, gradient_norm, self._max_grad_norm)
            self._optimizer.step()
            torch.clear_autocast_cache()  # it would hold the old weights until autocast ends
            if isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step(loss)
            elif self._scheduler is not None:
                self._scheduler.step()
        except BaseException as error:
            self._session.transport.report(error)  # the other ranks have stepped, so this is final
            raise

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Records the steps inside a `with` block, which every rank enters."""
        if self._tracer is not None:
            raise InputError("A trace is already under way. End its `with` block first.")
        trace = self._pipeline.new_trace()
        self._start_trace()
        try:
            yield trace
            self._end_trace(trace)
        finally:
            self._tracer = None

    def _start_trace(self) -> None:
        self._announce("tracing")
        self._tracer = Tracer(self._session.transport)

    def _end_trace(self, trace: Trace) -> None:
        self._announce("the end of tracing")
        tracer, self._tracer = self._tracer, None
        with self._session.call("ending a trace") as call:
            assert tracer is not None
            tracer.merge(call, trace, self.plan.stages[0].ranks[0])

    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """The batch's loss in eval mode, on every rank."""
        union = self._announce("evaluate", (inputs, targets, True))
        with self._evaluating():
            result = self._pipeline.run(
                "an evaluation", inputs, targets, with_loss=True, union=union
            )
        assert result.loss is not None
        return result.loss

    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode, for this rank's inputs."""
        union = self._announce("predict", (inputs, None, False))
        with self._evaluating():
            return self._pipeline.run(
                "a prediction", inputs, None, with_loss=False, gather=True, union=union
            ).outputs

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this."""
        self._announce("state_dict")
        return self._session.full_state_dict(self._local.holders if self._local else None)

    def follow(self) -> None:
        """On a rank without data: serves the other ranks' calls until they close or exit."""
        if not (self._local and self._local.follows):
            raise InputError("follow() is for a rank with data='local' and sample=None.")
        calls: dict[str, Callable[[], Any]] = {
            "step": lambda: self._step(None, None, lambda: self._adopt_rates(*settings["rates"])),
            "evaluate": lambda: self.evaluate(None),
            "predict": lambda: self.predict(None),
            "state_dict": self.state_dict,
            "tracing": self._start_trace,
            "the end of tracing": lambda: self._end_trace(self._pipeline.new_trace()),
        }
        while heard := self._local.listen():
            name, settings = heard
            try:
                with self._local.adopt(settings):
                    calls[name]()
            except PeerLostError:
                raise
            except Exception as error:  # the ranks with data raise it too, and may go on
                if not isinstance(error, (InputError, RankFailedError)):
                    traceback.print_exc()
        self.close()

    def _announce(self, name: str, batch: tuple[Any, Any, bool] | None = None) -> Union | None:
        if self._local is None:
            return None
        return self._local.announce(
            name, {"rates": [self._rates, learning_rates(self._optimizer)]}, batch
        )

    def _adopt_rates(self, before: list[float], now: list[float]) -> None:
        """The script may have set them by hand, on the ranks that run it."""
        if now == before or now == learning_rates(self._optimizer):
            return
        if before != self._rates:
            raise InputError(
                f"The learning rates were changed by hand from {before}, but a following rank has "
                f"{self._rates}. Pass scheduler=, which runs on every rank."
            )
        for group, rate in zip(self._optimizer.param_groups, now, strict=True):
            set_learning_rate(group, rate)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self._session.transport.report(error)
        self.close()

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self._session.model.modules()}
        self._session.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():  # parents first, since train() recurses
                if module.training != training:
                    module.train(training)
