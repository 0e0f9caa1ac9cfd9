"""The symbolic sizes of a graph: their values for a batch, and the batches that it is valid for."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

ROWS = sympy.Symbol("rows", integer=True, positive=True)
ACROSS_ROWS = -1  # the dimension of samples of a value that has several, as their similarities do

Shapes = tuple[tuple[int, ...], ...]


class Sizes:
    """The symbolic sizes of a graph's inputs, `examples`. Their rows become the one symbol `ROWS`.

    `accepts(shapes)` tells whether the graph is valid for inputs of those shapes, and
    `evaluate(expressions, shapes)` gives the values of sizes for them.
    """

    def __init__(self, examples: Sequence[Tensor], batched: Sequence[bool]) -> None:
        symbolic: list[Any] = [
            size for tensor in examples for size in tensor.shape if isinstance(size, torch.SymInt)
        ]
        self._environment = symbolic[0].node.shape_env if symbolic else None
        self._renamed: dict[Any, Any] = {}
        rows = [
            self.expression(t.shape[0]) for t, has in zip(examples, batched, strict=True) if has
        ]
        self._renamed = {size: ROWS for size in rows if size.is_Symbol}
        self.input_shapes = [tuple(map(self.expression, tensor.shape)) for tensor in examples]
        self._symbols = {size for shape in self.input_shapes for size in shape if size.is_Symbol}
        self._conditions = []
        if self._environment is not None:
            conditions = [guard.expr for guard in self._environment.guards]
            # A branch on the rows can narrow their range without leaving a guard.
            for symbol, bounds in self._environment.var_to_range.items():
                limits = ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper))
                conditions += [test(symbol, at) for test, at in limits if at.is_Integer]
            self._conditions = [c for c in map(self._rename, conditions) if self.knows(c)]
        self.accepts = functools.lru_cache(1024)(self._accepts)
        self.evaluate = functools.lru_cache(4096)(self._evaluate)

    def expression(self, size: Any) -> sympy.Expr:
        """An int or a `SymInt` as a sympy expression."""
        return (
            self._rename(size.node.expr) if isinstance(size, torch.SymInt) else sympy.Integer(size)
        )

    def _accepts(self, shapes: Shapes) -> bool:
        """Whether the model would take the graph's branches on inputs of these shapes."""
        values = self._values(shapes)
        expected = tuple(tuple(n.xreplace(values) for n in shape) for shape in self.input_shapes)
        if expected != shapes:
            return False
        return all(condition.xreplace(values) == sympy.true for condition in self._conditions)

    def _evaluate(self, expressions: tuple[sympy.Expr, ...], shapes: Shapes) -> tuple[int, ...]:
        values = self._values(shapes)
        return tuple(int(expression.xreplace(values)) for expression in expressions)

    def _values(self, shapes: Shapes) -> dict[Any, Any]:
        return {
            size: sympy.Integer(value)
            for symbolic, shape in zip(self.input_shapes, shapes, strict=True)
            for size, value in zip(symbolic, shape, strict=True)
            if size.is_Symbol
        }

    def _rename(self, expression: Any) -> Any:
        if self._environment is not None:
            expression = self._environment.replace(expression)
        return expression.xreplace(self._renamed)

    def knows(self, expression: Any) -> bool:
        """Whether an expression follows from the input shapes, and not from the data."""
        return bool(expression.free_symbols <= self._symbols)


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)
