"""Showing that slow work is under way: a bar on a terminal, and a log record elsewhere."""

import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

log = logging.getLogger("loftnn")

QUIET_SECONDS = 1.5


@contextlib.contextmanager
def progress(
    label: str, total: float | None = None, logged: bool = True
) -> Iterator[Callable[[float], None]]:
    """Shows `label` if the block takes long. Yields a function that adds to what is done."""
    # An export silences the logger and stderr, so both are looked up beforehand.
    console, logged = Console(file=sys.stderr), logged and log.isEnabledFor(logging.INFO)
    columns = (label, BarColumn(), TimeRemainingColumn() if total else TimeElapsedColumn())
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)

    def show() -> None:
        if total == 0:
            return
        if console.is_terminal and os.environ.get("LOCAL_RANK", "0") == "0":  # ranks may share it
            bar.start()
        elif logged:
            log.handle(log.makeRecord(log.name, logging.INFO, __file__, 0, label, (), None))

    timer = threading.Timer(QUIET_SECONDS, show)
    timer.start()
    try:
        yield functools.partial(bar.advance, task)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
