"""What each rank of `loftnn finetune` runs. Only the first reads the model's files and the data."""

import dataclasses
import logging
import math
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from loftnn.accelerator import resolve_device
from loftnn.api.trainer import Trainer
from loftnn.cli.checkpoints import Checkpoints
from loftnn.cli.display import Display
from loftnn.cli.logs import tensorboard
from loftnn.cli.settings import FinetuneSettings, TrainSettings
from loftnn.cli.train import describe, run_steps, trainer_options
from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.recipes.finetuning import Task, load_task
from loftnn.recipes.hub_models import Blueprint, loss_fn
from loftnn.recipes.weights import prepare_folder
from loftnn.recovery.job import join
from loftnn.serialization import from_json, to_json
from loftnn.state import weight_cache
from loftnn.state.pretrained import is_in_head
from loftnn.state.weight_files import download
from loftnn.state.weight_source import match
from loftnn.state.weights import NewWeightsWarning
from loftnn.tools.figures import new_figure

_LEARNING_RATE, _LORA_LEARNING_RATE = 5e-5, 3e-4


class _Brief(NamedTuple):
    """What the first rank tells the others."""

    blueprint: Blueprint
    steps: int
    learning_rate: float


@dataclasses.dataclass
class _Batches:
    """A task, as the loop of `loftnn train` takes it."""

    task: Task
    rows: int
    seed: int
    learning_rate: float
    summary: str

    def batches(self, first: int = 0, site: int = 0) -> Iterator[tuple[Any, Tensor]]:
        return self.task.batches(self.rows, self.seed, first)


def run(settings: TrainSettings, own: FinetuneSettings) -> None:
    """Trains, validates and saves as one rank of the job."""
    process = dataclasses.replace(ProcessConfiguration.from_env(), backend=settings.backend)
    display = Display(quiet=process.rank > 0)
    _set_up_messages(process.rank)
    torch.manual_seed(settings.seed)
    job = join(process, resolve_device(settings.device, process.local_rank), settings.recovery)
    task, brief = _start(job, settings, own, display)
    rows = min(settings.batch_size, len(task.training)) if task else 0
    settings = dataclasses.replace(settings, steps=brief.steps, learning_rate=brief.learning_rate)
    model = brief.blueprint.build()
    if process.world_size > 1:
        display.say(f"Measuring and planning for {process.world_size} ranks")

    class OnJob(Trainer):
        _private = not own.share_data

        def _join(self, *_: Any) -> Job:
            return job

    options = trainer_options(settings, process, brief.learning_rate)
    sample = task.largest(rows) if task else None
    with OnJob(
        model, loss_fn, sample=sample, data="local", weights=settings.model, **options
    ) as trainer:
        if task:
            count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            display.say(f"Model: {settings.model}, {count:,} weights to train")
            _lead(trainer, settings, task, rows, display, bool(own.lora_rank))
        else:
            signal.signal(signal.SIGTERM, lambda *_: trainer.request_stop())
            trainer.follow()


def _start(
    job: Job, settings: TrainSettings, own: FinetuneSettings, display: Display
) -> tuple[Task | None, _Brief]:
    """The first rank reads the data, and tells the others what to build. If it fails, all raise."""
    topic, classes, task = ["finetune", settings.model, job.process.rank], (_Brief, Blueprint), None
    if job.rejoining:
        if not (job.process.rank and (told := weight_cache.recall(topic))):
            raise InputError(
                "This rank cannot rejoin the job. Start all ranks again, with --resume."
            )
        return None, from_json(told, classes=classes)
    with job.call("reading the data") as call:
        brief = None
        if not call.rank:
            task, brief = _read(settings, own, display)
        told = call.exchange(to_json(brief, "The model's configuration", classes=classes))[0]
    weight_cache.remember(topic, told)
    return task, from_json(told, classes=classes)


def _read(settings: TrainSettings, own: FinetuneSettings, display: Display) -> tuple[Task, _Brief]:
    name, out = settings.model, settings.out
    assert settings.data is not None and out is not None
    if out.resolve() == Path(name).resolve():
        raise InputError(f"--out is the model's own folder, {out}. Choose another.")
    paths = [settings.data, *filter(None, [own.validation])]
    task = load_task(name, paths, own.task, own.max_length)
    display.say(f"Data: {task.summary}, and {len(task.validation):,} for validation")
    for remark in task.remarks:
        display.say(remark)
    if settings.trace:
        prepare_folder(settings.trace)
        new_figure(1, 1)  # fails now if matplotlib is missing
    prepare_folder(out)
    folder = Path(name).resolve() if Path(name).exists() else download(name, online=True)
    task.config.name_or_path = str(folder) if Path(name).exists() else name
    blueprint = Blueprint(task.kind, task.config.to_dict())
    if own.lora_rank:
        trained = _trained_modules(blueprint, folder, name)
        blueprint = Blueprint(task.kind, blueprint.config, own.lora_rank, trained, own.bits)
        blueprint.build()  # an error here reaches all ranks as one
    steps = own.steps or math.ceil(own.epochs * -(-len(task.training) // settings.batch_size))
    rate = settings.learning_rate or (_LORA_LEARNING_RATE if own.lora_rank else _LEARNING_RATE)
    return task, _Brief(blueprint, steps, rate)


def _trained_modules(blueprint: Blueprint, folder: Path, name: str) -> list[str]:
    """What an adapter must hold whole: a classifier's head, and all that the files lack."""
    state = ModelState(blueprint.build())
    names = match(folder, name, state)[1].new
    if blueprint.kind in ("classify", "images"):
        names = [*names, *(name for name in state.parameters if is_in_head(state, name))]
    return sorted({name.rpartition(".")[0] for name in names if name in state.parameters} - {""})


def _lead(
    trainer: Trainer, settings: TrainSettings, task: Task, rows: int, display: Display, adapts: bool
) -> None:
    assert settings.out is not None and settings.learning_rate is not None
    display.say(f"\n{trainer.plan.explanation or describe(trainer.plan)}\n")
    batches = _Batches(task, rows, settings.seed, settings.learning_rate, task.summary)
    checkpoints = Checkpoints(trainer, settings, batches, display)
    when = f"at step {trainer.steps}" if trainer.steps else "before"
    display.say(f"Validation {when}: {task.validate(trainer, rows)}")
    with tensorboard(settings.tensorboard) as log:
        run_steps(trainer, settings, batches, 0, checkpoints, display, log)
    trainer.save_pretrained(settings.out)
    task.processor.save_pretrained(settings.out)
    if adapts and task.kind in ("classify", "images"):  # it has the labels
        task.config.save_pretrained(settings.out)
    display.say(f"Validation after: {task.validate(trainer, rows)}")
    for line in task.sample(trainer):
        display.say(line)
    display.say(f"Wrote the {'adapter' if adapts else 'model'} to {settings.out}")
    display.say(f"Only --resume needs {settings.out / 'checkpoint'}, so you may delete that.")


def _set_up_messages(rank: int) -> None:
    """Each rank tells of the weights that it gets, and only the first of those that are new."""
    transformers.logging.set_verbosity_error()
    log = logging.getLogger("loftnn.weights")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler(sys.stdout))
    handler.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))
    if rank:
        warnings.simplefilter("ignore", NewWeightsWarning)
