"""Lists with one item for each sample, such as lengths, texts, or each image's boxes.

In a `Batch` such a list is a handle: a tensor with one row for each item, which carries the items.
So it has a symbolic length in a graph, and is split as any tensor is. A handle for numbers also
holds their values.
"""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.trees import children_of, flatten, tensors_in

_ITEMS = "_loftnn_items"
_LONGEST_SIZE = 4  # a tuple of no more numbers is taken for a size or a stride


def handle_for(items: Sequence[Any]) -> Tensor:
    handle = torch.zeros(len(items), dtype=torch.uint8, device="cpu")
    if are_numbers(items):
        is_whole = all(isinstance(item, numbers.Integral) for item in items)
        handle = torch.tensor(items, dtype=None if is_whole else torch.float64, device="cpu")
    setattr(handle, _ITEMS, items)
    return handle


def is_handle(value: Any) -> bool:
    return isinstance(value, Tensor) and _ITEMS in vars(value)


def unwrapped(value: Any) -> Any:
    """A handle's list, and any other value as it is."""
    return vars(value)[_ITEMS] if is_handle(value) else value


def are_numbers(items: Sequence[Any]) -> bool:
    return all(isinstance(item, numbers.Real) for item in items)


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def rows_of(value: Any, rows: Sequence[int], dim: int = 0) -> Any:
    """Those rows of a tensor, a handle or a list."""
    if is_handle(value):
        return handle_for(rows_of(unwrapped(value), rows))
    if not isinstance(value, Tensor):
        return type(value)(value[row] for row in rows)
    if isinstance(rows, range):
        return value.narrow(dim, rows.start, len(rows))
    return value.index_select(dim, torch.tensor(rows, device=value.device))


def concatenated(parts: Sequence[Any], dim: int = 0) -> Any:
    """Joins tensors, handles or lists."""
    if is_handle(parts[0]):
        return handle_for(concatenated(list(map(unwrapped, parts))))
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts), dim)
    return type(parts[0])(item for part in parts for item in part)


def has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and len(value) == rows


def lists_in(nest: Any, rows: int, surely: bool = False) -> Iterator[Any]:
    """The outermost lists in a nest that have an item for each of `rows` samples.

    A list whose tensors all have that many rows counts only if lists are `surely` in use.
    """
    if _is_uniform(nest) and len(nest) == rows and (surely or not _all_have(nest, rows)):
        yield nest
    else:
        for child in (children_of(nest) or {}).values():
            yield from lists_in(child, rows, surely)


def leading_list(arguments: Sequence[Any], targets: Any) -> Any:
    """The list of samples that the inputs begin with, as a detector's do. None if there is none.

    Several views of one batch make such a list too. The rest of the batch tells the two apart.
    """
    sized = [tensor for tensor in tensors_in(list(arguments)) if tensor.dim()]
    parts = [part for value in arguments for part in flatten(value, _is_uniform)[0]]
    if not sized:
        return next(filter(is_sequence, parts), None)
    first = next((p for p in parts if any(x is sized[0] for x in tensors_in(p))), None)
    if first is None or not is_sequence(first):
        return None
    others = [part for part in (*parts, *flatten(targets, _is_uniform)[0]) if part is not first]
    rows = len(sized[0])
    lists = [
        p for p in others if is_sequence(p) and len(p) == len(first) and not _all_have(p, rows)
    ]
    if any(has_rows(part, rows) for part in others):
        return None
    is_ragged = not all(any(has_rows(x, rows) for x in tensors_in(item)) for item in first)
    return first if lists or is_ragged or any(has_rows(p, len(first)) for p in others) else None


def _is_uniform(value: Any) -> bool:
    """Whether it is a list of items of one kind, some of which may be None."""
    if not (is_sequence(value) and value):
        return False
    if type(value) is tuple and len(value) <= _LONGEST_SIZE and are_numbers(value):
        return False
    return len({_kind(item) for item in value if item is not None}) == 1


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.dim(), item.dtype
    return numbers.Real if isinstance(item, numbers.Real) else type(item)


def _all_have(items: Sequence[Any], rows: int) -> bool:
    tensors = tensors_in(items)
    return bool(tensors) and all(has_rows(tensor, rows) for tensor in tensors)
