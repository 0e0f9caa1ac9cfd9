"""What kind of device a rank has, and how fast it is right now."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from loftnn.accelerator import gpu_name, is_gpu, wall_clock
from loftnn.host import processor_name


def kind_of(device: torch.device) -> str:
    """Names a device's kind. Devices of one kind take the same time for a layer, up to a factor."""
    if is_gpu(device):
        return f"{gpu_name(device)}, torch {torch.__version__}"
    name = processor_name()
    return (
        f"{platform.machine()} {name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def work_clock(device: torch.device) -> float:
    """A clock in seconds which, on a CPU, counts only the time that this thread runs.

    Other processes do not disturb what it measures, so that is worth caching.
    """
    return wall_clock(device) if is_gpu(device) else time.thread_time()


def gflops(
    device: torch.device, clock: Callable[[torch.device], float], seconds: float = 0.06
) -> float:
    """Measures a device's GFLOPS in float32 matrix products, for about `seconds`."""
    side = 2048 if is_gpu(device) else 256
    matrix = torch.ones(side, side, dtype=torch.float32, device=device)
    result = torch.mm(matrix, matrix, out=torch.empty_like(matrix))
    start, count = clock(device), 0
    while (elapsed := clock(device) - start) < seconds:
        torch.mm(matrix, matrix, out=result)
        count += 1
    return count * 2 * side**3 / elapsed / 1e9


def core_gflops() -> float:
    """Measures the GFLOPS of one core here, which is what a speed of 1 means in a cluster file."""
    with one_thread():
        return statistics.median(gflops(torch.device("cpu"), work_clock) for _ in range(5))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
