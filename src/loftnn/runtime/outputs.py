"""Joining the outputs of pieces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.graph.capture import ModelOutline
from loftnn.graph.inputs import is_plain
from loftnn.planning.pieces import Pieces, Sources, overlaps
from loftnn.trees import flatten, map_tensors

Outputs = Sequence[tuple[range, Any]]


def join(outputs: Outputs, outline: ModelOutline) -> Any:
    """Joins them in row order. A tensor without rows, such as a loss, is averaged over them."""
    ordered = sorted(outputs, key=lambda output: output[0].start)
    counts = [len(rows) for rows, _ in ordered]
    leaves, structures = zip(*(flatten(nest) for _, nest in ordered), strict=True)
    dims = _row_dims(ordered[0][1], outline)
    return structures[0].build(
        _joined(parts, dim, counts) for dim, *parts in zip(dims, *leaves, strict=True)
    )


def with_scalars_scaled(
    nest: Any, factor: float, only: Callable[[Tensor], bool] = torch.is_tensor
) -> Any:
    """Multiplies the outputs that are one number. A factor of 0 also drops a NaN."""

    def scaled(value: Tensor) -> Tensor:
        if value.dim() or not (value.is_floating_point() and only(value)):
            return value
        return value * factor if factor else torch.zeros_like(value)

    return map_tensors(scaled, nest)


def _row_dims(nest: Any, outline: ModelOutline) -> Sequence[int | None]:
    leaves, structure = flatten(nest)
    if structure == outline.output_structure:
        return outline.output_row_dims
    # The data chose another branch than the trial.
    return [0 if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in leaves]


def _joined(parts: list[Any], dim: int | None, counts: list[int]) -> Any:
    first = parts[0]
    if not isinstance(first, Tensor):
        return first if is_plain(first) else None
    if dim is not None:
        return torch.cat(parts, dim)
    if first.dim() and any(part.shape != first.shape for part in parts):
        return torch.cat(parts)
    if not first.is_floating_point() or all(torch.equal(part, first) for part in parts):
        return first
    return sum(part * (count / sum(counts)) for part, count in zip(parts, counts, strict=True))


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
        leaves = flatten(nest)[0]
        values: list[Any] = [x if isinstance(x, Tensor) or is_plain(x) else None for x in leaves]
        for place, dim in enumerate(_row_dims(nest, outline)):
            if dim is not None and wanted != rows and values[place] is not None:
                each = values[place].shape[dim] // len(rows)
                first = (wanted.start - rows.start) * each
                values[place] = values[place].narrow(dim, first, len(wanted) * each)
        if receiver != call.rank:
            call.send(receiver, f"outputs from row {wanted.start}", values)
        else:
            kept[wanted] = nest if wanted == rows else outline.output_structure.build(values)
    for sender, receiver, rows in routes:
        if receiver == call.rank != sender:
            values = call.receive(sender, f"outputs from row {rows.start}")
            kept[rows] = outline.output_structure.build(values)
    return list(kept.items())
