"""`transformers.Trainer` on all ranks of a job, with the result of one process."""

import copy
import functools
import inspect
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import DistributedType, PartialState
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import get_last_checkpoint

from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, NoCheckpointError
from loftnn.integrations.training import Training, from_lowest
from loftnn.net.keys import job_token
from loftnn.plan import Plan, PlanOptions, checked_compression, checked_plan

__all__ = ["Trainer"]


def _prepare_backend(*args: Any, usual: Any = PartialState._prepare_backend, **more: Any) -> Any:
    """With a token, `TrainingArguments(...)` must not start torch's unencrypted group."""
    return (None, DistributedType.NO) if job_token() else usual(*args, **more)


PartialState._prepare_backend = _prepare_backend

_OWN_SPLIT = "LoftNN spreads the model itself"
_REFUSED = {
    "auto_find_batch_size": "the plan is made for one batch size",
    "bf16_full_eval": "the model keeps its dtype; bf16=True works",
    "debug": "its hooks would keep the model from being cut",
    "deepspeed": _OWN_SPLIT,
    "enable_jit_checkpoint": "all ranks must save at the same step",
    "fp16": "its ranks would skip different steps; bf16=True works",
    "fp16_full_eval": "the model keeps its dtype; bf16=True works",
    "fsdp": _OWN_SPLIT,
    "parallelism_config": _OWN_SPLIT,
    "save_on_each_node": "the lowest rank has the checkpoints, and tells the others",
    "torch_compile": "only loftnn.Trainer compiles stages",
    "use_liger_kernel": "its kernels cannot be captured",
}
_STEPPING_IN_BACKWARD = ("lomo", "layerwise")


class Trainer(transformers.Trainer):
    """Takes the place of `transformers.Trainer`. Every rank runs the script, on the same data.

    The arguments mean what they do in one process, so a batch size is that of all ranks together.
    The model is cut during `train`, and is whole on every rank before and after.
    """

    def __init__(
        self,
        *args: Any,
        plan: Plan | PlanOptions | None = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        given["args"] = given.get("args") or transformers.TrainingArguments("tmp_trainer")
        _check(given)
        plan, compression = checked_plan(plan), checked_compression(compression)
        process = ProcessConfiguration.from_env()
        _as_one_process(given["args"], process)
        super().__init__(**given)
        self._job = Job(process, self.args.device)
        model: Any = self.model
        self._training = Training(self._job, model, plan, compression, [self])
        self._batches = Counter[int]()  # that have gone into the present step
        # On the instance, so as to surround what a subclass has written too.
        vars(self)["compute_loss"] = functools.partial(self._loss, self.compute_loss)
        vars(self)["prediction_step"] = functools.partial(self._prediction, self.prediction_step)

    @property
    def plan(self) -> Plan | None:
        """The plan of the last training, from its first step on."""
        return self._training.plan

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(None, *args, **kwargs)

        def read() -> list[str]:
            folder = resume_from_checkpoint
            if folder is True:
                exists = Path(str(self.args.output_dir)).is_dir()
                folder = exists and get_last_checkpoint(self.args.output_dir)
            if not (folder and (file := Path(folder, TRAINER_STATE_NAME)).is_file()):
                raise NoCheckpointError(
                    f"The lowest rank has no checkpoint in {folder or self.args.output_dir}. Check "
                    "the path, or leave out resume_from_checkpoint."
                )
            return [str(folder), file.read_text(encoding="utf-8")]

        folder, state = from_lowest(self._job, "finding the checkpoint", read)
        with tempfile.TemporaryDirectory() as own:
            Path(own, TRAINER_STATE_NAME).write_text(state, encoding="utf-8")
            return super().train(own if self._job.rank else folder, *args, **kwargs)

    def _loss(self, compute: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def step(batch: Any) -> Any:
            return compute(model, batch[0], *args, **batch[1])

        if backward := torch.is_grad_enabled() and model.training:
            self._training.optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
            number = self.state.global_step
            self._batches = Counter({number: self._batches[number] + 1})
        return self._run(step, (inputs, kwargs), backward)

    def _prediction(self, predict: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(lambda batch: predict(model, batch, *args, **kwargs), inputs, False)

    def _run(self, step: Any, batch: Any, backward: bool) -> Any:
        with self.accelerator.autocast():
            return self._training.run(step, batch, backward, [*self._batches.items()])

    def _clip_grad_norm(self, model: Any) -> Any:
        return self._training.clip(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self._training.clip(float("inf")) if grad_norm is None else grad_norm

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._training.make_whole()
        best = from_lowest(self._job, "ending", lambda: self.state.best_model_checkpoint)
        self.state.best_model_checkpoint = best
        return super()._finalize_training(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        super().save_model(*args, **kwargs)
        self._job.transport.barrier("saving the model")  # the script may read the files next

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._training.is_cut:
            return super()._save(output_dir, state_dict)
        folder = str(output_dir or self.args.output_dir)
        self._training.save_pretrained(folder)
        if not self._job.rank:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._training.optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        whole = self._training.optimizer_state_dict()
        if not self._job.rank:
            vars(self.optimizer)["state_dict"] = lambda: whole
            try:
                super()._save_optimizer_and_scheduler(output_dir)
            finally:
                del vars(self.optimizer)["state_dict"]

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._job.rank:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._load(functools.partial(super()._load_from_checkpoint, *args, **kwargs))

    def _load_best_model(self) -> None:
        self._load(super()._load_best_model)
        self._training.make_whole()

    def _load(self, load: Any) -> None:
        self._training.make_whole()
        from_lowest(self._job, "loading the weights", load)
        self._training.lowest_is_newer = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        load = super()._load_optimizer_and_scheduler
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler

        def read() -> Any:
            if not Path(str(checkpoint), OPTIMIZER_NAME).is_file():
                return None
            load(checkpoint)
            return optimizer.state_dict()["param_groups"], scheduler.state_dict()

        if (found := from_lowest(self._job, "the optimizer's state", read)) and self._job.rank:
            optimizer.load_state_dict({"state": {}, "param_groups": found[0]})
            scheduler.load_state_dict(found[1])

    def _load_rng_state(self, checkpoint: str | None) -> None:
        load = super()._load_rng_state

        def read() -> Any:
            load(checkpoint)
            return random.getstate(), np.random.get_state(), torch.get_rng_state()

        python, numpy, own = from_lowest(self._job, "the random generators", read)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)


def _check(given: dict[str, Any]) -> None:
    args = given["args"]
    if given.get("model_init"):
        raise InputError(
            "LoftNN cannot honour model_init, since it plans for one model. Pass model=."
        )
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise InputError(f"LoftNN cannot honour {name}, since {reason}. Leave it out.")
    if any(word in str(args.optim).lower() for word in _STEPPING_IN_BACKWARD):
        raise InputError(
            f"LoftNN cannot honour optim={args.optim.value!r}, since it steps during backward. "
            "Choose another."
        )
    if getattr(args, "predict_with_generate", False):
        raise InputError(
            "LoftNN cannot honour predict_with_generate. Leave it out, and generate after train()."
        )


def _as_one_process(args: Any, process: ProcessConfiguration) -> None:
    """Makes accelerate see a world of one. `args` keeps the rank, which decides who writes."""
    args.device  # noqa: B018  # starts accelerate's state
    alone = {"distributed_type": DistributedType.NO, "backend": None, "num_processes": 1}
    vars(PartialState()).update(alone, process_index=0, local_process_index=0)
    own = copy.copy(PartialState())
    own.__dict__ = {**vars(own), "process_index": process.rank, "local_process_index": process.rank}
    args.distributed_state, args._n_gpu = own, min(args.n_gpu, 1)
