"""Joining the outputs of pieces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.graph.inputs import is_plain
from loftnn.graph.outline import ModelOutline
from loftnn.graph.samples import concatenated, is_sequence, rows_of
from loftnn.graph.sizes import ACROSS_ROWS
from loftnn.planning.pieces import Pieces, Sources, overlaps
from loftnn.runtime.counts import Count, total_of
from loftnn.serialization import from_json, to_json
from loftnn.trees import Structure, flatten, map_tensors

Outputs = Sequence[tuple[range, Any]]
# For each output of a piece, its `Count` in their mean. None makes that a sum.
Weights = Sequence[Any]


def join(outputs: Outputs, outline: ModelOutline) -> Any:
    """Joins them in row order. A tensor without rows, such as a loss, is averaged over them."""
    ordered = sorted(outputs, key=lambda output: output[0].start)
    structure, dims = form_of(ordered[0][1], outline)
    parts = [structure.leaves_of(nest) or [] for _, nest in ordered]
    weights = [[Count(len(rows))] * len(dims) for rows, _ in ordered]
    return structure.build(join_leaves(parts, dims, weights))


def join_leaves(
    parts: Sequence[Sequence[Any]], dims: Sequence[int | None], weights: Sequence[Weights]
) -> list[Any]:
    """Each output of the whole batch, or None for one that the pieces' do not make up."""
    columns = zip(zip(*parts, strict=True), dims, zip(*weights, strict=True), strict=True)
    return [_joined(*column) for column in columns]


def with_scalars_scaled(
    nest: Any, factor: float, only: Callable[[Tensor], bool] = torch.is_tensor
) -> Any:
    """Multiplies the outputs that are one number. A factor of 0 also drops a NaN."""

    def scaled(value: Tensor) -> Tensor:
        if value.dim() or not (value.is_floating_point() and only(value)):
            return value
        return value * factor if factor else torch.zeros_like(value)

    return map_tensors(scaled, nest)


def form_of(nest: Any, outline: ModelOutline) -> tuple[Structure, Sequence[int | None]]:
    """The structure of a piece's outputs, and the dimension of samples of each leaf."""
    if outline.output_structure.leaves_of(nest) is not None:
        return outline.output_structure, outline.output_row_dims
    leaves, structure = flatten(nest)  # the data chose another branch than the trial
    return structure, [0 if isinstance(x, Tensor) and x.dim() else None for x in leaves]


def part_of(leaves: Sequence[Any], dims: Sequence[int | None], rows: range, wanted: range) -> Any:
    """The outputs for some of a piece's `rows`. What could not travel becomes None."""
    values = []
    for leaf, dim in zip(leaves, dims, strict=True):
        if not (isinstance(leaf, Tensor) or is_plain(leaf) or is_sequence(leaf)):
            leaf = None
        elif dim not in (None, ACROSS_ROWS) and wanted != rows and not is_plain(leaf):
            each = (leaf.shape[dim] if isinstance(leaf, Tensor) else len(leaf)) // len(rows)
            first = (wanted.start - rows.start) * each
            leaf = rows_of(leaf, range(first, first + len(wanted) * each), dim or 0)
        values.append(leaf)
    return values


def _joined(parts: Sequence[Any], dim: int | None, weights: Weights) -> Any:
    first = parts[0]
    if is_sequence(first):
        return concatenated(parts)
    if not all(isinstance(part, Tensor) for part in parts):
        return first if is_plain(first) else None
    if dim is None and all(part.shape == first.shape for part in parts):
        if weights[0] is None:
            return sum(parts)
        if not first.is_floating_point() or (
            not first.requires_grad and all(torch.equal(part, first) for part in parts)
        ):
            return first
        if not (total := total_of(weights)):
            return first
        shares = (Count(*weight).divisor / total for weight in weights)
        return sum(part * share for part, share in zip(parts, shares, strict=True) if share)
    dim = dim or 0
    others = {(part.dim() > dim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}
    if dim == ACROSS_ROWS or len(others) > 1 or not first.dim():
        return first if len(parts) == 1 else None
    return torch.cat(list(parts), dim)


def send_nest(call: Call, peer: int, tag: str, nest: Any) -> None:
    tensors: list[Tensor] = []
    call.send(peer, tag, [to_json(nest, "A batch or its output", tensors), *tensors])


def receive_nest(call: Call, peer: int, tag: str) -> Any:
    nest, *tensors = call.receive(peer, tag)
    return from_json(nest, tensors)


def deliver(
    call: Call, own: Outputs, sources: Sources, pieces: Pieces, outline: ModelOutline
) -> Outputs:
    """Every rank calls this, and gets the outputs for the rows that it passed.

    Without `sources` the batch was shared, so each gets all.
    """
    lasts = [stages[-1] for stages in pieces]
    routes = [r for last, found in zip(lasts, sources, strict=False) for r in overlaps(last, found)]
    for last in () if sources else lasts:
        routes += [(rank, peer, rows) for rank, rows in last.items() for peer in call.ranks]
    kept = {}
    for _, receiver, wanted in (route for route in routes if route[0] == call.rank):
        rows, nest = next(output for output in own if wanted.start in output[0])
        structure, dims = form_of(nest, outline)
        values = part_of(structure.leaves_of(nest) or [], dims, rows, wanted)
        if receiver != call.rank:
            send_nest(call, receiver, f"outputs from row {wanted.start}", values)
        else:
            kept[wanted] = nest if wanted == rows else structure.build(values)
    for sender, receiver, rows in routes:
        if receiver == call.rank != sender:
            values = receive_nest(call, sender, f"outputs from row {rows.start}")
            kept[rows] = outline.output_structure.build(values)
    return list(kept.items())
