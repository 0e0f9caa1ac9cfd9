"""The torch operations of a trial, by which to tell that two calls of modules do the same."""

import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from loftnn.graph.inputs import is_plain

Step = tuple[object, tuple[int, ...]]  # what is done, and the tensors that it takes and gives


class Position(NamedTuple):
    """How many steps there have been, and how many tensors they have made."""

    steps: int
    tensors: int


class StepLog:
    """Numbers tensors, and lists the steps. Those that were there before have negative numbers.

    `known` are the model's state and its inputs, in an order that is the same in every trial.
    """

    def __init__(self, known: Iterable[Tensor]) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._last_use: list[int] = []  # of each tensor that a step has made
        self._others: list[Any] = []  # kept, so that nothing else gets the same `id`
        self._earlier = itertools.count(-1, -1)
        for tensor in known:
            self._numbers[id(tensor)] = weakref.ref(tensor), next(self._earlier)

    @property
    def position(self) -> Position:
        return Position(len(self.steps), len(self._last_use))

    def number(self, tensor: Tensor) -> int | None:
        reference, number = self._numbers.get(id(tensor), (None, None))
        return number if reference and reference() is tensor else None

    def add(self, what: object, given: Any = None, made: Any = None) -> None:
        numbers: list[int] = []
        form = what, self._form(given, numbers, False), self._form(made, numbers, True)
        self.steps.append((form, tuple(numbers)))

    def _form(self, value: Any, numbers: list[int], made: bool) -> object:
        """A key for all of a value but its tensors, whose numbers it appends to `numbers`."""
        if isinstance(value, Tensor):
            if (number := self.number(value)) is None:
                if not made:
                    return self._identity(value)
                number = len(self._last_use)
                self._numbers[id(value)] = weakref.ref(value), number
                self._last_use.append(0)
            if number >= 0:
                self._last_use[number] = len(self.steps)
            numbers.append(number)
            return (value.shape, value.dtype) if made and not value.is_nested else Tensor
        if isinstance(value, (tuple, list)):
            return tuple([self._form(item, numbers, made) for item in value])
        if isinstance(value, dict):
            return tuple(value), self._form([*value.values()], numbers, made)
        if isinstance(value, slice):
            return slice, self._form((value.start, value.stop, value.step), numbers, made)
        return (type(value), value) if is_plain(value) else self._identity(value)

    def _identity(self, value: Any) -> Hashable:
        self._others.append(value)
        return "object", id(value)

    def between(self, first: Position, end: Position, own: Iterable[Tensor]) -> Hashable | None:
        """The steps of a call, in terms of its `own` tensors and of those that it makes.

        Its first step must list its arguments, and its last its results. The answer is None if any
        other tensor comes in or goes out, as through an attribute of an argument.
        """
        steps = self.steps[first.steps : end.steps]
        results, made = set(steps[-1][1]), range(first.tensors, end.tensors)
        if any(self._last_use[n] >= end.steps and n not in results for n in made):
            return None
        names: dict[int | None, Hashable] = {n: n - first.tensors for n in made}
        for place, number in enumerate([*steps[0][1], *map(self.number, own)]):
            names.setdefault(number, ("given", place))
        if any(n >= 0 and n not in names for _, numbers in steps for n in numbers):
            return None
        return tuple([(form, *[names.get(n, n) for n in numbers]) for form, numbers in steps])
