"""Devices and the links between them, as numbers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Member:
    """One rank's device. A layer takes it the time measured for its `kind`, over `speed`."""

    name: str
    kind: str
    speed: float = 1.0
    memory_bytes: int | None = None


@dataclass(frozen=True, eq=False)
class Cluster:
    """Members by rank. Both arrays are indexed [sender, receiver]."""

    members: tuple[Member, ...]
    bytes_per_second: Array
    delay_seconds: Array
