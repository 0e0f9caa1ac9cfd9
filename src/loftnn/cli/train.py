"""One rank of `loftnn train`."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from loftnn.api.trainer import Trainer
from loftnn.cli.display import Display, printable
from loftnn.cli.logs import tensorboard, write_trace
from loftnn.cli.settings import TrainSettings
from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, LoftError
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan
from loftnn.recipes.language import LanguageRecipe
from loftnn.recipes.recipe import Recipe
from loftnn.recipes.weights import prepare_folder, write_weights
from loftnn.tools.figures import new_figure
from loftnn.units import format_ranks
from loftnn.worker_utils import resolve_device

_TRACED_STEPS = 5


def run(settings: TrainSettings) -> None:
    process = dataclasses.replace(ProcessConfiguration.from_env(), backend=settings.backend)
    with contextlib.ExitStack() as stack:
        with _telling_the_others(process):
            resolve_device(settings.device)
            if process.rank == 0:
                for folder in filter(None, (settings.out, settings.trace)):
                    prepare_folder(folder)
                if settings.trace:
                    new_figure(1, 1)  # fails now if matplotlib is missing
            log = stack.enter_context(tensorboard(None if process.rank else settings.tensorboard))
            torch.manual_seed(settings.seed)
            recipe = load_recipe(
                settings.recipe,
                settings.model,
                settings.data,
                settings.batch_size,
                settings.seed,
                settings.image_size,
            )
        _train(settings, process, recipe, log)


def _train(
    settings: TrainSettings, process: ProcessConfiguration, recipe: Recipe, log: Callable[..., None]
) -> None:
    display = Display(quiet=process.rank > 0)
    size = sum(parameter.numel() for parameter in recipe.model.parameters())
    display.say(f"Model: {settings.recipe} {settings.model}, {size:,} parameters")
    display.say(f"Data: {recipe.summary}")
    batches = recipe.batches()
    sample = next(batches)
    if process.world_size > 1 and not isinstance(settings.plan, Plan):
        display.say(f"Measuring and planning for {process.world_size} ranks")

    def rate(step: int) -> float:
        warm = min(1.0, (step + 1) / (0.05 * settings.steps))
        return warm * (0.55 + 0.45 * math.cos(math.pi * step / settings.steps))

    with Trainer(
        recipe.model,
        recipe.loss_fn,
        recipe_optimizer(settings.learning_rate or recipe.learning_rate),
        sample=sample,
        plan=settings.plan,
        scheduler=lambda built: torch.optim.lr_scheduler.LambdaLR(built, rate),
        max_grad_norm=1.0,
        compression=settings.compression,
        device=settings.device,
        process_config=process,
    ) as trainer:
        display.say(f"\n{trainer.plan.explanation or describe(trainer.plan)}\n")
        trace, first_traced = None, max(0, settings.steps - _TRACED_STEPS)
        with display.progress(settings.steps) as advance, contextlib.ExitStack() as tracing:
            for inputs, targets in itertools.islice(
                itertools.chain([sample], batches), settings.steps
            ):
                if settings.trace and trainer.steps == first_traced:
                    trace = tracing.enter_context(trainer.tracing())
                learning_rate = trainer.optimizer.param_groups[0]["lr"]
                advance(loss := trainer.step(inputs, targets), len(inputs))
                log(trainer.steps, loss, learning_rate, len(inputs))
                if not math.isfinite(loss):
                    raise LoftError(f"The loss is {loss} at step {trainer.steps}. Lower --lr.")
        if trace and settings.trace and process.rank == 0:
            write_trace(trace, settings.trace, display)
        if settings.out is not None:
            state = trainer.state_dict()
            if process.rank == 0:
                metadata = {"recipe": settings.recipe, "model": settings.model, **recipe.metadata}
                display.say(f"Wrote {write_weights(settings.out, state, metadata)}")
        for line in recipe.validate(trainer):
            display.say(line)


def describe(plan: Plan) -> str:
    """For a plan that no planner made."""
    lines = [
        f"Stage {n}: from layer {s.start} on {format_ranks(s.ranks)}"
        for n, s in enumerate(plan.stages)
    ]
    return "\n".join([*lines, f"Microbatches: {plan.num_microbatches}"])


def recipe_optimizer(learning_rate: float) -> OptimizerFactory:
    return lambda named: torch.optim.AdamW(named, learning_rate, fused=True)


def load_recipe(
    kind: str, model: str, data: Path | None, batch_size: int, seed: int, image_size: int | None
) -> Recipe:
    if kind == "gpt":
        return LanguageRecipe(model, data, batch_size, seed)
    try:
        from loftnn.recipes.vision import VisionRecipe
    except ImportError as error:
        raise InputError(
            f"The vision recipe needs torchvision ({error}): pip install torchvision"
        ) from None
    return VisionRecipe(model, data, batch_size, seed, image_size)


@contextlib.contextmanager
def _telling_the_others(process: ProcessConfiguration) -> Iterator[None]:
    try:
        yield
    except LoftError as error:
        if process.world_size == 1:
            raise
        # The other ranks would wait for this one until the timeout, so it joins to tell them.
        sys.stderr.write(f"loftnn (rank {process.rank}): error: {printable(str(error))}\n")
        with contextlib.suppress(LoftError):
            job = Job(process, torch.device("cpu"))
            job.transport.report(LoftError(f"Rank {process.rank} could not start: {error}"))
            job.leave()
        sys.exit(1)
