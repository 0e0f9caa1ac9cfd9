"""What each rank of `loftnn train` runs."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from loftnn.accelerator import resolve_device
from loftnn.api.trainer import Trainer
from loftnn.cli.brief import settings_from, told_settings
from loftnn.cli.checkpoints import Checkpoints
from loftnn.cli.display import Display
from loftnn.cli.logs import tensorboard, write_trace
from loftnn.cli.settings import TrainSettings
from loftnn.comm.job import Job
from loftnn.comm.lobby import Hosting
from loftnn.comm.rendezvous import open_rendezvous
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, LoftError
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.net.peer import Note
from loftnn.plan import Plan
from loftnn.recipes.gpt import GPT, SIZES, next_character_loss
from loftnn.recipes.language import LanguageRecipe
from loftnn.recipes.recipe import Batches, Recipe
from loftnn.recipes.weights import prepare_folder, write_weights
from loftnn.tools.figures import new_figure
from loftnn.units import format_ranks, printable

_TRACED_STEPS = 5
_SITES_DIFFER = "Some sites are out of contact, so their models differ. --wait waits for them."


def run(settings: TrainSettings) -> None:
    """Loads the recipe, then trains, saves and validates it as one rank of the job."""
    process = dataclasses.replace(ProcessConfiguration.from_env(), backend=settings.backend)
    with contextlib.ExitStack() as stack:
        starting: Any = _reporting_startup_errors(
            process, bool(settings.sites or settings.recovery)
        )
        if has_helpers := bool((hosting := Hosting.from_env()) and hosting.has_helpers):
            rendezvous = stack.enter_context(open_rendezvous(process))
            if process.rank:
                return follow(settings, process, rendezvous.brief())
            starting = rendezvous.briefing()
        with starting as brief:
            recipe, log = _prepare(settings, process, stack)
            if has_helpers:
                if settings.sites:
                    raise InputError("Each site needs the data. Give loftnn join this command too.")
                rate = settings.learning_rate or recipe.learning_rate
                told = told_settings(dataclasses.replace(settings, learning_rate=rate))
                brief.update(settings=told, outputs=recipe.outputs)
        _train(settings, process, recipe, log, has_helpers)


def follow(settings: TrainSettings, process: ProcessConfiguration, brief: Note) -> None:
    """Serves as a rank without data, under rank 0's settings."""
    told = dataclasses.replace(settings_from(brief["settings"]), device=settings.device)
    model: torch.nn.Module
    loss_fn: Callable[..., torch.Tensor] = torch.nn.functional.cross_entropy
    if told.recipe == "gpt":
        model, loss_fn = GPT(SIZES[told.model], int(brief["outputs"])), next_character_loss
    else:
        from loftnn.recipes.vision import vision_model

        model = vision_model(told.model, int(brief["outputs"]))
    options = trainer_options(told, process, told.learning_rate or 0.0)
    with _Sharing(model, loss_fn, sample=None, data="local", **options) as trainer:
        trainer.follow()


class _Sharing(Trainer):
    """A trainer whose plans may send the first rank's samples to the others."""

    _private = False


def _prepare(
    settings: TrainSettings, process: ProcessConfiguration, stack: contextlib.ExitStack
) -> tuple[Recipe, Callable[..., None]]:
    """The recipe, and what writes TensorBoard's log."""
    resolve_device(settings.device)
    if process.rank in ([r[0] for r in settings.sites.ranks] if settings.sites else [0]):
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
    return recipe, log


def _train(
    settings: TrainSettings,
    process: ProcessConfiguration,
    recipe: Recipe,
    log: Callable[..., None],
    has_helpers: bool,
) -> None:
    sites = settings.sites.ranks if settings.sites else [range(process.world_size)]
    site = next((n for n, ranks in enumerate(sites) if process.rank in ranks), 0)
    display = Display(quiet=process.rank != sites[site][0])
    size = sum(parameter.numel() for parameter in recipe.model.parameters())
    display.say(f"Model: {settings.recipe} {settings.model}, {size:,} parameters")
    display.say(f"Data: {recipe.summary}")
    if len(sites[site]) > 1 and not isinstance(settings.plan, Plan):
        display.say(f"Measuring and planning for {len(sites[site])} ranks")

    options = trainer_options(settings, process, settings.learning_rate or recipe.learning_rate)

    class Comparing(Trainer):
        _shared = settings.shared()

    kind, data = (_Sharing, "local") if has_helpers else (Comparing, "shared")
    with kind(
        recipe.model, recipe.loss_fn, sample=next(recipe.batches()), data=data, **options
    ) as trainer:
        display.say(f"\n{trainer.plan.explanation or describe(trainer.plan)}\n")
        checkpoints = Checkpoints(trainer, settings, recipe, display)
        run_steps(trainer, settings, recipe, site, checkpoints, display, log)
        everyone = not settings.sites or trainer.merge(settings.wait_seconds)
        if settings.sites:
            display.say("All sites have one model." if everyone else _SITES_DIFFER)
        if settings.out is not None:
            state = trainer.state_dict()
            if process.rank == trainer.ranks[0]:
                metadata = {"recipe": settings.recipe, "model": settings.model, **recipe.metadata}
                folder = settings.out if everyone else settings.out / f"site-{site}"
                display.say(f"Wrote {write_weights(folder, state, metadata)}")
        display.say("Validating")
        for line in recipe.validate(trainer):
            display.say(line)


def trainer_options(
    settings: TrainSettings, process: ProcessConfiguration, learning_rate: float
) -> dict[str, Any]:
    """The keywords for `Trainer`: AdamW with a warm-up, a cosine decay and clipping at 1."""

    def rate(step: int) -> float:
        warm = min(1.0, (step + 1) / (0.05 * settings.steps))
        return warm * (0.55 + 0.45 * math.cos(math.pi * step / settings.steps))

    return {
        "optimizer": recipe_optimizer(learning_rate),
        "plan": settings.plan,
        "scheduler": lambda built: torch.optim.lr_scheduler.LambdaLR(built, rate),
        "max_grad_norm": 1.0,
        "compression": settings.compression,
        "device": settings.device,
        "process_config": process,
        "recovery": settings.recovery,
        "sites": settings.sites,
    }


def run_steps(
    trainer: Trainer,
    settings: TrainSettings,
    recipe: Batches,
    site: int,
    checkpoints: Checkpoints,
    display: Display,
    log: Callable[..., None],
) -> None:
    rank, first = ProcessConfiguration.from_env().rank, trainer.steps
    # A rank that rejoins must begin with a step.
    trace, first_traced = None, max(first + (first > 0), settings.steps - _TRACED_STEPS)
    batches = itertools.islice(recipe.batches(first, site), max(0, settings.steps - first))
    with display.progress(first, settings.steps) as advance, contextlib.ExitStack() as tracing:
        for inputs, targets in batches:
            if settings.trace and trainer.steps == first_traced:
                trace = tracing.enter_context(trainer.tracing())
            learning_rate = trainer.optimizer.param_groups[0]["lr"]
            loss = trainer.step(inputs, targets)
            display.set_quiet(rank != trainer.ranks[0])
            advance(loss, len(targets))
            log(trainer.steps, loss, learning_rate, len(targets))
            if not math.isfinite(loss):
                raise LoftError(f"The loss is {loss} at step {trainer.steps}. Lower --lr.")
            checkpoints.after_step()
    if trace and settings.trace and rank == trainer.ranks[0] and not site:
        write_trace(trace, settings.trace, display)


def describe(plan: Plan) -> str:
    """Lists the stages of a plan that has no explanation, since no planner made it."""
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
def _reporting_startup_errors(process: ProcessConfiguration, alone: bool) -> Iterator[None]:
    """Tells the other ranks if this one fails before it has joined the job, unless `alone`."""
    try:
        yield
    except LoftError as error:
        if process.world_size == 1 or alone:  # the others may be out of reach, or far ahead
            raise
        # The other ranks would wait for this one until the timeout, so it joins to tell them.
        sys.stderr.write(f"loftnn (rank {process.rank}): error: {printable(str(error))}\n")
        with contextlib.suppress(LoftError):
            job = Job(process, torch.device("cpu"))
            job.transport.broadcast_error(
                LoftError(f"Rank {process.rank} could not start: {error}")
            )
            job.leave()
        sys.exit(1)
