"""DeepSpeed (Rajbhandari et al., ZeRO, 2020) behind a plain training loop."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from loftnn.errors import InputError, LoftError
from loftnn.files import read_settings
from loftnn.runtime.backward import after_each_backward
from loftnn.strategies.base import Options, TorchDistributedStrategy, Wrapped, import_engine
from loftnn.trees import map_tensors

_DEFAULTS = {"gradient_clipping": 0.0}  # DeepSpeed would clip at 1
# ZeRO flattens the parameters, which changes nothing for these.
_ELEMENTWISE = (
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
)
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu")


class DeepSpeedStrategy(TorchDistributedStrategy):
    """Trains with DeepSpeed.

    Its engine option is `config_params`: DeepSpeed's configuration, or the path of its JSON.
    """

    name, _options = "deepspeed", ("config_params",)

    def _check(self) -> None:
        # It compiles with the ninja beside this Python, also where no environment is activated.
        os.environ["PATH"] = (
            f"{os.environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
        )
        self._deepspeed = import_engine("deepspeed", "pip install 'deepspeed>=0.20' ninja")

    def _start(self) -> None:
        os.environ.setdefault("LOCAL_RANK", str(self._process.local_rank))
        self._deepspeed.init_distributed(self._process.backend, timeout=self._process.timeout)

    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        config = _configuration(options.get("config_params"))
        sharded = bool(config.get("zero_optimization", {}).get("stage"))
        _check_plain_loop(config)
        config["managed_gradient_accumulation"] = not sharded  # either way, each step() steps
        if type(optimizer) in (getattr(torch.optim, name) for name in _ELEMENTWISE):
            config.setdefault("zero_allow_untested_optimizer", True)
        for buffer in model.buffers():
            dist.broadcast(buffer.data, 0)
        with self._job.on_own_interface():
            engine = self._deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if engine.gradient_accumulation_steps() > 1:
            raise InputError(
                f"config_params accumulates over {engine.gradient_accumulation_steps()} steps. "
                "Drop that, and call loss.backward() several times before optimizer.step()."
            )
        if engine.fp16_enabled() or (engine.bfloat16_enabled() and not sharded):
            raise InputError(
                "A plain loss.backward() cannot train with fp16, or with bf16 under ZeRO stage 0. "
                "Use bf16 with stage 1 or more, or torch.autocast in the loop."
            )
        stepping = _EngineOptimizer(engine, optimizer)
        if sharded:
            after_each_backward(model, stepping.record_backward)
            if engine.zero_optimization_stage() < 3:  # a step would bring the old weights back
                refresh = engine.optimizer.refresh_fp32_params
                model.register_load_state_dict_post_hook(lambda *_: refresh())
            return engine, stepping
        after_each_backward(model, engine.allreduce_gradients)  # stage 0 has no hooks of its own
        return model, stepping

    def full_state_dict(self) -> dict[str, Any]:
        parameters = list(self._model.parameters()) if hasattr(self, "_model") else []
        with self._deepspeed.zero.GatheredParameters(parameters):
            return super().full_state_dict()


def _check_plain_loop(config: Mapping[str, Any]) -> None:
    zero = config.get("zero_optimization", {})
    for unusable, what in (
        ("managed_gradient_accumulation" in config, "managed_gradient_accumulation"),
        (zero.get("stage") == 1 and zero.get("overlap_comm"), "overlap_comm under ZeRO stage 1"),
        (
            not zero.get("stage") and config.get("torch_autocast", {}).get("enabled"),
            "torch_autocast without ZeRO",
        ),
    ):
        if unusable:
            raise InputError(f"A plain loop cannot use {what}. Drop it from config_params.")


def _configuration(given: Any) -> dict[str, Any]:
    if isinstance(given, (str, os.PathLike)):
        try:
            given = json.loads(read_settings(path := given))
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON: {error}. Check config_params.") from None
    if not isinstance(given, (Mapping, type(None))):
        raise InputError(f"config_params must be a dict or the path of a JSON file, not {given!r}.")
    config = {**_DEFAULTS, **(given or {})}
    if second := [key for key in ("optimizer", "scheduler") if key in config]:
        raise InputError(
            f"config_params has its own {second[0]}. Drop it, and pass yours to distributed()."
        )
    if config.keys().isdisjoint(_BATCH_KEYS):
        config[_BATCH_KEYS[1]] = 1  # DeepSpeed demands one, and only reports it
    return config


class _EngineOptimizer(Optimizer):
    """An optimizer that steps DeepSpeed's engine.

    All else, such as `param_groups`, comes from the caller's optimizer.
    """

    def __init__(self, engine: Any, inner: Optimizer) -> None:
        self._engine, self._inner, self._has_gradients = engine, inner, False
        self._versions: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_inner"], name)

    def record_backward(self) -> None:
        self._has_gradients, self._versions = True, self._gradient_versions()

    def _gradient_versions(self) -> list[int]:
        """The version counters of `.grad` under ZeRO stage 1, to detect changes before the step.

        That stage leaves each worker's own gradients there, and sums them in its step.
        """
        found = self._engine.parameters() if self._engine.zero_optimization_stage() == 1 else ()
        return [parameter.grad._version for parameter in found if parameter.grad is not None]

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        if self._has_gradients and self._versions != self._gradient_versions():
            raise LoftError(
                "Under ZeRO, .grad is not yet summed over the workers, so it must not be changed. "
                "To clip, set gradient_clipping in config_params."
            )
        self._engine.step()
        self._has_gradients = False
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._has_gradients:
            raise LoftError(
                "Under ZeRO, gradients cannot be dropped once backward has run. Skip a batch "
                "before loss.backward(), and call zero_grad() before it or after step()."
            )
        self._engine.zero_grad()

    def state_dict(self) -> Any:
        # ZeRO gives views that autograd tracks, which cannot be copied.
        return map_tensors(torch.Tensor.detach, self._engine.optimizer.state_dict())

    def load_state_dict(self, state_dict: Any) -> None:
        if self._engine.zero_optimization_stage():  # it picks this worker's from a list
            state_dict = [state_dict] * dist.get_world_size()
        self._engine.optimizer.load_state_dict(state_dict)
