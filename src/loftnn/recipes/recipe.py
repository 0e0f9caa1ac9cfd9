"""What `loftnn train` needs from a recipe."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from loftnn.api.trainer import Trainer


class Batches(Protocol):
    """What the loop over steps and its checkpoints need."""

    learning_rate: float
    summary: str  # of the data, in a line

    def batches(self, first: int = 0, site: int = 0) -> Iterator[tuple[Any, Tensor]]:
        """Yields batches without end, from step `first` on: the same on every rank of a site."""


class Recipe(Batches, Protocol):
    """A model with its data, its loss and its validation."""

    model: nn.Module
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    outputs: int  # the number of characters or classes
    metadata: dict[str, str]  # what it takes to use the weights

    def validate(self, trainer: Trainer) -> list[str]:
        """Evaluates the trained model, and returns lines to show. Every rank calls this."""
