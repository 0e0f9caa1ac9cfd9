"""Weighing the losses of pieces so that they add up to the loss of the whole batch."""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from loftnn.errors import InputError
from loftnn.graph.inputs import Batch

_BY_CLASS = {
    function: inspect.signature(function)
    for function in (functional.cross_entropy, functional.nll_loss)
}
_SCALINGS = ("mul", "div", "true_divide", "__rmul__", "__truediv__", "neg", "float", "double", "to")


@dataclass(frozen=True)
class PieceLoss:
    """Backward runs on `value * scale`. The batch's loss is the sum of those, over the sum of
    `weight / expected_weight`. A sum over samples has no weight, and is not divided."""

    value: Tensor
    weight: float | None
    expected_weight: float

    @property
    def scale(self) -> float:
        return 1.0 if self.weight is None else self.weight / self.expected_weight


class Objective:
    def __init__(
        self, loss_fn: Callable[[Any, Any], Any], loss_weight: Callable[[Any], Any] | None
    ) -> None:
        if not callable(loss_fn):
            raise InputError(f"loss_fn must be a function of (outputs, targets), not {loss_fn!r}.")
        if not (loss_weight is None or callable(loss_weight)):
            raise InputError(f"loss_weight must be a function of the targets, not {loss_weight!r}.")
        self._loss_fn, self._loss_weight = loss_fn, loss_weight
        self._warned = False

    def of_piece(self, outputs: Any, piece: Batch, whole: Batch) -> PieceLoss:
        targets = piece.nest()
        with _Watcher() as watcher:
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
        if piece.rows == whole.rows:
            return PieceLoss(value, None, 1.0)
        if value is watcher.summed:
            if self._loss_weight is not None:
                raise InputError("loss_fn is a sum, which loss_weight does not apply to. Drop one.")
            return PieceLoss(value, None, 1.0)
        # Guessing the total well keeps gradients near their final size, which 16 bits need.
        guess = next((tensor.numel() for tensor in whole.tensors), whole.rows) or 1
        if self._loss_weight is not None:
            return PieceLoss(value, _checked(self._loss_weight(targets)), guess)
        if value is watcher.mean:
            return PieceLoss(value, watcher.counted, guess)
        if not self._warned and (watcher.uneven or value is watcher.total):
            self._warned = True
            warnings.warn(
                "LoftNN takes loss_fn for a mean over samples, but it "
                + ("ignores or weighs some targets" if watcher.uneven else "ends in a sum")
                + ". The gradient may differ from one process's. Return a mean, and pass "
                "loss_weight: a function from the targets to how many items that mean is over.",
                stacklevel=2,
            )
        return PieceLoss(value, piece.rows, whole.rows)


def summarise(losses: Sequence[PieceLoss]) -> list[list[Any]]:
    return [
        [p.value.item() * p.scale if p.scale else 0.0, p.weight, p.expected_weight] for p in losses
    ]


def combine(summaries: Sequence[Sequence[Any]]) -> tuple[float, float]:
    """The whole batch's loss, and the factor that the gradients still lack."""
    total = sum(value for value, _, _ in summaries)
    if len({(weight is None, expected) for _, weight, expected in summaries}) > 1:
        raise InputError(
            "loss_fn reduces in one way on some pieces of the batch and in another on the rest. "
            "Return a mean, and pass loss_weight."
        )
    if summaries[0][1] is None:
        return total, 1.0
    weight = sum(weight for _, weight, _ in summaries)
    if not weight:
        return math.nan, 1.0  # a mean over nothing, as in one process
    return total * summaries[0][2] / weight, summaries[0][2] / weight


def _checked(weight: Any) -> float:
    number = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise InputError(f"loss_weight returned {weight!r}. It must return one number, 0 or more.")
    return float(number)


class _Watcher(TorchFunctionMode):
    """Sees which of torch's losses a loss function ends in, and what that divides by."""

    def __init__(self) -> None:
        super().__init__()
        self.summed: Tensor | None = None  # the last loss with reduction="sum"
        self.total: Tensor | None = None  # the last result of a plain sum()
        self.mean: Tensor | None = None  # the last class loss, or a constant multiple of it
        self.counted = 0.0
        self.uneven = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if kwargs.get("reduction") == "sum":
            self.summed = result
        elif name == "sum":
            self.total = result
        elif func in _BY_CLASS:
            given = _BY_CLASS[func].bind(*args, **kwargs)
            given.apply_defaults()
            target, weights = given.arguments["target"], given.arguments["weight"]
            if given.arguments["reduction"] == "mean" and not target.is_floating_point():
                kept = target[target != given.arguments["ignore_index"]]
                self.mean = result
                self.counted = len(kept) if weights is None else weights[kept.long()].sum().item()
                self.uneven |= self.counted != target.numel()
        elif name in _SCALINGS:
            tensors = [argument for argument in args if isinstance(argument, Tensor)]
            if len(tensors) == 1 and tensors[0] is args[0] is self.mean:
                self.mean = result
        return result
