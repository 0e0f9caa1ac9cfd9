"""What this process holds: its resident size on a CPU, the allocator's on a GPU."""

import ctypes
import os
import platform
import sys
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from loftnn.accelerator import allocated_bytes, free_and_total_bytes, is_gpu
from loftnn.host import peak_resident_bytes
from loftnn.plan import memory_limit_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING_BYTES = 128 << 10
_ROOMY, _ROOMY_BYTES = 20, 4 << 30  # times the weights, and beside them
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def stated_limit(option: int | str | None = None) -> int | None:
    """The memory limit in bytes that the user gave: in `option`, or in LOFTNN_MEMORY_LIMIT."""
    if option is not None:
        return memory_limit_bytes(option, "memory_limit")
    return memory_limit_bytes(os.environ.get("LOFTNN_MEMORY_LIMIT") or None, "LOFTNN_MEMORY_LIMIT")


def limit_bytes(device: torch.device, weights_bytes: int) -> int | None:
    """The limit that the user gave, or else a container's that may be tight for such weights."""
    if (stated := stated_limit()) or is_gpu(device):
        return stated
    free, total = free_and_total_bytes(device)
    is_tight = total < min(psutil.virtual_memory().total, _ROOMY_BYTES + _ROOMY * weights_bytes)
    return held_bytes(device) + free if is_tight else None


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


def resident_bytes(tensors: Sequence[Tensor]) -> int:
    """The part of `held_bytes` that these tensors make up."""
    mappings = mappings_of(tensors)
    unmapped = sum(t.nbytes for t, mapping in zip(tensors, mappings, strict=True) if not mapping)
    return unmapped + sum(mapping.resident_bytes for mapping in set(mappings) if mapping)


class FileMapping(NamedTuple):
    """A file in memory, as `from_pretrained` leaves it. Only pages that were read are resident."""

    addresses: range
    resident_bytes: int


def mappings_of(tensors: Sequence[Tensor]) -> list[FileMapping | None]:
    """For each tensor, the private mapping of a file that it lies in, if there is one."""
    addresses = [
        t.data_ptr() if t.is_cpu and not t.is_sparse and not t.untyped_storage().resizable() else 0
        for t in tensors
    ]
    files = []
    if sys.platform == "linux" and any(addresses):
        for found in psutil.Process().memory_maps(grouped=False):
            if found.path.startswith("/") and "p" in found.perms:
                span = range(*(int(end, 16) for end in found.addr.split("-")))
                files.append(FileMapping(span, found.rss))
    return [next((f for f in files if address in f.addresses), None) for address in addresses]


def return_freed_memory_at_once() -> None:
    """Stops glibc from keeping freed tensors, by which the resident size outgrows any prediction.

    The price is a page fault for each page of each new tensor, so this is for tight limits.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 4 * _OWN_MAPPING_BYTES)
