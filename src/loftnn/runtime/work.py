"""What the executor is given: a model with an example batch, and then one batch after another."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import torch

from loftnn.errors import InputError
from loftnn.graph.capture import CaptureCache, runs
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.sandbox import StandIns


class Workload:
    """A model's captures, and an `example` of its inputs with the `rows` of a whole batch.

    `local_rows` has the number of samples of each rank whose inputs must stay where they are.
    """

    def __init__(
        self,
        captures: CaptureCache,
        inputs: Batch,
        repeats: int = 1,
        local_rows: Mapping[int, int] | None = None,
    ) -> None:
        self.captures, self.state, self.device = captures, captures.state, captures.device
        self.rows, self.local_rows = inputs.rows * repeats, local_rows or {}
        # A graph for one row would hold for no other number.
        self.example = inputs.resized(max(self.rows, 2), torch.device("cpu"))

    def graph(self) -> Graph:
        return self.captures.for_batch(self.example).graph

    def runs_on_stand_ins(self) -> bool:
        return runs(StandIns(self.state, self.device), self.example, 2)

    def as_one_row(self) -> "Workload":
        """The workload of a model that takes its batch only whole."""
        whole = copy.copy(self)
        whole.rows, whole.local_rows = 1, dict.fromkeys(self.local_rows, 1)
        whole.example = self.example.resized(self.rows, torch.device("cpu")).as_one_row()
        return whole


def split_sample(
    sample: Any, captures: CaptureCache, is_list: Callable[[Any], bool] = bool
) -> tuple[Batch, Batch]:
    """The inputs and the targets of a script's `sample`."""
    if not isinstance(sample, (tuple, list)) or len(sample) != 2:
        raise InputError("sample must be one batch as a pair: (inputs, targets).")
    inputs = captures.read(sample[0], sample[1], is_list)
    return inputs, Batch.of_targets(sample[1], inputs)


@dataclass(frozen=True)
class LocalSamples:
    """With local data: how many rows each rank with data has, and this rank's own."""

    counts: tuple[tuple[int, int], ...]
    inputs: Batch | None
    targets: Batch | None


@dataclass(frozen=True)
class GlobalBatch:
    """The batch of all ranks together. Without `targets` there is no loss.

    With `local`, only the shapes of `inputs` and `targets` are real.
    """

    inputs: Batch
    targets: Batch | None
    local: LocalSamples | None = None


class Purpose(Enum):
    """Why a batch is run. The value names its call in error messages."""

    TRAINING = "a training step"
    EVALUATION = "an evaluation"
    PREDICTION = "a prediction"


class StatusSource(Protocol):
    """Something whose status travels with a step's commit, such as a hook."""

    def status(self) -> Any:
        """What this tells the other ranks at the end of a step, as JSON."""


@dataclass(frozen=True)
class Work:
    """One batch, and what to do with it.

    A step may have several batches, which run in order and count as one. Their gradients stay in
    `.grad`, and only the last one sums them over the replicas and scales them.
    """

    purpose: Purpose
    batch: GlobalBatch
    seed: int  # of the model's random streams
    keep_outputs: bool = False  # of this rank's own pieces
    with_norm: bool = False  # whether the norm of the gradients is needed
    loaded: str | None = None  # a digest of state that the script has loaded since the last batch
    status_sources: Sequence[StatusSource] = ()  # asked as late as possible, for the commit
    select: Callable[[Any], Any] | None = None  # trims a piece's outputs, and has them delivered
    step_batches: Sequence[GlobalBatch] = ()  # with this one
    optimizer: Mapping[str, str] | None = None  # a description, which the replicas compare
    dry: bool = False  # it only leaves its outputs for a gathered loss, and changes no buffer
    earlier_losses: Sequence[Sequence[Any]] = ()  # of the pieces of those before it

    @property
    def place(self) -> int:
        """Of this batch among those of its step."""
        return next((n for n, batch in enumerate(self.step_batches) if batch is self.batch), 0)

    @property
    def is_first(self) -> bool:
        return not self.step_batches or self.batch is self.step_batches[0]

    @property
    def is_last(self) -> bool:
        return not self.step_batches or self.batch is self.step_batches[-1]

    @property
    def delivers(self) -> bool:
        """Whether each rank gets the outputs for all the samples that it passed."""
        return self.purpose is Purpose.PREDICTION or self.select is not None

    @property
    def rows(self) -> int:
        """The samples that the loss is over."""
        return sum(batch.inputs.rows for batch in self.step_batches or [self.batch])

    @property
    def expected_items(self) -> int:
        """A guess at the items that the loss is over: one for each value of the first target."""
        targets = (batch.targets for batch in self.step_batches or [self.batch])
        return max(
            self.rows, sum(x.numel() for found in targets if found for x in found.tensors[:1])
        )

    @property
    def backward(self) -> bool:
        return self.purpose is Purpose.TRAINING and not self.dry
