"""Keeping this rank to its memory limit while it trains."""

import math
import warnings

import torch

from loftnn import process_memory
from loftnn.units import format_bytes

_TIGHT = 0.4  # of the room between what the process holds and its limit


class MemoryGuard:
    """Warns if the rank passes its limit. Under a tight one, it has freed memory returned at once.

    Without `predicted_bytes`, any limit counts as tight. `room` is how many times the sample's
    rows fit within the limit.
    """

    def __init__(
        self, device: torch.device, limit_bytes: float | None, predicted_bytes: int | None
    ) -> None:
        self._device, self._limit_bytes = device, limit_bytes
        self.room = math.inf
        if limit_bytes:
            held = process_memory.held_bytes(device)
            needed = math.inf if predicted_bytes is None else max(predicted_bytes - held, 1)
            self.room = max(1.0, (limit_bytes - held) / needed)
            if device.type == "cpu" and needed > _TIGHT * (limit_bytes - held):
                process_memory.return_freed_memory_at_once()
        self.check("before training. Build the model on the meta device, and pass weights=")

    def check(
        self, remedy: str = "in a step. Use a lower limit for planning, or more microbatches"
    ) -> None:
        """Warns the first time that the peak so far is found to be over the limit."""
        if (
            self._limit_bytes
            and (peak := process_memory.peak_bytes(self._device)) > self._limit_bytes
        ):
            limit, self._limit_bytes = format_bytes(self._limit_bytes), None
            warnings.warn(
                f"This rank has held {format_bytes(peak)}, over its limit of {limit}, {remedy}.",
                stacklevel=2,
            )
