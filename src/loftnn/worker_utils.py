"""The memory of this rank's device."""

from loftnn.accelerator import (
    DeviceLike,
    allocated_bytes,
    free_and_total_bytes,
    is_gpu,
    resolve_device,
)

__all__ = ["free_memory", "initially_free_memory", "total_memory"]


def total_memory(device: DeviceLike) -> int:
    """Bytes of memory that the device has."""
    return free_and_total_bytes(resolve_device(device))[1]


def free_memory(device: DeviceLike) -> int:
    """Bytes that this process could still allocate on the device."""
    return free_and_total_bytes(resolve_device(device))[0]


def initially_free_memory(device: DeviceLike) -> int:
    """Bytes that were free before this process put tensors on the device.

    For the CPU that is the moment when this module was imported.
    """
    if is_gpu(resolved := resolve_device(device)):
        return free_memory(resolved) + allocated_bytes(resolved)
    return _FREE_AT_IMPORT


_FREE_AT_IMPORT = free_memory("cpu")
