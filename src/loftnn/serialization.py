"""Nests of Python values and tensors as strict JSON, so that nothing needs to be unpickled."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.units import dtype_name

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": lambda items: Counter(dict(items))}


def to_json(value: Any, what: str, tensors: list[Tensor] | None = None) -> Any:
    """Tensors are added to `tensors`, or else written out. `what` names the value in an error."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, (type(None), bool, int, float, str)):
        return value
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, Tensor) and tensors is None:
        return {"numbers": to_json([value.tolist(), value.dtype], what)}
    if isinstance(value, Tensor) and tensors is not None:
        tensors.append(value.detach().to_dense())
        return {"tensor": [len(tensors) - 1, value.sparse_dim() if value.is_sparse else 0]}
    if isinstance(value, dict):
        items = [to_json(list(item), what, tensors) for item in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, (list, tuple, set)):
        found = [to_json(item, what, tensors) for item in value]
        kind = "tuple" if isinstance(value, tuple) else "set"
        return found if isinstance(value, list) else {kind: found}
    raise InputError(
        f"{what} holds a {type(value).__name__}, which LoftNN cannot store without pickle. Keep "
        "to tensors, numbers and strings, in lists, tuples and dicts."
    )


def from_json(data: Any, tensors: list[Tensor] | None = None) -> Any:
    if isinstance(data, list):
        return [from_json(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    content = from_json(content, tensors)
    if kind == "tensor":
        tensor = (tensors or [])[content[0]]
        return tensor.to_sparse(content[1]) if content[1] else tensor
    if kind == "numbers":
        return torch.tensor(content[0], dtype=content[1])
    if kind == "dtype":
        return getattr(torch, content)
    return {"float": float, **_SEQUENCES, **_MAPPINGS}[kind](content)
