"""Intercepting a model's calls of its modules and of its custom autograd functions.

torch has no public way to list a module's hooks, or to put its own first, so this file reads the
dictionaries that hold them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from loftnn.graph.methods import Method

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

Function = type[torch.autograd.Function]


def is_layer(module: nn.Module) -> bool:
    """Whether a module is one layer: it has no children, or is torch.nn's and no container."""
    if isinstance(module, Method):
        return False
    built_in = type(module).__module__.startswith("torch.nn.")
    return (built_in and not isinstance(module, _CONTAINERS)) or not list(module.children())


def has_hooks(module: nn.Module) -> bool:
    """Whether it has any but those that only collect outputs, which a graph can hold."""
    tables = (vars(module)[name] for name in _HOOKS)
    return any(table and not all(map(collects_outputs, table.values())) for table in tables)


def collects_outputs(hook: Any) -> bool:
    """Whether it is one of those with which transformers gathers hidden states and the like."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def drop_hooks(module: nn.Module) -> None:
    """Removes a module's hooks. Call it only inside `sandbox.substituted`, which restores them."""
    for table in (vars(module)[name] for name in _HOOKS):
        for key in [key for key, hook in table.items() if not collects_outputs(hook)]:
            del table[key]


def watch_modules(
    modules: Iterable[nn.Module],
    enter: Callable[[nn.Module, Any, Any], None],
    leave: Callable[[nn.Module, Any, Any], Any],
) -> None:
    """Calls `enter` before each module's own hooks, and `leave` after them.

    Call it only inside `sandbox.substituted`, which removes them again.
    """
    for module in modules:
        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        module.register_forward_hook(leave)


@contextlib.contextmanager
def watch_functions(
    around: Callable[[Function, tuple[Any, ...], Callable[[], Any]], Any],
    on_new: Callable[[], None] = lambda: None,
) -> Any:
    """Calls `around(function, args, run)` in place of each custom autograd function's forward.

    It patches `forward`, and not `apply`, because models keep aliases of `apply`. A function that
    is defined in the meantime is not watched, and triggers `on_new`.
    """
    thread = threading.get_ident()

    def watched(function: Function) -> Any:
        forward = function.forward
        takes_context = function.setup_context is torch.autograd.Function.setup_context

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*args, **kwargs)
            return around(function, args[takes_context:], lambda: forward(*args, **kwargs))

        vars(wrapper)["__wrapped__"] = forward  # `apply` reads the signature
        return staticmethod(wrapper)

    def inline(run: Callable[..., Any], _preserve: bool, *args: Any) -> Any:
        return run(*args)

    wrappers = {function: watched(function) for function in _subclasses(torch.autograd.Function)}
    with contextlib.ExitStack() as stack:
        for function, wrapper in wrappers.items():
            stack.enter_context(patch.object(function, "forward", wrapper))
        defined = classmethod(lambda _, **__: on_new())
        stack.enter_context(patch.object(torch.autograd.Function, "__init_subclass__", defined))
        # Reentrant checkpointing hides the modules that it calls behind no_grad.
        stack.enter_context(patch.object(CheckpointFunction, "apply", staticmethod(inline)))
        yield


def _subclasses(base: Function) -> Iterator[Function]:
    for function in base.__subclasses__():
        # torch's own exist to be traced, or serve hooks, which are dealt with apart.
        if not function.__module__.startswith("torch."):
            yield function
        yield from _subclasses(function)
