"""Joining the outputs of pieces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.graph.capture import ModelOutline
from loftnn.graph.inputs import is_plain
from loftnn.planning.pieces import Pieces, Sources, overlaps
from loftnn.trees import flatten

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


def _row_dims(nest: Any, outline: ModelOutline) -> Sequence[int | None]:
    leaves, structure = flatten(nest)
    if structure == outline.output_structure:
        return outline.output_row_dims
    # The data chose another branch than the trial.
    return [0 if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in leaves]


def _sendable(nest: Any) -> list[Any]:
    return [x if isinstance(x, Tensor) or is_plain(x) else None for x in flatten(nest)[0]]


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


def gather(call: Call, own: Outputs, pieces: Pieces, outline: ModelOutline) -> Outputs:
    """Every rank calls this, and gets the outputs of all pieces."""
    for rows, nest in own:
        values = _sendable(nest)
        for peer in call.ranks:
            if peer != call.rank:
                call.send(peer, f"outputs from row {rows.start}", values)
    return [
        *own,
        *(
            (
                rows,
                outline.output_structure.build(
                    call.receive(rank, f"outputs from row {rows.start}")
                ),
            )
            for stages in pieces
            for rank, rows in stages[-1].items()
            if rank != call.rank
        ),
    ]


def hand_back(
    call: Call, own: Outputs, sources: Sources, pieces: Pieces, outline: ModelOutline
) -> Outputs:
    """Every rank calls this, and gets the outputs for the rows that it brought."""
    routes = [
        route
        for by_rank, stages in zip(sources, pieces, strict=True)
        for route in overlaps(stages[-1], by_rank)
    ]
    kept = {}
    for rows, nest in own:
        for _, origin, common in (r for r in routes if r[0] == call.rank and r[2].start in rows):
            values = _sendable(nest)
            for place, dim in enumerate(_row_dims(nest, outline)):
                if dim is not None:
                    each = values[place].shape[dim] // len(rows)
                    first = (common.start - rows.start) * each
                    values[place] = values[place].narrow(dim, first, len(common) * each)
            if origin == call.rank:
                kept[common] = values
            else:
                call.send(origin, f"outputs from row {common.start}", values)
    return [
        (
            rows,
            outline.output_structure.build(
                kept.get(rows) or call.receive(rank, f"outputs from row {rows.start}")
            ),
        )
        for rank, origin, rows in routes
        if origin == call.rank
    ]
