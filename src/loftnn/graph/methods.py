"""Letting one method of a module run as written, so that the rest of the module can be cut."""

import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

from torch import nn


class Method(nn.Module):
    """Stands for a method that a module's `forward` calls. It is no layer."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        vars(self).update(owner=owner, name=name, _found=inspect.getattr_static(type(owner), name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        own = vars(self)
        return own["_found"].__get__(own["owner"], type(own["owner"]))(*args, **kwargs)


def methods_of(module: nn.Module) -> list[Method]:
    """The methods that `forward` names, and the properties that give a function."""
    found = []
    for name in getattr(inspect.unwrap(type(module).forward), "__code__", _NO_CODE).co_names:
        value = inspect.getattr_static(type(module), name, None)
        if name == "forward" or hasattr(nn.Module, name) or name in vars(module):
            continue
        if isinstance(value, property):
            with contextlib.suppress(Exception):
                value = getattr(module, name)
        if isinstance(value, types.FunctionType):
            found.append(Method(module, name))
    return found


_NO_CODE = compile("", "", "exec")


@contextlib.contextmanager
def routed(methods: Iterable[Method]) -> Iterator[None]:
    """Has the modules call those stand-ins in the place of their methods."""
    by_class: dict[tuple[type, str], dict[nn.Module, Method]] = {}
    for method in methods:
        owner, name = vars(method)["owner"], vars(method)["name"]
        by_class.setdefault((type(owner), name), {})[owner] = method

    def lookup(own: dict[nn.Module, Method], real: Any) -> property:
        return property(lambda self: own[self] if self in own else real.__get__(self, type(self)))

    with contextlib.ExitStack() as stack:
        for (kind, name), own in by_class.items():
            stack.enter_context(
                patch.object(kind, name, lookup(own, inspect.getattr_static(kind, name)))
            )
        yield
