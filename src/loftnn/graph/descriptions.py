"""A batch as JSON without its values, and a batch of made-up values from that."""

import itertools
from collections import UserDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.graph.inputs import Batch
from loftnn.trees import Structure
from loftnn.units import dtype_name

_KINDS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
_MADE_UP_ROWS = 3


def describe(batch: Batch) -> list[Any]:
    leaves: list[Any] = []
    if any(isinstance(a, str) and isinstance(b, str) for a, b in itertools.pairwise(batch.leaves)):
        raise InputError(
            "With data='local', all but the tensors of a batch goes to every rank, and this one "
            "holds a run of strings. Leave the samples' texts and names out of it."
        )
    for leaf, batched in zip(batch.leaves, batch.batched, strict=True):
        if isinstance(leaf, Tensor):
            shape = [-1, *leaf.shape[1:]] if batched else list(leaf.shape)
            leaves.append([dtype_name(leaf.dtype), shape])
        elif isinstance(leaf, (type(None), bool, int, float, str)):
            leaves.append(leaf)
        else:
            raise _refusal(type(leaf))
    return [_describe(batch.structure), leaves]


def _describe(structure: Structure) -> Any:
    if structure.kind is None:
        return None
    kind = dict if issubclass(structure.kind, (dict, UserDict)) else structure.kind
    if kind not in _KINDS.values() or not all(isinstance(k, (str, int)) for k in structure.keys):
        raise _refusal(kind)
    return [kind.__name__, list(structure.keys), list(map(_describe, structure.children))]


def _refusal(kind: type) -> InputError:
    return InputError(
        f"With data='local', a batch cannot hold a {kind.__name__}, since other ranks could not "
        "build one. Use tensors, numbers and strings, in tuples, lists and dicts."
    )


@dataclass(frozen=True)
class MadeUp(Batch):
    """It takes no memory for its rows. Every rank makes up the same values, to capture alike."""

    @classmethod
    def of(cls, description: list[Any], rows: int) -> "MadeUp":
        structure, entries = description
        batched = tuple(isinstance(entry, list) and entry[1][:1] == [-1] for entry in entries)
        leaves = (
            torch.ones((), dtype=getattr(torch, entry[0])).expand(
                [rows if n < 0 else n for n in entry[1]]
            )
            if isinstance(entry, list)
            else entry
            for entry in entries
        )
        return cls(tuple(leaves), _structure(structure), batched, rows)

    def resized(self, rows: int, device: torch.device, only: Any = None) -> Batch:
        generator = torch.Generator().manual_seed(0)
        few = Batch(self.leaves, self.structure, self.batched, self.rows).resized(
            _MADE_UP_ROWS, torch.device("cpu")
        )
        tensors = [
            torch.rand(t.shape, generator=generator).to(t.dtype) if t.is_floating_point() else t
            for t in few.tensors
        ]
        return few.with_tensors(tensors).resized(rows, device, only)


def _structure(description: Any) -> Structure:
    if description is None:
        return Structure()
    kind, keys, children = description
    return Structure(_KINDS[kind], tuple(keys), tuple(map(_structure, children)))
