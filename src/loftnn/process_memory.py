"""What this process holds: its resident size on a CPU, the allocator's on a GPU."""

import ctypes
import os
import platform
import sys

import psutil
import torch

from loftnn.accelerator import allocated_bytes, is_gpu
from loftnn.host import peak_resident_bytes
from loftnn.plan import memory_limit_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING_BYTES = 128 << 10
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def stated_limit(option: int | str | None = None) -> int | None:
    """The memory limit in bytes that the user gave: in `option`, or in LOFTNN_MEMORY_LIMIT."""
    if option is not None:
        return memory_limit_bytes(option, "memory_limit")
    return memory_limit_bytes(os.environ.get("LOFTNN_MEMORY_LIMIT") or None, "LOFTNN_MEMORY_LIMIT")


def held_bytes(device: torch.device) -> int:
    if is_gpu(device):
        return allocated_bytes(device)
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    return psutil.Process().memory_info().rss


def peak_bytes(device: torch.device) -> int:
    if is_gpu(device):
        return allocated_bytes(device, peak=True)
    if sys.platform != "linux":
        return held_bytes(device)
    return peak_resident_bytes()


def return_freed_memory_at_once() -> None:
    """Stops glibc from keeping freed tensors, by which the resident size outgrows any prediction.

    The price is a page fault for each page of each new tensor, so this is for tight limits.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 4 * _OWN_MAPPING_BYTES)
