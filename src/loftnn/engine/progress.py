"""How far a training has come."""

from dataclasses import dataclass, replace
from typing import Any

from loftnn.graph.randomness import seed_from


@dataclass(frozen=True)
class Progress:
    """The step count, the version of the state, and the position of the model's random streams.

    It is the same on every rank between two commands.
    """

    seed: int
    steps: int = 0
    other_calls: int = 0  # evaluations and predictions, which draw from streams of their own
    version: int = 0  # rises with each command that changes the state
    result: Any = None  # of the command that made this version
    grad_norm: float | None = None  # of the last step
    run: str = ""  # the same in all checkpoints that go back to one start
    site: Any = None  # what the model has of other sites' work, as JSON

    def next_seed(self, training: bool, *more: object) -> int:
        """The seed of the random streams for the next step, or for the next other batch."""
        return seed_from(self.seed, training, self.steps if training else self.other_calls, *more)

    def after_batch(self, training: bool) -> "Progress":
        if training:
            return replace(self, steps=self.steps + 1)
        return replace(self, other_calls=self.other_calls + 1)

    def after_change(self, result: Any) -> "Progress":
        return replace(self, version=self.version + 1, result=result)
