"""All that is particular to CUDA: choosing a device, and a GPU's clock, memory and streams.

The rest of LoftNN passes a `torch.device` around, and asks here where a GPU behaves otherwise.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist

from loftnn import cgroups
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


def memory_name(device: torch.device) -> str:
    """The same for the ranks of a host that share one memory, whatever each calls its GPU.

    A Jetson's GPU has the host's.
    """
    if not is_gpu(device) or (found := torch.cuda.get_device_properties(device)).is_integrated:
        return "cpu"
    return str(found.uuid)


def free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    """The device's memory. On a GPU, what torch has cached for this process counts as free."""
    host, limits = psutil.virtual_memory(), list(cgroups.limits())
    total, free = map(min, zip((host.total, host.available), *limits, strict=True))
    if not is_gpu(device):
        return free, total
    if memory_name(device) != "cpu":
        free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - allocated_bytes(device), total


def current_stream(device: torch.device) -> Stream:
    return torch.cuda.current_stream(device) if is_gpu(device) else None


def on_stream(stream: Stream) -> contextlib.AbstractContextManager[Any]:
    """A context in which this thread's kernels are queued on `stream`."""
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


def queued_work(device: torch.device) -> Callable[[], None] | None:
    """What waits for all that is queued on this thread's stream so far. None on a CPU."""
    stream = current_stream(device)
    return stream.record_event().synchronize if stream else None


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Has cuDNN convolve float32 exactly. By default its rounding depends on the layout."""
    cudnn: Any = torch.backends.cudnn
    try:
        owner, name, exact, before = cudnn, "allow_tf32", False, cudnn.allow_tf32
    except RuntimeError:  # the script has used the newer setting, and torch refuses to mix them
        owner, name, exact = cudnn.conv, "fp32_precision", "ieee"  # type: ignore[assignment]
        before = owner.fp32_precision
    setattr(owner, name, exact)
    try:
        yield
    finally:
        setattr(owner, name, before)


def default_backend(device: torch.device) -> str:
    return "nccl" if is_gpu(device) else "gloo"


def uses_nccl(backend: str, device: torch.device) -> bool:
    """Whether a rank with that backend and device asks for NCCL. Raises if torch lacks it."""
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
