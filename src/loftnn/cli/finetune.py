"""What each rank of `loftnn finetune` runs. Only the first reads the model's files and the data."""

import contextlib
import dataclasses
import logging
import math
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from loftnn.api.trainer import Trainer
from loftnn.cli.brief import settings_from, told_settings
from loftnn.cli.checkpoints import Checkpoints
from loftnn.cli.display import Display
from loftnn.cli.logs import tensorboard
from loftnn.cli.settings import FinetuneSettings, TrainSettings
from loftnn.cli.train import describe, run_steps, trainer_options
from loftnn.comm.job import Job
from loftnn.comm.rendezvous import open_rendezvous
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.net.peer import Note
from loftnn.recipes.finetuning import Task, load_task
from loftnn.recipes.hub_models import Blueprint, loss_fn, without_code
from loftnn.recipes.weights import prepare_folder
from loftnn.serialization import from_json, to_json
from loftnn.state import weight_cache
from loftnn.state.pretrained import is_in_head
from loftnn.state.weight_files import download
from loftnn.state.weight_source import match
from loftnn.state.weights import NewWeightsWarning
from loftnn.tools.figures import new_figure

_LEARNING_RATE, _LORA_LEARNING_RATE = 5e-5, 3e-4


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
    display, briefing = Display(quiet=False), contextlib.nullcontext(Note())
    with contextlib.ExitStack() as stack:
        if process.world_size > 1:
            purpose = "recovery" if settings.recovery else ""
            rendezvous = stack.enter_context(open_rendezvous(process, purpose))
            if process.rank:
                return follow(settings, process, rendezvous.brief())
            briefing = rendezvous.briefing()  # type: ignore[assignment]
        _set_up(settings, 0)
        with briefing as brief:
            task, blueprint, settings = _read(settings, own, display)
            model = blueprint.build()
            brief.update(settings=told_settings(settings), share_data=own.share_data)
            brief["blueprint"] = to_json(blueprint, "The configuration", classes=[Blueprint])
            if settings.recovery:  # a device that joins later cannot ask
                brief["contents"] = match(
                    _folder(settings.model), settings.model, ModelState(model)
                )[1]
        if process.world_size > 1:
            display.say(f"Measuring and planning for {process.world_size} ranks")
        rows = min(settings.batch_size, len(task.training))
        with _trainer(model, task.largest(rows), settings, process, own.share_data) as trainer:
            count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            display.say(f"Model: {settings.model}, {count:,} weights to train")
            _lead(trainer, settings, task, rows, display, bool(own.lora_rank))


def follow(settings: TrainSettings, process: ProcessConfiguration, brief: Note) -> None:
    """Serves as a rank without data. Rank 0 tells it what to build, and how long to train."""
    told = settings_from(brief["settings"])
    settings = dataclasses.replace(settings, steps=told.steps, learning_rate=told.learning_rate)
    _set_up(settings, process.rank)
    model = from_json(brief["blueprint"], classes=[Blueprint]).build()
    if "contents" in brief:
        weight_cache.remember([settings.model, ModelState(model).fingerprint()], brief["contents"])
    with _trainer(model, None, settings, process, bool(brief["share_data"])) as trainer:
        signal.signal(signal.SIGTERM, lambda *_: trainer.request_stop())
        trainer.follow()


def _trainer(
    model: Any, sample: Any, settings: TrainSettings, process: ProcessConfiguration, shares: bool
) -> Trainer:
    class Finetuner(Trainer):
        _private = not shares

        def _join(self, *arguments: Any) -> Job:
            if (job := super()._join(*arguments)).rejoining and not process.rank:
                job.leave()
                raise InputError("Rank 0 cannot rejoin. Start all ranks again, with --resume.")
            return job

    options = trainer_options(settings, process, settings.learning_rate or 0.0)
    return Finetuner(model, loss_fn, sample=sample, data="local", weights=settings.model, **options)


def _folder(name: str) -> Path:
    return Path(name).resolve() if Path(name).exists() else download(name, online=True)


def _read(
    settings: TrainSettings, own: FinetuneSettings, display: Display
) -> tuple[Task, Blueprint, TrainSettings]:
    """The data, the model, and the settings with the number of steps and the learning rate."""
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
    folder = _folder(name)
    task.config.name_or_path = str(folder) if Path(name).exists() else name
    blueprint = Blueprint(task.kind, without_code(task.config.to_dict()))
    if own.lora_rank:
        trained = _trained_modules(blueprint, folder, name)
        blueprint = Blueprint(task.kind, blueprint.config, own.lora_rank, trained, own.bits)
    steps = own.steps or math.ceil(own.epochs * -(-len(task.training) // settings.batch_size))
    rate = settings.learning_rate or (_LORA_LEARNING_RATE if own.lora_rank else _LEARNING_RATE)
    return task, blueprint, dataclasses.replace(settings, steps=steps, learning_rate=rate)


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


def _set_up(settings: TrainSettings, rank: int) -> None:
    """Each rank tells of the weights that it gets, and only the first of those that are new."""
    torch.manual_seed(settings.seed)
    transformers.logging.set_verbosity_error()
    log = logging.getLogger("loftnn.weights")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler(sys.stdout))
    handler.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))
    if rank:
        warnings.simplefilter("ignore", NewWeightsWarning)
