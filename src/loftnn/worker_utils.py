"""This rank's device and its memory."""

import time

import psutil
import torch

from loftnn.errors import InputError
from loftnn.types import Device

__all__ = ["free_memory", "initially_free_memory", "total_memory"]

DeviceLike = Device | str | torch.device


def resolve_device(device: DeviceLike | None, local_rank: int | None = None) -> torch.device:
    """The torch device that `device` means. None is a GPU if there is one.

    "cuda" is the local rank's GPU, or the current one without a local rank.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    name = str(device)
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise InputError(f"device must be 'cpu', 'cuda' or such as 'cuda:0', not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count <= int(number or 0):
        raise InputError(
            f"device is {name!r}, but torch sees {count} GPUs here. "
            "Use 'cpu', or a build of torch and a driver that see the GPU."
        )
    if number:
        return torch.device(name)
    index = torch.cuda.current_device() if local_rank is None else local_rank % count
    return torch.device("cuda", index)


def wall_clock(device: torch.device) -> float:
    """Once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def total_memory(device: DeviceLike) -> int:
    """Bytes of memory that the device has."""
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        return torch.cuda.mem_get_info(resolved)[1]
    return psutil.virtual_memory().total


def free_memory(device: DeviceLike) -> int:
    """Bytes that this process could still allocate on the device."""
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        cached = torch.cuda.memory_reserved(resolved) - torch.cuda.memory_allocated(resolved)
        return torch.cuda.mem_get_info(resolved)[0] + cached
    return psutil.virtual_memory().available


def initially_free_memory(device: DeviceLike) -> int:
    """Bytes that were free before this process put tensors on the device.

    For the CPU that is the moment when this module was imported.
    """
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        return free_memory(resolved) + torch.cuda.memory_allocated(resolved)
    return _FREE_AT_IMPORT


_FREE_AT_IMPORT = psutil.virtual_memory().available
