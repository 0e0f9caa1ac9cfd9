"""What a command shows: lines, the plan as a table, and progress."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from loftnn.cluster import Cluster
from loftnn.units import format_bytes, format_rate, format_seconds, format_table, printable

_PLAIN_LINES = 10
_LONGEST_SILENCE_SECONDS = 30.0


class Display:
    """Prints a command's output, or nothing if `quiet`, as on all ranks but the first."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, emoji=False, highlight=False)

    def set_quiet(self, quiet: bool) -> None:
        self._console.quiet = quiet

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        shown = printable(text).encode(encoding, "replace").decode(encoding)
        self._console.print(shown, soft_wrap=True)

    def cluster(self, cluster: Cluster) -> None:
        """Prints a table of the devices and their worst links."""
        rows = [
            [
                str(rank),
                member.name,
                f"{member.gflops:.3g}",
                format_bytes(member.memory_bytes or 0),
                format_rate(cluster.bytes_per_second[rank].min()),
                format_seconds(cluster.delay_seconds[rank].max()),
            ]
            for rank, member in enumerate(cluster.members)
        ]
        headings = ["Rank", "Name", "GFLOPS", "Memory", "Slowest link out", "Longest delay"]
        self.say(format_table(headings, rows))

    @contextlib.contextmanager
    def progress(self, first: int, steps: int) -> Iterator[Callable[[float, int], None]]:
        """Shows progress. Yields a function to call after each step with its loss and samples."""
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        live = self._console.is_terminal and not self._console.quiet
        bar = Progress(*columns, console=self._console, refresh_per_second=4)
        task = bar.add_task("", total=steps, completed=first)
        start = last_line = time.monotonic()
        done, samples = first, 0

        def advance(loss: float, rows: int) -> None:
            nonlocal done, samples, last_line
            done, samples, now = done + 1, samples + rows, time.monotonic()
            figures = f"loss {loss:.3f}  {samples / (now - start):,.0f} samples/s"
            due = done in (first + 1, steps) or not done % max(1, steps // _PLAIN_LINES)
            if live:
                bar.update(task, completed=done, description=figures)
            elif due or now - last_line > _LONGEST_SILENCE_SECONDS:
                last_line = now
                left = format_seconds((now - start) / (done - first) * (steps - done))
                self.say(f"step {done}/{steps}  {figures}" + f"  {left} left" * (done < steps))

        with bar if live else contextlib.nullcontext():
            yield advance
