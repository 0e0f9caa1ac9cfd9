"""What `loftnn train` needs from a recipe."""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor, nn

from loftnn.api.trainer import Trainer


class Recipe(Protocol):
    model: nn.Module
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    learning_rate: float
    summary: str  # of the data, in a line
    metadata: dict[str, str]  # what it takes to use the weights

    def batches(self, first: int = 0, site: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """From that step on, without end, and the same on every rank of a site."""

    def validate(self, trainer: Trainer) -> list[str]:
        """Every rank calls this, and gets lines to show."""
