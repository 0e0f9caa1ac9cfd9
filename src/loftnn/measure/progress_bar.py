"""Showing that a measurement is under way: a bar on a terminal, and log records elsewhere."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger("loftnn")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Yields a function to call with what is being done, and the fraction of it that is done."""
    console = Console(stderr=True)
    # Drawn only between measurements, since a thread for it would disturb them.
    bar = Progress(console=console, transient=True, auto_refresh=False)
    task, shown = bar.add_task("", total=1), ("", 0)

    def show(label: str, part: float) -> None:
        nonlocal shown
        if console.is_terminal and shown != (label, int(20 * part)):
            bar.update(task, description=label, completed=part, refresh=True)
        elif not console.is_terminal and shown[0] != label:
            log.info(label)
        shown = (label, int(20 * part))

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show
