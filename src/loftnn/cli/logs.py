"""What `loftnn train` can write down about its steps: a trace, and curves for TensorBoard."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from loftnn.cli.display import Display
from loftnn.errors import InputError
from loftnn.runtime.trace import Trace
from loftnn.tools.figures import save
from loftnn.tools.timeline import draw_trace


def write_trace(trace: Trace, folder: Path, display: Display) -> None:
    """Writes a trace and its picture into `folder`, and prints its summary."""
    trace.save(folder / "trace.json")
    save(draw_trace(trace), folder / "trace.png")
    display.say(f"\n{trace.summary}\nWrote {folder / 'trace.json'} and {folder / 'trace.png'}\n")


@contextlib.contextmanager
def tensorboard(folder: Path | None) -> Iterator[Callable[[int, float, float, int], None]]:
    """Yields a function that logs a step's number, loss, learning rate and number of samples.

    Without a `folder`, that function does nothing.
    """
    if folder is None:
        yield lambda *_: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(folder.absolute()), flush_secs=10)
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Choose another place.") from None
    last = None

    def log(step: int, loss: float, learning_rate: float, rows: int) -> None:
        nonlocal last
        writer.add_scalar("loss", loss, step)
        writer.add_scalar("learning_rate", learning_rate, step)
        if last is not None:
            writer.add_scalar("samples_per_second", rows / (time.perf_counter() - last), step)
        last = time.perf_counter()

    with writer:
        yield log
