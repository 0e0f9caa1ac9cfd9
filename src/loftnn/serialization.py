"""Nests of Python values and tensors as strict JSON, so that nothing needs to be unpickled.

A list, a string, a number and None stay as they are. Any other value becomes an object with one
key, which names its kind. Checkpoints hold this form, so an existing kind must never change.
"""

import functools
import math
from collections import Counter, UserDict
from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.units import dtype_name

_BUILDERS: dict[str, Any] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Counter": lambda items: Counter(dict(items)),
    "dtype": lambda name: getattr(torch, name),
    "numbers": lambda content: torch.tensor(content[0], dtype=content[1], device="cpu"),
}


def to_json(
    value: Any,
    what: str = "A message",
    tensors: list[Tensor] | None = None,
    classes: Collection[type] = (),
) -> Any:
    """Encodes a nest, or raises an error that calls it `what`.

    Its tensors are appended to `tensors`, or written out as numbers without that list. `classes`
    lets more kinds pass: dataclasses, named tuples, enums, `range`, `frozenset` and arrays.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, (type(None), bool, int, float, str)):
        return value
    encode = functools.partial(to_json, what=what, tensors=tensors, classes=classes)
    if type(value) in classes:
        return {type(value).__name__: encode(_arguments(value))}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, Tensor):
        if tensors is None:
            return {"numbers": encode([value.tolist(), value.dtype])}
        tensors.append(value.detach().to_dense())
        return {"tensor": [len(tensors) - 1, value.sparse_dim() if value.is_sparse else 0]}
    if isinstance(value, (dict, UserDict)):
        items = [encode(list(item)) for item in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, (list, tuple, set)):
        items, kind = list(map(encode, value)), "set" if isinstance(value, set) else "tuple"
        return items if isinstance(value, list) else {kind: items}
    raise InputError(
        f"{what} holds a {type(value).__name__}, which LoftNN cannot store without pickle. "
        "Keep to tensors, numbers and strings, in lists, tuples and dicts."
    )


def from_json(data: Any, tensors: Sequence[Any] = (), classes: Collection[type] = ()) -> Any:
    """Decodes what `to_json` gave. It builds no class but the built-in ones and `classes`."""
    if isinstance(data, list):
        return [from_json(item, tensors, classes) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    content = from_json(content, tensors, classes)
    if kind == "tensor":
        return tensors[content[0]].to_sparse(content[1]) if content[1] else tensors[content[0]]
    if kind in _BUILDERS:
        return _BUILDERS[kind](content)
    found = {known.__name__: known for known in classes}[kind]
    return np.array(*content) if found is np.ndarray else found(*content)


def _arguments(value: Any) -> list[Any]:
    """What the value's constructor takes to make an equal one."""
    if isinstance(value, np.ndarray):
        return [value.tolist(), value.dtype.name]
    if isinstance(value, frozenset):
        return [list(value)]
    if isinstance(value, Enum):
        return [value.value]
    names = ("start", "stop", "step") if isinstance(value, range) else value.__match_args__
    return [getattr(value, name) for name in names]
