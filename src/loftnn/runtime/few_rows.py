"""Choosing the rows that the split check runs on."""

import itertools

import torch
from torch import Tensor

from loftnn.graph.inputs import Batch
from loftnn.graph.samples import is_handle, unwrapped
from loftnn.net.packing import digest
from loftnn.runtime.work import GlobalBatch
from loftnn.trees import tensors_in

_LONGEST = 12  # tokens of a row
_SEARCHED_ROWS = 16


def few_rows(batch: GlobalBatch, count: int, shortened: bool) -> GlobalBatch:
    """That many rows which differ. It makes up those that the batch lacks.

    If `shortened`, long rows of tokens keep some from all over their length.
    """
    inputs, cpu = batch.inputs, torch.device("cpu")
    distinct = list(range(inputs.rows)) if count == inputs.rows else distinct_rows(inputs)
    if len(distinct) > count:
        distinct = [distinct[n * (len(distinct) - 1) // (count - 1)] for n in range(count)]
    rows = [distinct[place % len(distinct)] for place in range(count)]
    parts = [part and part.piece(rows, cpu) for part in (inputs, batch.targets)]
    assert parts[0] is not None
    generator = torch.Generator().manual_seed(0)
    for tensor, batched in zip(parts[0].tensors, inputs.batched_tensors, strict=True):
        for row in range(len(distinct), count) if batched and not is_handle(tensor) else ():
            values = tensor.detach()[row]
            if tensor.is_floating_point():  # it stays within its range, unless that is one value
                noise = torch.rand(values.shape, generator=generator, device=cpu)
                values.copy_(values * (0.5 + noise / 2) if values.any() else noise)
            elif values.dim():
                values.copy_(values.roll(row, 0))
    lengths = {t.shape[1] for t in inputs.tensors if t.dim() == 2 and t.dtype == torch.int64}
    for length in (n for n in lengths if shortened and n > _LONGEST):
        parts = [p and p.with_tensors([_thinned(t, length) for t in p.tensors]) for p in parts]
    assert parts[0] is not None
    return GlobalBatch(parts[0], parts[1])


def distinct_rows(inputs: Batch) -> list[int]:
    """Rows of which no two are equal, from the shortest sample to the longest."""
    sizes = torch.zeros(inputs.rows, dtype=torch.float64, device="cpu")
    for tensor in itertools.compress(inputs.tensors, inputs.batched_tensors):
        if not (tensor.is_sparse or tensor.is_complex()):  # a length, or what is not padding
            sizes += (
                (tensor.flatten(1).count_nonzero(1) if tensor.dim() > 1 else tensor).detach().cpu()
            )
    order = sizes.argsort(stable=True).tolist()
    found: dict[str, int] = {}
    for row in (*order[:: max(1, inputs.rows // _SEARCHED_ROWS)], order[-1]):
        pairs = zip(inputs.tensors, inputs.batched_tensors, strict=True)
        values = [unwrapped(tensor)[row] for tensor, batched in pairs if batched]
        texts = [repr(value) for value in values if not tensors_in(value)]
        found.setdefault(repr([*texts, *(digest(x.detach()) for x in tensors_in(values))]), row)
    return list(found.values())


def may_index_rows(inputs: Batch) -> bool:
    """Whether a tensor without rows may hold offsets or edges, which only the whole batch shows."""
    pairs = zip(inputs.tensors, inputs.batched_tensors, strict=True)
    whole = (t for t, batched in pairs if not batched and t.dtype in (torch.int32, torch.int64))
    return any(t.dim() and t.numel() and t.max() <= inputs.rows for t in whole)


def _thinned(tensor: Tensor, length: int) -> Tensor:
    if tensor.dim() != 2 or tensor.shape[1] != length:
        return tensor
    return tensor[:, torch.linspace(0, length - 1, _LONGEST, device="cpu").long()]
