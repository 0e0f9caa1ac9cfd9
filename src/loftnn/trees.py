"""Taking nested tuples, lists, mappings and dataclasses apart, and putting them together again."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Structure:
    """The containers of a nested value, without its leaves. `kind` is None for a leaf."""

    kind: Any = None
    keys: tuple[Hashable, ...] = ()
    children: tuple["Structure", ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        """The inverse of `flatten`: puts `leaves` into containers of this structure."""
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is None:
            return next(leaves)
        values = [child._build(leaves) for child in self.children]
        if issubclass(kind, (tuple, list)):
            return kind(*values) if hasattr(kind, "_fields") else kind(values)
        items: dict[Any, Any] = dict(zip(self.keys, values, strict=True))
        if not issubclass(kind, (dict, UserDict)):
            # The values already went through __post_init__ once.
            instance = object.__new__(kind)
            for key, value in items.items():
                object.__setattr__(instance, key, value)
            return instance
        mapping = kind()
        for key, value in items.items():
            mapping[key] = value
        return mapping


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The leaves of nested containers, in order, and the structure that holds them."""
    leaves: list[Any] = []
    return leaves, _walk(nest, leaves)


def tensors_in(nest: Any) -> list[Tensor]:
    """The leaves that are tensors, in order."""
    return [leaf for leaf in flatten(nest)[0] if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """A copy of the containers, in which each tensor is replaced by what `function` gives."""
    leaves, structure = flatten(nest)
    return structure.build(function(x) if isinstance(x, Tensor) else x for x in leaves)


def _walk(nest: Any, leaves: list[Any]) -> Structure:
    items: dict[Any, Any]
    if isinstance(nest, (tuple, list)):
        items = dict(enumerate(nest))
    elif isinstance(nest, (dict, UserDict)):
        items = dict(nest.items())
    elif dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        items = {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    else:
        leaves.append(nest)
        return Structure()
    children = tuple(_walk(value, leaves) for value in items.values())
    return Structure(type(nest), tuple(items), children)
