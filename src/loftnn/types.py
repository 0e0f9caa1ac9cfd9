"""Small values of the public interface."""

from dataclasses import dataclass
from enum import Enum


class Device(str, Enum):
    """The kind of device that a rank computes on."""

    cpu = "cpu"
    cuda = "cuda"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Worker:
    """A rank as the planner saw it. `compute_capacity` is its speed relative to the fastest."""

    rank: int
    compute_capacity: float
    batch_size_limit: int
    device_memory: int | None = None
