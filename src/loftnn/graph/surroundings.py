"""What a model can change outside itself while it runs: globals, closures, and other ranks."""

import contextlib
import functools
import re
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import Mock, patch

import torch.distributed as dist
from torch import Tensor, nn

from loftnn.graph.randomness import GENERATORS, rewinder
from loftnn.graph.state import ModelState

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    __file__.rpartition("graph")[0],
    "<frozen",
)
_DEPTH, _MOST_ITEMS = 6, 64  # a larger container is restored, but not searched
_LARGEST_COPY = 1 << 24
_PLAIN_MODULES = ("builtins", "collections")
_MISSING = object()
_COLLECTIVES = re.compile("_?(broadcast|all|reduce|gather|scatter|send|recv|barrier)(?!.*hook)")

Undo = Callable[[], object]


@contextlib.contextmanager
def restored(state: ModelState, others: Iterable[Any] | None = None) -> Iterator[None]:
    """Puts back the variables and the containers that the script's own model code can reach.

    That is how layers hand a penalty to the loss. Installed libraries are not searched.
    With `others`, it searches from those functions and objects instead.
    """
    search = _Search(state)
    if others is not None or state.surroundings is not None:
        search.visit_all(state.surroundings or () if others is None else others, -1)
    else:  # few of a large model's many roots lead anywhere, so only those are searched again
        state.surroundings = [root for root in _roots(state) if search.leads_on(root)]
    try:
        yield
    finally:
        for undo in search.undos:
            undo()


class Snapshot:
    """The model's attributes, and the state of some functions with the tensors that they keep."""

    def __init__(self, state: ModelState, roots: Iterable[Any]) -> None:
        self._state, self._roots = state, list(roots)
        self._search, self._model = self._searched(), _Search(state)
        self._attributes = {module: dict(vars(module)) for module in state.modules.values()}
        self._model.visit_all(_roots(state), -1)
        kept = (x for x in self._search.tensors if not x.is_inference() and not x.requires_grad)
        self._values = [(x, x._version, x.clone()) for x in kept if x.numel() <= _LARGEST_COPY]

    def has_other_tensors(self) -> bool:
        """Whether one has been written to, or has been replaced."""
        now = set(map(id, self._searched().tensors))
        return any(x._version != version or id(x) not in now for x, version, _ in self._values)

    def restore(self) -> None:
        for undo in (*self._search.undos, *self._model.undos):
            undo()
        for module, attributes in self._attributes.items():
            for name in [name for name in vars(module) if name[0] != "_"]:
                del vars(module)[name]
            vars(module).update(attributes)
        for tensor, version, value in self._values:
            if tensor._version != version:
                tensor.detach().copy_(value)

    def _searched(self) -> "_Search":
        search = _Search(self._state)
        search.visit_all(self._roots, -1)
        return search


def scripts_code(state: ModelState) -> list[str]:
    """The code of the script's own that the model can reach, in a form that tells of a change."""
    search = _Search(state)
    search.visit_all(_roots(state) if state.surroundings is None else state.surroundings, -1)
    return sorted(repr((code.co_code, code.co_names)) for code in search.code)


def _roots(state: ModelState) -> Iterator[Any]:
    yield from {type(module) for module in state.modules.values()}
    for module in state.modules.values():
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            elif (
                callable(value)
                or isinstance(value, GENERATORS)
                or hasattr(value, "__dict__")
                or (not name.startswith("_") and type(value) in (list, dict, set, deque))
            ):
                yield value


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


@functools.lru_cache(4096)
def _is_scripts(kind: type) -> bool:
    """Whether a class is the script's own."""
    source = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not _is_installed(source) if source else kind.__module__ == "__main__"


class _Search:
    """Walks from code to the variables that it names, and notes how to restore each."""

    def __init__(self, state: ModelState) -> None:
        self.undos: list[Undo] = []
        self.tensors: list[Tensor] = []
        self.code: list[types.CodeType] = []
        self._seen: dict[int, Any] = {id(module): module for module in state.module_names}

    def leads_on(self, root: Any) -> bool:
        """Visits a root, and tells whether that has found something to restore."""
        count = len(self.undos)
        self.visit(root, 0)
        return len(self.undos) > count

    def visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in list(values):
            self.visit(value, depth + 1)

    def visit(self, value: Any, depth: int) -> None:
        if depth > _DEPTH or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, GENERATORS):
            self.undos.append(rewinder(value))
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            self.visit_all([value.__func__, getattr(value, "__self__", None)], depth - 1)
        elif isinstance(value, functools.partial):
            self.visit_all([value.func, *value.args, *value.keywords.values()], depth - 1)
        elif isinstance(value, types.FunctionType):
            self.visit(getattr(value, "__wrapped__", None), depth)
            if not _is_installed(value.__code__.co_filename):
                self._visit_function(value, depth)
        elif isinstance(value, type):
            for kind in filter(_is_scripts, value.__mro__):
                self._visit_names(
                    kind, [n for n in vars(kind) if n[:2] != "__" or n == "__call__"], depth - 1
                )
        elif isinstance(value, (list, dict, set, deque)):
            if type(value).__module__ not in _PLAIN_MODULES and not _is_scripts(type(value)):
                return  # reading a library's lazy mapping would import all that it lists
            before = dict(value) if isinstance(value, dict) else list(value)
            self.undos.append(functools.partial(_refill, value, before))
            if len(value) <= _MOST_ITEMS:
                self.visit_all(before.values() if isinstance(before, dict) else before, depth)
        elif isinstance(value, (types.SimpleNamespace, nn.Module)) or _is_scripts(value.__class__):
            self.visit_all([type(value), getattr(value, "__dict__", None)], depth - 1)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        names, scope = _names_in(function.__code__), function.__globals__
        self.code.append(function.__code__)
        for name in names:
            value = scope.get(name, _MISSING)
            self.undos.append(functools.partial(_rebind, scope, name, value))
            if not isinstance(value, types.ModuleType):
                self.visit(value, depth + 1)
            elif not _is_installed(getattr(value, "__file__", None) or "<frozen"):
                self._visit_names(value, names & vars(value).keys(), depth)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self._visit_names(cell, ["cell_contents"], depth)

    def _visit_names(self, owner: Any, names: Iterable[str], depth: int) -> None:
        def read(name: str) -> Any:
            return getattr(owner, name) if name == "cell_contents" else vars(owner).get(name)

        def undo() -> None:
            for name, value in before.items():
                if read(name) is not value:
                    setattr(owner, name, value)

        before = {name: read(name) for name in names}
        self.undos.append(undo)
        self.visit_all(before.values(), depth)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _rebind(scope: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        scope.pop(name, None)
    else:
        scope[name] = value


def _refill(container: Any, before: Any) -> None:
    def parts(of: Any) -> list[int]:
        return list(map(id, [*of, *of.values()] if isinstance(of, dict) else of))

    if parts(container) != parts(before):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(before)


@contextlib.contextmanager
def without_collectives(on_call: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Makes this thread's operations of `torch.distributed` do nothing, since no rank would answer.

    `on_call` gets the name of each.
    """
    thread = threading.get_ident()

    def skipped(name: str, real: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return real(*args, **kwargs)
            on_call(name.strip("_"))
            return Mock()

        return call

    with contextlib.ExitStack() as stack:
        for name in filter(_COLLECTIVES.match, dir(dist.ProcessGroup)):
            real = getattr(dist.ProcessGroup, name)
            stack.enter_context(patch.object(dist.ProcessGroup, name, skipped(name, real)))
        yield
