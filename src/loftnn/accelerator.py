"""All that is particular to CUDA: choosing a device, and a GPU's clock, memory, streams and NCCL.

The rest of LoftNN passes a `torch.device` around, and asks here where a GPU behaves otherwise.
"""

import contextlib
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from loftnn.errors import InputError
from loftnn.types import Device

DeviceLike = Device | str | torch.device
Stream = torch.cuda.Stream | None  # None on a CPU, which has no streams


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


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def make_current(device: torch.device) -> None:
    """Makes a GPU the one that this thread's kernels and collectives run on."""
    if is_gpu(device):
        torch.cuda.set_device(device)


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def wall_clock(device: torch.device) -> float:
    """The time in seconds, read once the device has finished all that is queued on it."""
    if is_gpu(device):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast computes in on that device, or None while it is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def generators(device: torch.device) -> list[torch.Generator]:
    """The generators of torch that a model on that device can draw from."""
    if not is_gpu(device):
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def allocated_bytes(gpu: torch.device, peak: bool = False) -> int:
    """What this process's tensors take on the GPU: now, or at most so far."""
    return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)(gpu)


def free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    """The device's memory. On a GPU, what torch has cached for this process counts as free."""
    if not is_gpu(device):
        return (host := psutil.virtual_memory()).available, host.total
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - allocated_bytes(device), total


def current_stream(device: torch.device) -> Stream:
    return torch.cuda.current_stream(device) if is_gpu(device) else None


def new_stream(device: torch.device) -> Stream:
    return torch.cuda.Stream(device) if is_gpu(device) else None


def on_stream(stream: Stream) -> contextlib.AbstractContextManager[Any]:
    """A context in which this thread's kernels are queued on `stream`."""
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


def use_on_this_stream(tensor: Tensor) -> Tensor:
    """Keeps a tensor that another stream allocated from being reused while this one reads it."""
    if stream := current_stream(tensor.device):
        tensor.record_stream(stream)
    return tensor


def default_backend(device: torch.device) -> str:
    return "nccl" if is_gpu(device) else "gloo"


def uses_nccl(backend: str, device: torch.device) -> bool:
    """Whether a rank with that backend and device sends on NCCL. Raises if it should but cannot."""
    if (wanted := backend == "nccl" and is_gpu(device)) and not dist.is_nccl_available():
        raise InputError("This build of torch has no NCCL. Use backend='gloo'.")
    return wanted


def group_backend(backend: str, nccl_ranks: int, world_size: int) -> str:
    """The backend of torch's default group, in a job of which that many ranks use NCCL."""
    if backend == "nccl" and not nccl_ranks:
        raise InputError(
            "backend='nccl' joins GPUs, but no rank has one. "
            "Pass device='cuda', or use backend='gloo'."
        )
    return "cpu:gloo,cuda:nccl" if nccl_ranks == world_size else "gloo"


def nccl_pair(timeout: timedelta, store: dist.Store, side: int) -> Any:
    """One side, 0 or 1, of an NCCL group of two ranks."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, side, 2, options)
