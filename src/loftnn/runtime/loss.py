"""Weighing the losses of pieces so that they add up to the loss of the whole batch."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.graph.inputs import Batch
from loftnn.runtime.counts import Count, total_of
from loftnn.runtime.loss_reduction import UNEVEN, LossWatcher
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.work import Work
from loftnn.trees import tensors_in

Loss = Callable[[Any, Any], Any]  # from outputs and targets


@dataclass(frozen=True)
class PieceLoss:
    """The loss of one piece, and how much it counts in the batch's.

    Backward runs on `value * scale`. The batch's loss is the sum of those, over the total of
    `weight / expected_weight`. A sum over samples has no weight, and is not divided.

    Pieces whose `signature` differs had their losses computed in different ways. With an `error`,
    the piece counts for nothing.
    """

    value: Tensor
    weight: Count | None
    expected_weight: float
    doubt: Doubt | None = None
    signature: int = 0
    error: Exception | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.weight is None else self.weight.divisor / self.expected_weight


class Objective:
    """The script's `loss_fn` and `loss_weight`, applied to one piece of a batch at a time."""

    def __init__(self, loss_fn: Loss, loss_weight: Callable[[Any], Any] | None) -> None:
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise InputError(
                f"loss_fn must be a function of (outputs, targets), "
                f"such as nn.MSELoss(), not {loss_fn!r}."
            )
        if not (loss_weight is None or callable(loss_weight)):
            raise InputError(f"loss_weight must be a function of the targets, not {loss_weight!r}.")
        self._loss_fn, self._loss_weight = loss_fn, loss_weight
        self.functions, self.is_weighed = (loss_fn, loss_weight), loss_weight is not None

    def of_batch(
        self, outputs: Any, targets: Any, on_leaf: Callable[[Tensor], object] = id
    ) -> Tensor:
        """The loss of a whole batch. `on_leaf` hears of each parameter that it uses."""
        with LossWatcher(1, 1, on_leaf):
            return self._value(outputs, targets)

    def of_piece(self, outputs: Any, piece: Batch, work: Work, watcher: LossWatcher) -> PieceLoss:
        targets, inner = piece.nest(), {watcher.of(x).doubt for x in tensors_in(outputs)}
        # Guessing the total well keeps gradients near their final size, which 16 bits need.
        guess = work.expected_items
        watcher.add_constants(piece)
        try:
            with watcher:
                value = self._value(outputs, targets)
        except Exception as error:
            failure = Doubt(f"raises {type(error).__name__} on a piece", failed=True)
            return PieceLoss(torch.zeros((), device="cpu"), Count(0), guess, failure, error=error)
        if piece.rows == work.rows:
            return PieceLoss(value, None, 1.0)
        reduced = watcher.of(value)
        signature, doubt = watcher.tracker.of(value) if watcher.tracker else (0, None)
        if reduced.doubt and not (doubt and doubt.certain):
            inside = reduced.doubt in inner
            certain = self._loss_weight is None and (reduced.doubt == UNEVEN or not inside)
            doubt = Doubt(reduced.doubt, certain, inside)
        elif piece.has_lists and not doubt:
            doubt = Doubt("takes a list that may not be of samples")
        if reduced.is_sum:
            if self._loss_weight is not None:
                raise InputError("loss_fn is a sum, which loss_weight does not apply to. Drop one.")
            return PieceLoss(value, None, 1.0, doubt, signature)
        count = reduced.count or Count(piece.rows * guess / work.rows)
        if self._loss_weight is not None:
            count = Count(_checked(self._loss_weight(targets)))
            if reduced.count and reduced.count.items == count.items:
                count = reduced.count  # with its guard
        return PieceLoss(value, count, guess, doubt, signature)

    def _value(self, outputs: Any, targets: Any) -> Tensor:
        value = self._loss_fn(outputs, targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(type(value))
            raise InputError(
                f"loss_fn returned {got}. It must return one number as a tensor: the mean over "
                "the samples that it was given."
            )
        if value.is_meta:
            raise InputError(
                "loss_fn uses parameters that another stage holds. Compute that term in the "
                "model's forward, or use the optimizer's weight_decay."
            )
        return value


def summarise(losses: Sequence[PieceLoss]) -> list[list[Any]]:
    """The losses as JSON, for `combine`."""
    counted = [p.value.double().sum() for p in losses if p.scale]
    values = iter(torch.stack(counted).tolist() if counted else ())  # a GPU is waited for only once
    return [
        [next(values) * p.scale if p.scale else 0.0, p.weight, p.expected_weight] for p in losses
    ]


def combine(summaries: Sequence[Sequence[Any]]) -> tuple[float, float]:
    """The whole batch's loss, and the factor that the gradients still lack."""
    total = sum(value for value, _, _ in summaries)
    if len({(weight is None, expected) for _, weight, expected in summaries}) > 1:
        raise InputError(
            "loss_fn reduces in one way on some pieces of the batch and in another on the rest. "
            "Write it as a mean, and pass loss_weight."
        )
    if summaries[0][1] is None:
        return total, 1.0
    weight = total_of([weight for _, weight, _ in summaries])
    if not weight:
        return math.nan, 1.0  # a mean over nothing, as in one process
    return total * summaries[0][2] / weight, summaries[0][2] / weight


def _checked(weight: Any) -> float:
    number = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise InputError(f"loss_weight returned {weight!r}. It must return one number, 0 or more.")
    return float(number)
