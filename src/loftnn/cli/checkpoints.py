"""A command's checkpoint: resuming, and saving at intervals and on SIGTERM."""

import signal
import sys

from loftnn.api.trainer import Trainer
from loftnn.cli.display import Display
from loftnn.cli.settings import TrainSettings
from loftnn.errors import CheckpointError, InputError, NoCheckpointError
from loftnn.recipes.recipe import Batches
from loftnn.state.checkpoint import is_damage

_SAVE_EVERY = 100


class Checkpoints:
    """Resumes a run and saves it as it goes. Every rank makes one; without `--out` it is idle."""

    def __init__(
        self, trainer: Trainer, settings: TrainSettings, recipe: Batches, display: Display
    ) -> None:
        self._trainer, self._settings, self._display = trainer, settings, display
        self._folder = settings.out and settings.out / "checkpoint"
        # These decide the order of the data and the learning rate, so a resumed run must match.
        self._run_flags = {
            "--seed": settings.seed,
            "--batch-size": settings.batch_size,
            "--lr": settings.learning_rate or recipe.learning_rate,
            "--data": recipe.summary.partition(" from ")[0],
        }
        trainer._keeps_previous = True
        if self._folder:
            signal.signal(signal.SIGTERM, lambda *_: trainer.request_stop())
        if settings.resume:
            self._resume()
        elif self._folder and not trainer.steps and self._checkpoint_exists():
            raise InputError(
                f"{self._folder} holds a checkpoint, which this run would replace. Add --resume, "
                "delete that folder, or choose another --out."
            )

    def after_step(self) -> None:
        """Saves if a checkpoint is due, and exits after saving if a rank was asked to stop."""
        trainer, settings = self._trainer, self._settings
        due = not trainer.steps % (settings.save_every or _SAVE_EVERY)
        if self._folder and (due or trainer.should_stop or trainer.steps == settings.steps):
            trainer.save(self._folder, self._run_flags)
        if trainer.should_stop:
            self._display.say(f"Saved step {trainer.steps} in {self._folder}. Go on with --resume.")
            if settings.recovery:  # else ranks without data would take this one for lost
                trainer.close()
            sys.exit(128 + signal.SIGTERM)

    def _checkpoint_exists(self) -> bool:
        """Finds out by loading, which tells all ranks, since each has a disk of its own."""
        assert self._folder is not None
        try:
            self._trainer.load(self._folder)
        except CheckpointError as error:
            return not isinstance(error, NoCheckpointError)
        return self._trainer.steps > 0

    def _resume(self) -> None:
        assert self._folder is not None
        try:
            stored = self._trainer.load(self._folder)
        except NoCheckpointError:
            return self._display.say(f"There is no checkpoint in {self._folder} yet.")
        except CheckpointError as error:
            cause = str(error).partition(" Build that model")
            if not (cause[1] or is_damage(error)):  # a sound checkpoint must not be deleted
                raise
            remedy = "Give the same model and data" if cause[1] else "To start over, delete it"
            raise CheckpointError(f"{cause[0]} {remedy}, or choose another --out.") from None
        for flag, value in self._run_flags.items() if isinstance(stored, dict) else ():
            if stored.get(flag, value) != value:
                raise CheckpointError(
                    f"{self._folder} was trained with {flag} {stored[flag]}, and this run has "
                    f"{value}. Give the same, or choose another --out."
                )
        steps = self._trainer.steps
        is_done = 0 < (self._settings.steps or 0) <= steps
        self._display.say(
            f"Going on from step {steps}" + ", so --steps leaves none to take" * is_done
        )
