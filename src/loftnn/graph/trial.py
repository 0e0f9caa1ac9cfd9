"""One eager run on a few rows, to number the layers and to find what a graph would lose."""

import inspect
import math
import operator
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loftnn.graph.branches import Site
from loftnn.graph.inputs import Batch, is_plain
from loftnn.graph.neutral import HEADS, is_coin, name_of
from loftnn.graph.randomness import GENERATORS
from loftnn.graph.samples import is_handle, unwrapped
from loftnn.graph.sandbox import StandIns
from loftnn.graph.state import BATCH_NORMS
from loftnn.graph.steps import Position, StepLog
from loftnn.graph.surroundings import without_collectives
from loftnn.graph.watching import (
    Function,
    collects_outputs,
    has_hooks,
    is_layer,
    watch_functions,
    watch_modules,
)
from loftnn.trees import Structure, flatten


@dataclass(frozen=True)
class TensorInfo:
    """What a trial records of a tensor, in place of the tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    contiguous: bool


@dataclass(frozen=True)
class OpaqueObject:
    """What a trial records of an object that is neither a dense tensor nor a constant."""

    type_name: str


@dataclass(eq=False)
class CallRecord:
    """What a trial saw of one call of a module or of a custom autograd function."""

    callee: nn.Module | Function
    caller: "CallRecord | None"
    first_layer: int
    inputs: list[Any]
    checkpointed: bool = False
    inside_layer: bool = False  # it is a layer, or is called by one
    end_layer: int = 0
    outputs: list[Any] = field(default_factory=list)
    output_structure: Structure = field(default_factory=Structure)
    written: list[int] = field(default_factory=list)  # indices among the tensor inputs
    aliased: list[int] = field(default_factory=list)  # those that share memory with an output
    state_used: set[str] = field(default_factory=set)  # parameters and buffers, its own or not
    span: tuple[Position, Position] = (Position(0, 0), Position(0, 0))  # in the trial's log

    @property
    def module(self) -> nn.Module:
        """The module that is called, or that calls the function."""
        if isinstance(self.callee, nn.Module):
            return self.callee
        assert self.caller is not None
        return self.caller.module


@dataclass
class Trial:
    """What one eager run of the model showed: its calls, its layers and its side effects."""

    batch: Batch
    tensors: dict[str, Tensor]  # the stand-ins
    log: StepLog
    records: list[CallRecord] = field(default_factory=list)
    layers: list[CallRecord] = field(default_factory=list)
    untraceable: dict[nn.Module, str] = field(default_factory=dict)  # with the reason
    assigned: dict[nn.Module, set[str]] = field(default_factory=dict)  # attributes set in forward
    written_buffers: set[str] = field(default_factory=set)
    norm_values: float = math.inf  # the fewest that a BatchNorm gets for a channel from one row
    differentiates: bool = False
    random: list[nn.Module] = field(default_factory=list)  # that draw from Python or NumPy
    answers: dict[Site, set[bool]] = field(default_factory=dict)  # of each branch on a tensor
    output: Any = None
    reached: set[str] = field(default_factory=set)  # see `reached_by_backward`


def without_saving(on_saved: Callable[[Tensor], object] = id) -> Any:
    """A context in which autograd records as usual, but keeps no activation.

    `on_saved` hears of each. A model that differentiates in its forward pass gets zeros for them.
    """

    def pack(tensor: Tensor) -> Any:
        on_saved(tensor)
        with torch._C.DisableTorchFunction():
            return tensor.dtype, tensor.device, () if tensor.is_nested else tensor.shape

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda form: torch.zeros(form[2], dtype=form[0], device=form[1])
    )


def backward_nodes(outputs: Sequence[Any]) -> set[Any]:
    """The autograd nodes that backward from those outputs would get to."""
    pending: list[Any] = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
    seen = set(pending)
    while pending:
        following = {later for later, _ in pending.pop().next_functions if later is not None} - seen
        seen |= following
        pending += following
    return seen


def reached_by_backward(outputs: Sequence[Any], tensors: dict[str, Tensor]) -> set[str]:
    """The names of the parameters, and of the custom functions, that backward would get to."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    reached = set()
    for node in backward_nodes(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if not type(node).__name__.startswith("GeneratedBackward"):  # an operator's own
                reached.add(type(node).__name__)
        elif id(getattr(node, "variable", None)) in names:
            reached.add(names[id(node.variable)])
    return reached


def run_trial(stand_ins: StandIns, batch: Batch, rows: int, brief: bool = False) -> Trial:
    """Runs the model once on stand-in weights, with `batch` resized to `rows`.

    A `brief` trial records only the calls of the model itself and of its BatchNorms.
    """
    state, names = stand_ins.state, stand_ins.state.module_names
    names = {module: names[module] for module in (*state.modules.values(), *state.methods)}
    if brief:
        names = {m: n for m, n in names.items() if m is state.model or isinstance(m, BATCH_NORMS)}
    with stand_ins.installed() as tensors:
        before = {name: state[name].clone() for name in state.buffers}
        inputs = batch.resized(rows, stand_ins.device)  # the model may write to these
        log = StepLog([*tensors.values(), *inputs.tensors])
        trial = Trial(batch.resized(rows, stand_ins.device), tensors, log)
        observer = _Observer(trial, names, tensors, inputs)
        observer.is_brief = brief
        with (
            watch_functions(observer.around_function, observer.on_new_function),
            without_collectives(observer.on_collective),
            without_saving(),
            observer,
        ):
            trial.output = inputs.call_model(state.model)
        observer.check_late_changes()
        trial.reached = reached_by_backward(flatten(trial.output)[0], tensors)
        trial.written_buffers = {n for n, was in before.items() if not torch.equal(state[n], was)}
    return trial


class _Observer(TorchFunctionMode):
    """Fills in a `Trial` from the calls of modules, autograd functions and torch operations."""

    is_brief = False

    def __init__(
        self, trial: Trial, names: dict[nn.Module, str], tensors: dict[str, Tensor], inputs: Batch
    ) -> None:
        super().__init__()
        self._handles = {id(unwrapped(x)): x for x in inputs.tensors if is_handle(x)}
        self.trial, self._names = trial, names
        self._stack: list[tuple[CallRecord, list[tuple[Tensor, int]], list[FrameType]]] = []
        self._checkpoint: FrameType | None = None
        for module in names:
            if has_hooks(module):
                trial.untraceable[module] = "it has a hook"
            if any(isinstance(value, GENERATORS) for value in vars(module).values()):
                trial.untraceable[module] = "it has a random generator of its own"
                trial.random.append(module)
        self._tensor_names = {trial.log.number(tensor): name for name, tensor in tensors.items()}
        watch_modules(names, _unobserved(self._enter_module), _unobserved(self._leave_module))
        self._attributes = {module: _attributes(module) for module in names}
        self._generators = _python_generators()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            self._mark_untraceable("it puts a hook on a tensor")
        elif getattr(func, "__self__", None) is Tensor.data:
            self._mark_untraceable("it uses a tensor's .data")
        elif torch.is_inference_mode_enabled():
            self._mark_untraceable("it uses torch.inference_mode")
        elif func in (torch.autograd.grad, Tensor.backward):
            root, reason = (
                self.trial.records[0].module,
                f"it calls {name_of(func)} at {Site.here()}",
            )
            self.trial.untraceable.setdefault(root, reason)
            self.trial.differentiates = True
        result = func(*args, **(kwargs or {}))
        if self.is_brief:
            return result
        if func is Tensor.__bool__:
            self.trial.answers.setdefault(Site.here(), set()).add(result)
        elif is_coin(func, result):
            result.fill_(HEADS)  # so that every layer runs, and gets its number
        log = self.trial.log
        log.add((func, torch.is_grad_enabled()), (args, kwargs), result)
        if isinstance(result, (Tensor, tuple)):
            for name in filter(None, map(self._tensor_names.get, log.steps[-1][1])):
                for record, _, _ in self._stack:
                    record.state_used.add(name)
        return result

    def on_new_function(self) -> None:
        self._mark_untraceable("it defines an autograd function while it runs")

    def on_collective(self, name: str) -> None:
        module = self._stack[-1][0].module
        reason = f"{type(module).__name__} {self._names[module]!r} calls torch.distributed ({name})"
        self.trial.untraceable.setdefault(self.trial.records[0].module, reason)

    def around_function(self, function: Function, args: Any, run: Callable[[], Any]) -> Any:
        _unobserved(self._enter)(function, args)
        output = run()
        _unobserved(self._leave)(output)
        return output

    def check_late_changes(self) -> None:
        """Marks the model as untraceable if it set a submodule's attribute after its last call."""
        for module in self._names:
            if changed := self._changed(module):
                root = self.trial.records[0].module
                reason = f"it sets {self._names[module]}.{min(changed)} while it runs"
                self.trial.untraceable.setdefault(root, reason)

    def _enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if changed := self._changed(module):
            self._mark_untraceable(f"it sets {self._names[module]}.{min(changed)} while it runs")
        record = self._enter(module, (args, kwargs))
        if record.checkpointed:
            self._check_checkpoint(record)
        if is_layer(module) and not record.inside_layer:
            record.inside_layer = True
            self.trial.layers.append(record)
        if isinstance(module, BATCH_NORMS) and (module.training or module.running_mean is None):
            shape = record.inputs[0].shape
            values = math.prod(shape) / (shape[1] * self.trial.batch.rows)
            self.trial.norm_values = min(self.trial.norm_values, values)

    def _leave_module(self, module: nn.Module, _args: Any, output: Any) -> None:
        while self._stack[-1][0].callee is not module:
            self._stack.pop()  # the model caught an exception
        if changed := self._changed(module):
            self.trial.assigned.setdefault(module, set()).update(changed)
            self._mark_untraceable(f"it sets its attribute {min(changed)!r} while it runs")
        self._leave(output)

    def _enter(self, callee: nn.Module | Function, arguments: Any) -> CallRecord:
        self._check_python_randomness()
        leaves, _ = flatten(arguments, lambda value: id(value) in self._handles)
        leaves = [self._handles.get(id(leaf), leaf) for leaf in leaves]
        caller, _, checkpoints_before = self._stack[-1] if self._stack else (None, None, None)
        checkpoints = _open_checkpoints()
        record = CallRecord(callee, caller, len(self.trial.layers), list(map(_summarize, leaves)))
        if caller is not None:
            record.inside_layer = caller.inside_layer
            record.checkpointed = checkpoints != checkpoints_before
        tensors = [(leaf, _version(leaf)) for leaf in leaves if isinstance(leaf, Tensor)]
        self._stack.append((record, tensors, checkpoints))
        self.trial.records.append(record)
        record.span = (self.trial.log.position,) * 2
        self.trial.log.add(type(callee), [tensor for tensor, _ in tensors])
        return record

    def _leave(self, output: Any) -> None:
        self._check_python_randomness()
        record, tensors, _ = self._stack.pop()
        leaves, record.output_structure = flatten(output)
        record.outputs = list(map(_summarize, leaves))
        record.end_layer = len(self.trial.layers)
        self.trial.log.add(
            record.output_structure, [x for x in leaves if isinstance(x, Tensor) or is_plain(x)]
        )
        record.span = record.span[0], self.trial.log.position
        returned = {_storage(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
        for index, (tensor, version) in enumerate(tensors):
            if _version(tensor) != version:
                record.written.append(index)
            if _storage(tensor) in returned:
                record.aliased.append(index)

    def _check_checkpoint(self, record: CallRecord) -> None:
        reason = "it runs under torch.utils.checkpoint"
        self._mark_untraceable(reason)
        # Several modules under one checkpoint save less memory under one each.
        earlier, self._checkpoint = self._checkpoint, self._stack[-1][2][0]
        if earlier is self._checkpoint and record.caller and record.caller.caller:
            self.trial.untraceable.setdefault(record.caller.module, reason)

    def _mark_untraceable(self, reason: str) -> None:
        if self._stack:
            self.trial.untraceable.setdefault(self._stack[-1][0].module, reason)

    def _changed(self, module: nn.Module) -> set[str]:
        before = self._attributes[module]
        now = self._attributes[module] = _attributes(module)
        return {key for key in {**before, **now} if not _same(before.get(key), now.get(key))}

    def _check_python_randomness(self) -> None:
        before, self._generators = self._generators, _python_generators()
        if before != self._generators:
            self._mark_untraceable("it draws random numbers from Python or NumPy")
            self.trial.random += [record.module for record, _, _ in self._stack[-1:]]


def _unobserved(function: Callable[..., Any]) -> Callable[..., None]:
    """Keeps the observer's own looks at tensors out of what it observes."""

    def run(*args: Any) -> None:
        with torch._C.DisableTorchFunction():
            function(*args)

    return run


def _summarize(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
        return TensorInfo(tuple(leaf.shape), leaf.dtype, leaf.device, leaf.is_contiguous())
    return leaf if is_plain(leaf) else OpaqueObject(type(leaf).__name__)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _attributes(module: nn.Module) -> dict[str, list[Any]]:
    """For each attribute, the objects that it consists of, one level deep."""
    parts: dict[str, list[Any]] = {name: [buffer] for name, buffer in module._buffers.items()}
    for name, value in vars(module).items():
        if type(value) is OrderedDict and not value:  # most are empty tables of hooks
            continue
        if name == "_output_capturing_hooks_installed":
            continue
        if name == "_forward_hooks":
            parts[name] = [hook for hook in value.values() if not collects_outputs(hook)]
        elif isinstance(value, Tensor):
            parts[name] = [value, _version(value)]
        elif isinstance(value, (dict, list, set)) and name != "_buffers":
            parts[name] = list(value.values() if isinstance(value, dict) else value)
        else:
            parts[name] = [value]
    return parts


def _same(first: list[Any] | None, second: list[Any] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(map(operator.is_, first, second)) or all(
        a is b or (is_plain(a) and is_plain(b) and a == b) for a, b in pairs
    )


def _python_generators() -> Any:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1][:2].tolist(), numpy_state[2:]


def _open_checkpoints() -> list[FrameType]:
    """The frames of `torch.utils.checkpoint` on the call stack, innermost first."""
    frame, found = inspect.currentframe(), []
    while frame is not None:
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            found.append(frame)
        frame = frame.f_back
    return found
