"""Finding the calls of the model inside a script's step, and making them one model to cut.

Only those calls are captured. The rest of the step stays Python, so it may count, branch and log.
"""

import contextlib
import functools
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from loftnn.errors import InputError
from loftnn.graph.inputs import is_plain
from loftnn.graph.nodes import map_nodes
from loftnn.trees import tensors_in

Answer = Callable[[str, Any, Any], Any]  # from a module's name and its arguments
ROOT = "."
_ENTRIES = ("_compiled_call_impl", "forward")  # the first takes the place of a module's hooks too
_COUNTERS = ("global_step", "current_epoch")  # properties of a LightningModule


@contextlib.contextmanager
def intercepted(model: nn.Module, answer: Answer) -> Iterator[None]:
    """Has `answer` called in the place of each module that has parameters."""

    def stub(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return answer(name, args, kwargs)

    modules = {m: name or ROOT for name, m in model.named_modules() if _has_parameters(m)}
    before = {m: {key: vars(m)[key] for key in _ENTRIES if key in vars(m)} for m in modules}
    for module, name in modules.items():
        own = functools.update_wrapper(functools.partial(stub, name), module.forward)
        vars(module).update(dict.fromkeys(_ENTRIES, own))
    try:
        yield
    finally:
        for module, entries in before.items():
            for key in _ENTRIES:
                del vars(module)[key]
            vars(module).update(entries)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class Watcher(TorchFunctionMode):
    """Notes the tensors that a step reads, by `id`, and refuses to let it compute with a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = tensors_in((args, kwargs))
        self.read.update(map(id, tensors))
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
        if weights and getattr(func, "__name__", "") not in ("__get__", "numel", "size", "dim"):
            raise InputError(
                f"The step uses a parameter of shape {list(weights[0].shape)} outside the model's "
                "forward, and another rank may hold it. Move that code into forward."
            )
        return func(*args, **(kwargs or {}))


class _Enough(BaseException):
    """Ends a step early, past any `except Exception` of its own."""


class _Result(fx.Proxy):
    """Stands for what a call will return. Asking for its value ends the recording."""

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "tolist", "numpy"):
            raise _Enough
        return super().__getattr__(name)


class _Recorder(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.tensors: list[Tensor] = []
        self._placeholders: dict[int, fx.Node] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Result(node, self)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(dict(a) if isinstance(a, UserDict) else a)
        if id(a) not in self._placeholders:
            self._placeholders[id(a)] = self.graph.placeholder(f"input_{len(self.tensors)}")
            self.tensors.append(a)
        return self._placeholders[id(a)]


class Tape:
    """A step's calls of modules, with the operations that lead from one to the next."""

    def __init__(self, graph: fx.Graph) -> None:
        self.text, self._nodes = str(graph), list(graph.nodes)
        self.calls = [node.target for node in self._nodes if node.op == "call_module"]

    def run(self, call: Answer, tensors: Sequence[Tensor]) -> list[Any]:
        """Gives the result of each call."""
        values, inputs = dict[fx.Node, Any](), iter(tensors)
        for node in self._nodes:
            args, kwargs = _resolved(values, node.args), _resolved(values, node.kwargs)
            target: Any = node.target
            if node.op == "placeholder":
                values[node] = next(inputs)
            elif node.op == "call_module":
                values[node] = call(target, args, kwargs)
            elif node.op == "call_method":
                values[node] = getattr(args[0], target)(*args[1:], **kwargs)
            else:
                values[node] = target(*args, **kwargs)
        return [values[node] for node in self._nodes if node.op == "call_module"]


def _resolved(values: dict[fx.Node, Any], value: Any) -> Any:
    inner = functools.partial(_resolved, values)
    if isinstance(value, slice):
        return slice(*map(inner, (value.start, value.stop, value.step)))
    if isinstance(value, tuple):
        return tuple(map(inner, value))
    if isinstance(value, (list, dict)):
        return map_nodes(inner, value, object)
    return values[value] if isinstance(value, fx.Node) else value


def record(
    model: nn.Module, step: Callable[[], Any], calls: int | None
) -> tuple[Tape, list[Tensor]]:
    """Runs a step up to that many calls, or as far as it gets without their values.

    Also gives the tensors that the tape takes.
    """
    recorder, made = _Recorder(), list[fx.Proxy]()

    def answer(name: str, args: Any, kwargs: Any) -> Any:
        try:
            made.append(recorder.create_proxy("call_module", name, args, kwargs))
        except NotImplementedError as error:
            raise InputError(
                f"The step gives the model an object that cannot be split ({error}). Pass tensors, "
                "numbers and strings, in tuples, lists and dicts."
            ) from None
        if len(made) == calls:
            raise _Enough
        return made[-1]

    try:
        with intercepted(model, answer), Watcher():
            step()
    except _Enough:
        pass
    except Exception:
        if not made:
            raise
    return Tape(recorder.graph), recorder.tensors


class Network:
    """A twin of `model` whose forward plays a tape. It has the model's own modules and tensors.

    It reads the model's other attributes as they are now, and the ones that it has read are among
    its inputs. So a change to one causes a new capture, and a change to any other costs nothing.
    """

    def __init__(self, model: nn.Module, left_out: Collection[str]) -> None:
        self._model, self._read, self._playing = model, set[str](), False
        kind, outer = type(model), self

        @functools.wraps(kind.forward)
        def forward(twin: nn.Module, tensors: list[Tensor], tape: Tape, attributes: str) -> Any:
            def call(name: str, args: Any, kwargs: Any) -> Any:
                if name == ROOT:
                    return kind.forward(twin, *args, **kwargs)
                return twin.get_submodule(name)(*args, **kwargs)

            outer._playing = True
            try:
                return tape.run(call, tensors)
            finally:
                outer._playing = False

        def get(twin: nn.Module, name: str) -> Any:
            if name in left_out:
                outer._refuse(f"uses the metric {name}")
            return outer._attribute(name) if name in vars(model) else kind.__getattr__(twin, name)

        def put(twin: nn.Module, name: str, value: Any) -> None:
            outer._refuse(f"sets self.{name}")
            nn.Module.__setattr__(twin, name, value)

        members: dict[str, Any] = {"forward": forward, "__getattr__": get, "__setattr__": put}
        for name in (name for name in _COUNTERS if hasattr(kind, name)):
            members[name] = property(lambda _, name=name: outer._attribute(name))  # type: ignore[misc]
        if hasattr(kind, "log"):
            members["log"] = lambda *_, **__: outer._refuse("calls self.log")
        own_kind = type(kind.__name__, (kind,), {**members, "__module__": kind.__module__})
        twin: Any = object.__new__(own_kind)
        self.twin: nn.Module = twin
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self.twin).update({**vars(nn.Module()), **{key: vars(model)[key] for key in shared}})
        self.twin._modules.update({n: m for n, m in model._modules.items() if n not in left_out})
        self._update()

    def inputs(self, tape: Tape, tensors: list[Tensor]) -> Mapping[str, Any]:
        """The keywords with which the twin plays that tape."""
        self._update()
        values = ((name, getattr(self._model, name)) for name in sorted(self._read))
        attributes = repr([(name, v if is_plain(v) else id(v)) for name, v in values])
        return {"tensors": tensors, "tape": tape, "attributes": attributes}

    def _update(self) -> None:
        """Copies what Python would otherwise find on the class."""
        kind, own = type(self._model), vars(self._model).items()
        hiding = {n: v for n, v in own if hasattr(kind, n) and n not in (*_ENTRIES, "log")}
        vars(self.twin).update(hiding, training=self._model.training)

    def _attribute(self, name: str) -> Any:
        if self._playing:
            self._read.add(name)
        return getattr(self._model, name)

    def _refuse(self, what: str) -> None:
        if self._playing:
            raise InputError(
                f"The model's forward {what}, but it runs in parts on several ranks. Return the "
                "value from forward, and do that in the step."
            )
