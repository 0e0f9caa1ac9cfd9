"""The memory of this rank's device."""

import psutil
import torch

from loftnn.accelerator import DeviceLike, resolve_device

__all__ = ["free_memory", "initially_free_memory", "total_memory"]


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
