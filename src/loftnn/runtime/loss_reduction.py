"""Telling how a loss reduces over samples, by watching the torch calls that compute it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from loftnn.errors import InputError
from loftnn.graph.inputs import Batch
from loftnn.graph.neutral import arguments_of, name_of
from loftnn.runtime.counts import Count
from loftnn.runtime.loss_rows import RowTracker
from loftnn.trees import Structure, tensors_in

_BY_CLASS = ("cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd")
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}  # as a captured graph has them
_KEEPING = {"neg", "float", "double", "to", "type_as", "clone", "contiguous", "mean", "sum", "view"}
_KEEPING |= {"reshape", "squeeze", "unsqueeze", "alias", "getitem"}
_CONVERSIONS = ("to", "float", "double", "type_as", "clone", "detach")
_SELECTIONS = ("getitem", "index", "masked_select")
UNEVEN = "combines sums or means over different numbers of items"
_PEEKS = ("item", "int", "float", "gt", "lt", "ge", "le", "eq", "ne", "bool")
_GUARDS = ("clamp", "clamp_min", "clip", "add")  # that keep a count away from zero
_WHOLE_COUNT = "num_items_in_batch"  # the keyword of Hugging Face models, which may be a number


@dataclass(frozen=True)
class Reduced:
    """A sum over samples, or a mean: over `count` items, or else over the samples alike."""

    is_sum: bool = False
    count: Count | None = None  # for a sum, it tells of a guard, and so that this is a divisor
    uneven: bool = False  # the count is not in proportion to the samples
    doubt: str | None = None  # why no weight gives the whole batch's loss for sure


class LossWatcher(TorchFunctionMode):
    """Follows the reductions in the loss of a piece, which has `rows` out of `whole_rows`.

    `on_leaf` hears of each parameter that the loss uses. `tracker` follows the samples.
    """

    def __init__(
        self, rows: int, whole_rows: int, on_leaf: Callable[[Tensor], object] = id
    ) -> None:
        super().__init__()
        self._rows, self._whole_rows, self._on_leaf = rows, whole_rows, on_leaf
        self._reduced = WeakIdKeyDictionary()
        self._without_samples = WeakIdKeyDictionary()  # computed from parameters alone
        self._selected = WeakIdKeyDictionary()  # a mask has chosen its elements
        self._before = 0.0  # the value of the sum that the last call took
        self._has_peeked = False  # whether Python has looked at a sum, as `max(count, 1)` does
        self.is_alone = False  # whether some ranks of the job do not compute the loss
        self.tracker: RowTracker | None = None
        self._sizes: set[int] = {rows}
        self._constants = WeakIdKeyDictionary()  # the same for every piece; true for the count
        self._whole_count: float | None = None

    def add_constants(self, piece: Batch) -> None:
        """Notes what every piece gets whole. A sum that is divided by such a value stays a sum."""
        for leaf, key, batched in zip(
            piece.leaves, _keys(piece.structure), piece.batched, strict=True
        ):
            if isinstance(leaf, Tensor) and not batched:
                self._constants[leaf] = key == _WHOLE_COUNT
            elif key == _WHOLE_COUNT:
                self._whole_count = leaf

    def of(self, loss: Tensor) -> Reduced:
        found: Reduced = self._reduced.get(loss, Reduced())
        if found.is_sum and found.count:
            return Reduced(doubt="adds a constant to a sum, or clamps it")
        return found

    def assume(self, value: Tensor, reduced: Reduced) -> None:
        """Notes how an earlier stage has reduced a value."""
        self._reduced[value] = reduced

    def weights_of(self, leaves: Sequence[Any]) -> list[Count | None]:
        """How much each of the piece's outputs counts in their mean, or None for a sum."""
        found = (self.of(x) if isinstance(x, Tensor) else Reduced() for x in leaves)
        return [None if r.is_sum else r.count or Count(self._rows) for r in found]

    def track(self, outputs: Sequence[Any], dims: Sequence[int | None], targets: Batch) -> None:
        """Follows the samples from here on. `dims` has their dimension in each output."""
        # A weak reference, since a cycle would keep the whole step's objects.
        watcher = weakref.proxy(self)
        self.tracker = RowTracker(
            self._rows, lambda x: isinstance(x, Tensor) and watcher.of(x).is_sum
        )
        for leaf, dim in zip(outputs, dims, strict=True):
            for tensor in tensors_in(leaf):
                self.tracker.add(tensor, dim, tensor in self._reduced)
        for tensor, batched in zip(targets.tensors, targets.batched_tensors, strict=True):
            self.tracker.add(tensor, 0 if batched else None)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        name = name_of(func)
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective and self.is_alone and kwargs.get("group") is None:
            raise InputError(
                f"The loss calls torch.distributed ({name}), but not every rank computes it, so "
                "that would hang. Remove the call: a loss_fn may couple samples freely."
            )
        for tensor in tensors if name != "get" else ():
            if isinstance(tensor, nn.Parameter):
                self._on_leaf(tensor)
        name = "div" if name in ("itruediv", "truediv", "true_divide", "idiv") else name
        name = name[1:] if name in ("iadd", "isub", "imul", "radd", "rsub", "rmul") else name
        if total := [x for x in tensors if x in self._reduced and self._reduced[x].is_sum][:1]:
            self._has_peeked |= name in _PEEKS
            is_needed = name in (*_GUARDS, "div") and not total[0].is_meta
            self._before = total[0].item() if is_needed else 0.0  # it may be written to
        result = func(*args, **kwargs)
        if self.tracker:
            self.tracker.follow(name, func, args, kwargs, result)
        if not (isinstance(result, Tensor) and tensors):
            return result
        if all(isinstance(x, nn.Parameter) or x in self._without_samples for x in tensors):
            self._without_samples[result] = True
        elif tensors[0] in self._constants and (
            name in _CONVERSIONS
            or (name == "mul" and self._constants[tensors[0]] and not tensors[1:])
        ):  # label smoothing multiplies that count by the number of classes
            self._constants[result] = self._constants[tensors[0]]
        elif any(x in self._reduced for x in tensors) and result.numel() == 1:
            self._reduced[result] = self._arithmetic(name, args, kwargs)
        elif result.dim() == 0 and any(x.dim() for x in tensors):
            self._reduced[result] = self._reduction(name, func, args, kwargs, tensors)
        elif any(x in self._selected for x in tensors) or (
            name in _SELECTIONS and any(x.dtype == torch.bool for x in tensors_in(args[1:]))
        ):
            self._selected[result] = True
        return result

    def _reduction(
        self, name: str, func: Any, args: Sequence[Any], kwargs: Any, tensors: list[Tensor]
    ) -> Reduced:
        for tensor in tensors:
            self._sizes |= {tensor.numel(), *tensor.shape[:1]}
        given = arguments_of(func, args, kwargs)
        reduction = _REDUCTIONS.get(given.get("reduction"), given.get("reduction"))  # type: ignore[arg-type]
        if name == "sum" or reduction == "sum":
            return Reduced(is_sum=True)
        if name in _BY_CLASS and not given["target"].is_floating_point():
            target, weights = given["target"], given["weight"]
            kept = target[target != given["ignore_index"]]
            count = len(kept) if weights is None else weights[kept.long()].sum().item()
            return Reduced(count=Count(count), uneven=count != target.numel())
        if name == "mean" or reduction:
            size = tensors[0].numel()
            uneven = tensors[0] in self._selected or bool(size % self._rows) or not size
            return Reduced(count=Count(size), uneven=uneven)
        return Reduced(doubt=f"ends in {name}, which is no mean over samples")

    def _arithmetic(self, name: str, args: Sequence[Any], kwargs: Any) -> Reduced:
        first, second = (*(self._operand(x) for x in args[:2]), None)[:2]
        only = first or second or Reduced()
        if name in _KEEPING or only.doubt:
            return only
        unknown = Reduced(doubt=f"applies {name} to a value that is already reduced over samples")
        if only.is_sum and only.count:
            return unknown
        if name == "div" and first and first.is_sum:
            return self._divided_sum(args[1], second)
        if first and second:
            return _added(first, second) if name in ("add", "sub") else unknown
        is_linear = name == "mul" or (name == "div" and first)
        if is_linear or (name in ("add", "sub") and not only.is_sum):
            return only
        if name not in _GUARDS or not only.is_sum or args[2:] or kwargs.get("max") is not None:
            return unknown
        given = [x for x in (*args, *kwargs.values()) if x is not None]
        if len(given) != 2 or any(getattr(x, "requires_grad", False) for x in given):
            return unknown
        guard = given[1 if first else 0]
        guards = (float(guard), 0.0) if name == "add" else (0.0, float(guard))
        return Reduced(is_sum=True, count=Count(self._before, *guards))

    def _operand(self, value: Any) -> Reduced | None:
        """How an operand is reduced over the samples, or None for a constant."""
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return None
        if value in self._reduced:
            found: Reduced = self._reduced[value]
            return found
        return Reduced() if value.requires_grad and value not in self._without_samples else None

    def _divided_sum(self, divisor: Any, reduced: Reduced | None) -> Reduced:
        if (
            divisor in self._constants
            if isinstance(divisor, Tensor)
            else divisor == self._whole_count
        ):
            return Reduced(is_sum=True)
        number = float(divisor.detach() if isinstance(divisor, Tensor) else divisor)
        if reduced and reduced.is_sum and not divisor.requires_grad:
            # It is a mean over a mask, unless a piece with nothing to count has a sum all the same.
            if not number and self._before:
                return Reduced(doubt=UNEVEN)
            return Reduced(count=reduced.count or Count(number), uneven=True)
        of_piece, of_batch = number in self._sizes, number == self._whole_rows
        if not reduced and of_piece != of_batch and not (number == 1 and self._has_peeked):
            return Reduced(count=Count(number)) if of_piece else Reduced(is_sum=True)
        return Reduced(doubt=f"divides a sum by {number:g}, which may or may not count samples")


def _keys(structure: Structure, own: Any = None) -> list[Any]:
    """The key of each leaf in its container."""
    pairs = zip(structure.children, structure.keys, strict=True)
    return [key for pair in pairs for key in _keys(*pair)] if structure.kind else [own]


def _added(first: Reduced, second: Reduced) -> Reduced:
    if second.is_sum and second.count:
        return Reduced(doubt="adds a constant to a sum, or clamps it")
    if first.is_sum != second.is_sum:
        return Reduced(doubt="adds a sum over samples to a mean")
    if first.count == second.count or second.doubt:
        return replace(second, uneven=first.uneven or second.uneven)
    if first.uneven or second.uneven:
        return Reduced(doubt=UNEVEN)
    return Reduced()
