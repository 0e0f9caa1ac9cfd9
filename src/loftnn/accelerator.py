"""Which torch device a rank computes on, its clock and its autocast."""

import time

import torch

from loftnn.errors import InputError
from loftnn.types import Device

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
