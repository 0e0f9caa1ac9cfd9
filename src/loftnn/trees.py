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

    def leaves_of(self, nest: Any) -> list[Any] | None:
        """What `nest` has in the place of each leaf, or None if it has other containers."""
        if self.kind is None:
            return [nest]
        if type(nest) is not self.kind or tuple(items := children_of(nest) or {}) != self.keys:
            return None
        leaves = []
        for child, value in zip(self.children, items.values(), strict=True):
            if (found := child.leaves_of(value)) is None:
                return None
            leaves += found
        return leaves

    def common(self, other: "Structure") -> "Structure":
        """The containers that both have. Where they differ, it has a leaf."""
        if (self.kind, self.keys) != (other.kind, other.keys):
            return Structure()
        children = tuple(map(Structure.common, self.children, other.children))
        return Structure(self.kind, self.keys, children)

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


def flatten(nest: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of nested containers, in order, and the structure that holds them.

    A container for which `is_leaf` is true stays whole.
    """
    leaves: list[Any] = []
    return leaves, _walk(nest, leaves, is_leaf)


def tensors_in(nest: Any) -> list[Tensor]:
    """The leaves that are tensors, in order."""
    if isinstance(nest, Tensor):
        return [nest]
    items = nest if isinstance(nest, (tuple, list)) else (children_of(nest) or {}).values()
    return [tensor for item in items for tensor in tensors_in(item)]


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """A copy of the containers, in which each tensor is replaced by what `function` gives."""
    leaves, structure = flatten(nest)
    return structure.build(function(x) if isinstance(x, Tensor) else x for x in leaves)


def children_of(nest: Any) -> dict[Any, Any] | None:
    """A container's items by their keys, or None for a leaf."""
    if isinstance(nest, (tuple, list)):
        return dict(enumerate(nest))
    if isinstance(nest, (dict, UserDict)):
        return dict(nest.items())
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _walk(nest: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None) -> Structure:
    if (items := children_of(nest)) is None or (is_leaf and is_leaf(nest)):
        leaves.append(nest)
        return Structure()
    children = tuple(_walk(value, leaves, is_leaf) for value in items.values())
    return Structure(type(nest), tuple(items), children)
