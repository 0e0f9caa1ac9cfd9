"""What kind of device a rank has, and how fast it is right now."""

import platform
import time
from pathlib import Path

import torch

_SPEED_SECONDS = 0.25


def kind_of(device: torch.device) -> str:
    """Devices of one kind need the same time for a layer, up to a factor."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [
        line.partition(":")[2].strip()
        for line in lines
        if line.startswith(("model name", "CPU part"))
    ]
    name = names[0] if names else platform.processor()
    return (
        f"{platform.machine()} {name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def clock(device: torch.device) -> float:
    """The wall clock, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def products_per_second(device: torch.device) -> float:
    """By the wall clock, so that throttling and other users of the device count."""
    side = 2048 if device.type == "cuda" else 256
    matrix = torch.ones(side, side, dtype=torch.float32, device=device)
    result = matrix @ matrix
    start, count = clock(device), 0
    while (elapsed := clock(device) - start) < _SPEED_SECONDS:
        torch.mm(matrix, matrix, out=result)
        count += 1
    return count / elapsed
