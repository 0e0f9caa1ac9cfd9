"""`Trainer`: it owns the optimizer, so it is free to plan."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from loftnn.api.optimizer import build_optimizer
from loftnn.api.pipeline import Pipeline
from loftnn.api.planner import split_sample
from loftnn.api.session import Loss, Session, positive_norm
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PlanError
from loftnn.measure import process_memory
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions, Stage, one_of
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.trace import Trace, recorded
from loftnn.runtime.transaction import clip
from loftnn.runtime.weights import WeightsLike
from loftnn.worker_utils import DeviceLike


class Trainer:
    """Trains `model` on all ranks of the job, with the result of one process.

    Every rank makes the same calls with the same batch. `optimizer` gets this rank's
    (name, parameter) pairs. Without a launcher it trains in one process. A model on meta needs
    `weights`: a safetensors path, or a function that initialises one module.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        optimizer: OptimizerFactory,
        *,
        sample: tuple[Any, Any],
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
            one_of(data, "data", ["shared"])
            if not callable(optimizer) or not (scheduler is None or callable(scheduler)):
                raise InputError(
                    "optimizer and scheduler must be functions that build them, since a rank's "
                    "parameters are known only after planning: "
                    "lambda named: torch.optim.AdamW(named, lr=3e-4)."
                )
            split_sample(sample)
            if max_grad_norm is not None:
                max_grad_norm = positive_norm(max_grad_norm, "max_grad_norm")
            self._max_grad_norm = max_grad_norm
            self._pipeline = Pipeline(self._session, sample[0], loss_fn, loss_weight, compression)
            self._pipeline.follow(self._choose(PlanOptions() if plan is None else plan, optimizer))
            self._optimizer = build_optimizer(optimizer, self._session)
            self._scheduler = None if scheduler is None else scheduler(self._optimizer)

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
        parameters: list[Tensor] = [parameter for _, parameter in self._session.named_parameters()]
        self._optimizer.zero_grad()
        for parameter in parameters:  # the optimizer may leave some out
            parameter.grad = None
        clipping = self._max_grad_norm is not None
        with self._pipeline.traced_step():
            result = self._pipeline.run(
                "a training step",
                inputs,
                targets,
                with_loss=True,
                backward=True,
                with_norm=clipping,
            )
            assert result.loss is not None
            with recorded(self._session.transport.recorder, Instruction(Op.UPDATE)):
                self._update(parameters, result.loss, result.gradient_norm)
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

    def tracing(self) -> contextlib.AbstractContextManager[Trace]:
        """Records the steps inside a `with` block, which every rank enters."""
        return self._pipeline.tracing()

    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """The batch's loss in eval mode, on every rank."""
        with self._evaluating():
            loss = self._pipeline.run("an evaluation", inputs, targets, with_loss=True).loss
        assert loss is not None
        return loss

    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode, on every rank."""
        with self._evaluating():
            return self._pipeline.run(
                "a prediction", inputs, None, with_loss=False, gather=True
            ).outputs

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this."""
        return self._session.full_state_dict()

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
