"""A strategy for Lightning that trains on all ranks of a job, with the result of one process."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric

from loftnn.accelerator import resolve_device
from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration
from loftnn.engine.commands import lowest_generator
from loftnn.errors import InputError
from loftnn.integrations.training import Training, from_lowest
from loftnn.plan import Plan, PlanOptions, checked_compression, checked_plan

__all__ = ["Strategy"]


class Strategy(SingleDeviceStrategy):
    """For `lightning.Trainer(strategy=Strategy())`. Every rank runs the script, on the same data.

    The module is cut during `fit`, and is whole on every rank before and after.
    """

    strategy_name = "loftnn"

    def __init__(
        self, plan: Plan | PlanOptions | None = None, compression: str | None = None
    ) -> None:
        super().__init__()
        self._requested, self._compression = checked_plan(plan), checked_compression(compression)
        self._process = ProcessConfiguration.from_env()
        self.global_rank, self.local_rank = self._process.rank, self._process.local_rank
        vars(rank_zero_only)["rank"] = self.global_rank
        warnings.filterwarnings("ignore", ".*sync_dist=True")  # every rank sees the whole batch
        self._job: Job | None = None
        self._training: Training | None = None
        self._has_loaded = False

    @property
    def plan(self) -> Plan | None:
        """The plan of the last `fit`, from its first step on."""
        return self._training.plan if self._training else None

    @property
    def root_device(self) -> torch.device:
        on_cpu = isinstance(self.accelerator, CPUAccelerator)
        return resolve_device("cpu" if on_cpu else "cuda", self.local_rank)

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup_environment(self) -> None:
        super().setup_environment()
        self._job = self._job or Job(self._process, self.root_device)
        torch.set_rng_state(lowest_generator(self._job))  # so that loaders shuffle alike

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None and self._job is not None
        _check(trainer, self._process.world_size)
        if not (self._training and self._training.model is module):
            options = self._requested, self._compression, [module], lambda: _metrics_of(module)
            self._training = Training(self._job, module, *options)
        training = self._training
        training.lowest_is_newer |= self._has_loaded
        self._has_loaded = False
        for metric in module.modules():
            if isinstance(metric, Metric):  # every rank sees the whole batch
                metric.distributed_available_fn = bool
        super().setup(trainer)
        training.optimizer = next(iter(self.optimizers), None)
        vars(self.precision_plugin)["clip_grad_by_norm"] = lambda _, limit: training.clip(limit)

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().training_step, batch, args, kwargs, backward=True)

    def validation_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().validation_step, batch, args, kwargs)

    def test_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().test_step, batch, args, kwargs)

    def predict_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().predict_step, batch, args, kwargs)

    def _run(self, step: Any, batch: Any, args: Any, kwargs: Any, backward: bool = False) -> Any:
        assert self._training is not None and self.lightning_module is not None
        trainer = self.lightning_module.trainer
        place = [trainer.current_epoch, trainer.fit_loop.batch_idx]
        with self.precision_plugin.forward_context():
            return self._training.run(
                lambda own: step(own, *args, **kwargs), batch, backward, place
            )

    def on_train_end(self) -> None:
        assert self._training is not None
        self._training.make_whole()

    def teardown(self) -> None:
        if not (self._training and self._training.is_cut):  # an error may have left it so
            super().teardown()

    def barrier(self, *_: Any, **__: Any) -> None:
        if self._job:
            self._job.transport.barrier("a barrier")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if src:
            raise InputError(f"broadcast() got src={src}. Only rank 0 can be the source.")
        own = os.fspath(obj) if isinstance(obj, os.PathLike) else obj
        found = from_lowest(self._job, "a broadcast value", lambda: own) if self._job else own
        return type(obj)(found) if isinstance(obj, os.PathLike) else found  # type: ignore[call-arg]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        assert self._job is not None
        with self._job.call("a decision") as call:
            found = call.exchange(bool(decision))
        return False not in found if all else True in found

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return (
            self._training.state_dict() if self._training else super().lightning_module_state_dict()
        )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._training is not None
        return self._training.optimizer_state_dict()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Only the lowest rank reads the file. The others get all of it but the tensors."""
        assert self._job is not None
        load, whole = super().load_checkpoint, dict[str, Any]()

        def read() -> dict[str, Any]:
            whole.update(load(*args, **kwargs))
            rest = {key: value for key, value in whole.items() if "hyper_parameters" not in key}
            if "optimizer_states" in rest:
                rest["optimizer_states"] = [{**s, "state": {}} for s in rest["optimizer_states"]]
            return {**rest, "state_dict": {}}

        shared: dict[str, Any] = from_lowest(self._job, "the checkpoint", read)
        return whole or shared

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self._job is not None
        load = super().load_model_state_dict
        from_lowest(self._job, "loading the weights", lambda: load(checkpoint, strict))
        self._has_loaded = True


def _metrics_of(module: nn.Module) -> list[str]:
    """The names of the children that are metrics, or collections of them."""
    return [
        name
        for name, child in module._modules.items()
        if child is not None
        and any(isinstance(inner, Metric) for inner in child.modules())
        and not any(parameter.requires_grad for parameter in child.parameters())
    ]


def _check(trainer: Trainer, world_size: int) -> None:
    if not trainer.lightning_module.automatic_optimization:
        raise InputError(
            "LoftNN cannot honour automatic_optimization=False. Return the loss from training_step."
        )
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise InputError(
            "LoftNN cannot honour precision='16-mixed', since its ranks would skip different "
            "steps. Use 'bf16-mixed'."
        )
    if is_overridden("configure_gradient_clipping", trainer.lightning_module):
        warnings.warn(
            "In configure_gradient_clipping, a rank has only its own stages' gradients. Clip by "
            "norm with self.clip_gradients, which takes the norm over all.",
            stacklevel=2,
        )
    asked = trainer._accelerator_connector._devices_flag
    if isinstance(asked, int) and asked * trainer.num_nodes not in (1, world_size):
        raise InputError(
            f"LoftNN cannot honour devices={asked}, since the job has {world_size} ranks. Leave it "
            "out, and start one process for each device with a launcher, such as torchrun."
        )
