"""What the ranks agree on with each step's commit, and do before the next step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loftnn.engine.progress import Progress


class StepHook:
    """The base of all work between steps. Every rank has the same hooks, in the same order.

    A hook's ranks tell each other their `status` in the exchange that ends a step. So all decide
    alike what to do before the next one, at no cost of another trip.
    """

    def status(self) -> Any:
        """What this hook tells the other ranks at the end of a step, as JSON."""

    def before_step(self, statuses: Sequence[Any] | None) -> None:
        """Gets each rank's status from the last step, or None if there was none on these ranks.

        It may make calls on all ranks. A step that is replayed does not run it.
        """

    def after_step(self, rows: int, seconds: float) -> None:
        """Hears of each step, replayed ones too, once the weights have changed."""

    def after_change(self) -> None:
        """Runs on all ranks after a command other than a step has changed the state."""

    def after_restore(self) -> None:
        """Runs on all ranks once a new group has its state, before any step is replayed."""

    def before_close(self) -> None:
        """Runs on all ranks, followers too, before any of them leaves the job."""

    def checkpoint_folder(self, path: Path, saving: bool) -> Path:
        """The folder that is used when the script names `path`."""
        return path

    def checkpoint_facts(self, progress: Progress) -> dict[str, Any]:
        """What this hook adds to a checkpoint's manifest, as JSON."""
        return {}

    def before_load(self, facts: dict[str, Any]) -> None:
        """Gets a manifest on the rank that has it, before any change. It raises to refuse it."""

    def after_load(self, facts: dict[str, Any]) -> None:
        """Gets the manifest on all ranks, once the checkpoint is loaded."""


class StopRequest:
    """Any rank sets `wanted`. After the next step, `agreed` is true on all."""

    wanted = agreed = False

    def status(self) -> bool:
        return self.wanted
