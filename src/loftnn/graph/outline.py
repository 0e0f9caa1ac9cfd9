"""What splitting a batch needs to know about a model, with or without a graph of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from loftnn.graph.graph import Graph
from loftnn.graph.samples import is_sequence
from loftnn.graph.sizes import ACROSS_ROWS
from loftnn.graph.trial import Trial
from loftnn.trees import Structure, flatten


@dataclass(frozen=True)
class ModelOutline:
    """What splitting a batch needs to know about a model."""

    norm_values: float  # the fewest values that a BatchNorm gets for a channel from one row
    output_structure: Structure
    # For each output, its dimension of samples if any, or `ACROSS_ROWS`. A list of samples is one.
    output_row_dims: tuple[int | None, ...]
    has_scalars: bool  # whether some output is a scalar, such as a loss
    differentiates: bool = False  # whether the forward pass takes gradients itself

    @classmethod
    def of(cls, trials: Sequence[Trial], graph: Graph | None = None) -> "ModelOutline":
        """Without a graph, it takes trials on two numbers of rows."""
        outline = cls.of_outputs(trials[0].output, trials[:2][-1].output)
        dims = graph.output_row_dims() if graph else outline.output_row_dims
        return replace(
            outline,
            norm_values=trials[0].norm_values,
            output_row_dims=dims,
            differentiates=trials[0].differentiates,
        )

    @classmethod
    def of_outputs(cls, first: Any, second: Any) -> "ModelOutline":
        """From the outputs for two numbers of rows."""
        structure = flatten(first)[1].common(flatten(second)[1])
        ours, theirs = (structure.leaves_of(nest) or [] for nest in (first, second))
        scalars = any(isinstance(leaf, Tensor) and not leaf.dim() for leaf in ours)
        return cls(math.inf, structure, tuple(map(_growing_dim, ours, theirs)), scalars)


def _growing_dim(first: Any, second: Any) -> int | None:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return 0 if is_sequence(first) else None
    dims = [n for n, (a, b) in enumerate(zip(first.shape, second.shape, strict=False)) if a != b]
    return ACROSS_ROWS if dims[1:] else min(dims, default=None)
