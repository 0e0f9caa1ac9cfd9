"""What one rank notes down while it is traced, by its own clock."""

from dataclasses import dataclass, field
from typing import Any

import torch

from loftnn.accelerator import wall_clock


@dataclass
class Recorder:
    """Lists the instructions run, and the messages by peer, call and tag, with their times."""

    device: torch.device
    spans: list[tuple[Any, float, float]] = field(default_factory=list)
    sent: list[tuple[int, int, str, int, float]] = field(default_factory=list)  # with the bytes
    received: list[tuple[int, int, str, float]] = field(default_factory=list)  # when it arrived

    def now(self) -> float:
        return wall_clock(self.device)
