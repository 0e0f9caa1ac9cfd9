"""What a command shows: lines, the plan as a table, and progress."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from loftnn.plan import Plan, shares_of
from loftnn.units import format_ranks, format_seconds

_PLAIN_LINES = 10
_LONGEST_SILENCE_SECONDS = 30.0


def printable(text: str) -> str:
    """Text from a user's files must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


class Display:
    """Shows nothing if `quiet`, as on all ranks but the first."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False)

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        shown = printable(text).encode(encoding, "replace").decode(encoding)
        self._console.print(shown, soft_wrap=True)

    def plan(self, plan: Plan, layer_names: Sequence[str], world_size: int) -> None:
        table = Table("Stage", "Layers", "From", "Ranks", "Shares", box=box.SIMPLE_HEAD)
        starts = [int(stage.start) for stage in plan.stages]
        for number, stage in enumerate(plan.stages):
            start, end = starts[number], [*starts, len(layer_names)][number + 1]
            table.add_row(
                str(number),
                f"{start}-{end - 1}",
                layer_names[start],
                ", ".join(map(str, stage.ranks)),
                ":".join(f"{share:g}" for share in shares_of(stage)),
            )
        self._console.print(table)
        line = f"Microbatches: {plan.num_microbatches}."
        if plan.predicted_step_seconds is not None:
            line += f" Predicted: {format_seconds(plan.predicted_step_seconds)} a step."
        if idle := set(range(world_size)).difference(*(stage.ranks for stage in plan.stages)):
            line += f" Not used: {format_ranks(idle)}."
        self.say(line)

    @contextlib.contextmanager
    def progress(self, steps: int) -> Iterator[Callable[[float, int], None]]:
        """Gives a function to call after each step, with its loss and its number of samples."""
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        live = self._console.is_terminal and not self._console.quiet
        bar = Progress(*columns, console=self._console, refresh_per_second=4)
        task = bar.add_task("", total=steps)
        start = last_line = time.monotonic()
        done = samples = 0

        def advance(loss: float, rows: int) -> None:
            nonlocal done, samples, last_line
            done, samples, now = done + 1, samples + rows, time.monotonic()
            figures = f"loss {loss:.3f}  {samples / (now - start):,.0f} samples/s"
            due = done in (1, steps) or not done % max(1, steps // _PLAIN_LINES)
            if live:
                bar.update(task, completed=done, description=figures)
            elif due or now - last_line > _LONGEST_SILENCE_SECONDS:
                last_line = now
                self.say(f"step {done}/{steps}  {figures}")

        with bar if live else contextlib.nullcontext():
            yield advance
