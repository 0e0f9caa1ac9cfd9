"""A batch as JSON without its values, and a batch of made-up values from that."""

import itertools
from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.graph.inputs import Batch
from loftnn.graph.samples import handle_for, is_handle
from loftnn.serialization import from_json, to_json
from loftnn.trees import Structure, flatten
from loftnn.units import dtype_name

_MADE_UP_ROWS = 3


def describe(batch: Batch) -> list[Any]:
    """The batch's nest as JSON, and each tensor's dtype and shape, with -1 for the rows.

    Of a list of samples it tells only that there is one.
    """
    if any(isinstance(a, str) and isinstance(b, str) for a, b in itertools.pairwise(batch.leaves)):
        raise InputError(
            "With data='local', all but the tensors of a batch goes to every rank, and this one "
            "holds a run of strings. Leave the samples' texts and names out of it."
        )
    plain = (Tensor, type(None), bool, int, float, str)
    leaves = (type(leaf) for leaf in batch.leaves if not isinstance(leaf, plain))
    for kind in (*leaves, *_own_containers(batch.structure)):
        raise InputError(
            f"With data='local', a batch cannot hold a {kind.__name__}, since other ranks could "
            "not build one. Use tensors, numbers and strings, in tuples, lists and dicts."
        )
    shapes = zip(batch.tensors, batch.row_shapes(), strict=True)
    forms = [[dtype_name(x.dtype), list(shape), *["list"] * is_handle(x)] for x, shape in shapes]
    return [to_json(batch.structure.build(batch.leaves), "A batch", []), forms]


def _own_containers(structure: Structure) -> Iterator[type]:
    """The kinds of container in a nest that are neither a plain sequence nor a mapping."""
    if not (structure.kind in (None, tuple, list) or issubclass(structure.kind, (dict, UserDict))):
        yield structure.kind
    for child in structure.children:
        yield from _own_containers(child)


@dataclass(frozen=True)
class MadeUp(Batch):
    """A batch of the described form, whose rows take no memory.

    Every rank makes up the same values for it, so that all capture the model alike.
    """

    @classmethod
    def of(cls, description: list[Any], rows: int) -> "MadeUp":
        nest, forms = description
        tensors = []
        for dtype, shape, *is_list in forms:
            sizes = [rows if n < 0 else n for n in shape]
            tensor = torch.ones((), dtype=getattr(torch, dtype), device="cpu").expand(sizes)
            tensors.append(handle_for(tensor.tolist()) if is_list else tensor)
        leaves, structure = flatten(from_json(nest, tensors))
        has_rows = (shape[:1] == [-1] for _, shape, *_ in forms)
        batched = tuple(isinstance(leaf, Tensor) and next(has_rows) for leaf in leaves)
        return cls(tuple(leaves), structure, batched, rows)

    def resized(self, rows: int, device: torch.device, only: Any = None) -> Batch:
        generator = torch.Generator().manual_seed(0)
        few = Batch(self.leaves, self.structure, self.batched, self.rows).resized(
            _MADE_UP_ROWS, torch.device("cpu")
        )
        tensors = [
            torch.rand(t.shape, generator=generator, device="cpu").to(t.dtype)
            if t.is_floating_point() and not is_handle(t)
            else t
            for t in few.tensors
        ]
        return few.with_tensors(tensors).resized(rows, device, only)
