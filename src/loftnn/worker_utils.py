"""The memory of this rank's device."""

import psutil

from loftnn import accelerator
from loftnn.accelerator import DeviceLike, is_gpu, resolve_device

__all__ = ["free_memory", "initially_free_memory", "total_memory"]


def total_memory(device: DeviceLike) -> int:
    """Bytes of memory that the device has."""
    if is_gpu(resolved := resolve_device(device)):
        return accelerator.free_and_total_bytes(resolved)[1]
    return psutil.virtual_memory().total


def free_memory(device: DeviceLike) -> int:
    """Bytes that this process could still allocate on the device."""
    if is_gpu(resolved := resolve_device(device)):
        return accelerator.free_and_total_bytes(resolved)[0]
    return psutil.virtual_memory().available


def initially_free_memory(device: DeviceLike) -> int:
    """Bytes that were free before this process put tensors on the device.

    For the CPU that is the moment when this module was imported.
    """
    if is_gpu(resolved := resolve_device(device)):
        return free_memory(resolved) + accelerator.allocated_bytes(resolved)
    return _FREE_AT_IMPORT


_FREE_AT_IMPORT = psutil.virtual_memory().available
