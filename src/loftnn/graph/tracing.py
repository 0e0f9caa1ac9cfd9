"""One attempt to export a model, with markers between its layers and for its eager calls."""

import builtins
import contextlib
import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loftnn.graph.branches import Branches, Site, is_check
from loftnn.graph.eager import (
    EagerCall,
    SizesUnclear,
    Untraceable,
    describe_call,
    outermost_eager,
    output_shapes,
    with_traced_inputs,
)
from loftnn.graph.inputs import Batch, is_plain
from loftnn.graph.neutral import LoadedCoins, name_of
from loftnn.graph.repeats import Repeat, Repeater, Template, alike_calls
from loftnn.graph.samples import are_numbers, is_handle, unwrapped
from loftnn.graph.sandbox import StandIns, substituted
from loftnn.graph.state import ModelState
from loftnn.graph.trial import TensorInfo, Trial, without_saving
from loftnn.graph.watching import (
    Function,
    drop_hooks,
    is_layer,
    watch_functions,
    watch_modules,
)
from loftnn.trees import Structure, flatten

torch.library.define("loftnn::layer", "(int number) -> ()")
torch.library.impl("loftnn::layer", "CompositeExplicitAutograd", lambda number: None)
torch.library.define(
    "loftnn::eager", "(int number, Tensor[] tensors, SymInt[] sizes, Tensor[] likes) -> Tensor[]"
)
torch.library.impl("loftnn::eager", "Autograd", torch.library.fallthrough_kernel)
torch.library.register_fake("loftnn::layer", lambda number: None)
torch.library.register_fake(
    "loftnn::eager", lambda number, tensors, sizes, likes: list(map(torch.empty_like, likes))
)
LAYER_MARK = torch.fx.has_side_effect(torch.ops.loftnn.layer.default)
EAGER_CALL = torch.fx.has_side_effect(torch.ops.loftnn.eager.default)


@dataclass
class TracedModel:
    """An export's result. Its `program` takes the tensors in `state_names`, then the inputs.

    Parameters are its constants, which `parameters` names by their `id`. So one that only a repeat
    uses costs the export nothing.
    """

    program: Any = None
    state_names: list[str] = field(default_factory=list)
    parameters: dict[int, str] = field(default_factory=dict)
    marks: list[Template | Repeat] = field(default_factory=list)
    layers: list[nn.Module] = field(default_factory=list)
    eager_calls: list[EagerCall] = field(default_factory=list)
    drops_layers: nn.Module | None = None  # the module that has LayerDrop
    output_structure: Structure = field(default_factory=Structure)
    output_leaves: list[Any] = field(default_factory=list)  # the type Tensor where it is computed


def trace(
    stand_ins: StandIns,
    batch: Batch,
    dynamic: Sequence[set[int]],
    trials: Sequence[Trial],
    whole: dict[nn.Module, str],
    repeating: bool,
    checks: dict[Site, bool],
) -> TracedModel:
    """Exports the model, leaving the modules in `whole` eager and the sizes in `dynamic` symbolic.

    With `repeating`, it traces only one of the blocks that are alike. On a failure it raises
    `Untraceable` with the innermost module that is at fault, or with none if a repeat may be.
    `checks` has the answers at the model's checks of values, and gets those that the trace meets.
    """
    tracer = _Tracer(stand_ins.state, batch, trials, whole, repeating, Branches(checks))

    real = {id(stand_ins.state[name]): name for name in stand_ins.state.parameters}

    class Flat(nn.Module):  # It has no parameters, so that export cannot untie or rename any.
        def forward(self, state: list[Tensor], inputs: list[Tensor]) -> list[Any]:
            return tracer.run({**parameters, **dict(zip(others, state, strict=True))}, inputs)

    with stand_ins.installed() as tensors, _quiet():
        others = {n: t.detach().requires_grad_(t.requires_grad) for n, t in tensors.items()}
        parameters = {name: others.pop(name) for name in stand_ins.state.parameters}
        state, tracer.trace.state_names = list(others.values()), list(others)
        tracer.trace.parameters = real | {id(tensor): name for name, tensor in parameters.items()}
        inputs = [torch.empty_like(tensor, device=stand_ins.device) for tensor in batch.tensors]
        sizes = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in dynamic]
        try:
            tracer.trace.program = torch.export.export(
                Flat(), (state, inputs), dynamic_shapes=([None] * len(state), sizes), strict=False
            )
        except SizesUnclear:
            if any(dims - {0} for dims in dynamic):
                raise
            reason = "the size of what an eager call returns does not follow from its inputs"
            raise Untraceable(reason, tracer.running) from None
        except Untraceable as error:
            raise Untraceable(str(error), tracer.running) from None
        except Exception as error:
            failure = Untraceable(_explain(error), tracer.running)
            failure.__cause__ = error
        else:
            return tracer.trace
    site = tracer.branches.unanswered
    if site is None or len(answers := trials[0].answers.get(site, set())) != 1:
        raise failure
    with stand_ins.installed(), without_saving(), LoadedCoins():
        few = batch.resized(trials[0].batch.rows, stand_ins.device)
        if not is_check(site, lambda: few.call_model(stand_ins.state.model)):
            raise failure
    checks[site] = min(answers)
    return trace(stand_ins, batch, dynamic, trials, whole, repeating, checks)


class _Unreadable:
    """Replaces an attribute that an eager module sets, so that traced code cannot use it."""

    def __bool__(self) -> bool:
        raise Untraceable("it reads an attribute that one of its submodules sets while it runs")


class _Lists(TorchFunctionMode):
    """Lets traced code turn a list of numbers into a tensor, and do nothing else with a list."""

    def __init__(self, batch: Batch, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        pairs = zip(inputs, batch.tensors, strict=True)
        self._items = {id(given): unwrapped(real) for given, real in pairs if is_handle(real)}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in ("get", "dim", "eager") or not any(id(value) in self._items for value in args):
            return func(*args, **kwargs)
        if name in ("tensor", "as_tensor") and are_numbers(self._items[id(args[0])]):
            usual = torch.get_default_dtype() if args[0].is_floating_point() else args[0].dtype
            return args[0].to(kwargs.get("device"), kwargs.get("dtype") or usual, copy=True)
        raise Untraceable(f"it reads a list of samples at {Site.here()}")


class _Tracer:
    """Runs the model under `torch.export`, inserting the markers for layers and eager calls."""

    def __init__(
        self,
        state: ModelState,
        batch: Batch,
        trials: Sequence[Trial],
        whole: dict[nn.Module, str],
        repeating: bool,
        branches: Branches,
    ) -> None:
        self.trace, self.branches = TracedModel(), branches
        kinds = alike_calls(state, trials[0], whole) if repeating else {}
        self._repeater = Repeater(state, kinds, self.trace.layers)
        self.trace.marks = self._repeater.marks
        self._state, self._batch, self._trials, self._whole = state, batch, trials, whole
        self._eager_records = [outermost_eager(trial, whole) for trial in trials]
        self._stack: list[nn.Module] = []
        self._inputs: list[Tensor] = []

    @property
    def running(self) -> nn.Module | None:
        """The module to blame for a failure."""
        if self._repeater.has_repeated:
            return None
        return self._stack[-1] if self._stack else self._state.model

    def run(self, tensors: dict[str, Tensor], inputs: list[Tensor]) -> list[Any]:
        state, self._inputs = self._state, inputs
        with (
            substituted(state, tensors),
            watch_functions(lambda function, args, _: self._eager(function, args, {})),
            _symbolic_len(state),
            self.branches,
            _Lists(self._batch, inputs) if self._batch.has_lists else contextlib.nullcontext(),
        ):
            for module in self._whole:
                self._make_eager(module)
            self._repeater.install()
            modules = [*state.modules.values(), *state.methods]
            if self._trials[0].answers:  # else there is no LayerDrop
                watch_modules(modules, self.branches.enter, self.branches.leave)
            watch_modules([m for m in modules if m not in self._whole], self._enter, self._leave)
            output = self._batch.with_tensors(inputs).call_model(state.model)
        self.trace.drops_layers = self.branches.drops_layers
        leaves, self.trace.output_structure = flatten(output)
        computed = []
        for leaf in leaves:
            if isinstance(leaf, (Tensor, torch.SymInt, torch.SymFloat)):
                computed.append(leaf)
                self.trace.output_leaves.append(Tensor)
            elif is_plain(leaf) or is_cache(leaf):
                self.trace.output_leaves.append(leaf if is_plain(leaf) else None)
            else:
                raise Untraceable(
                    f"it returns a {type(leaf).__name__}, and only tensors and constants in "
                    "tuples, lists, dicts and dataclasses can leave a stage"
                )
        return computed

    def _make_eager(self, module: nn.Module) -> None:
        drop_hooks(module)
        vars(module)["forward"] = lambda *args, **kwargs: self._eager(module, args, kwargs)
        for inner in module.modules():
            for name in self._trials[0].assigned.get(inner, ()):
                vars(inner)[name] = _Unreadable()

    def _enter(self, module: nn.Module, _args: Any, _kwargs: Any) -> None:
        self._check_rows()
        if is_layer(module) and not any(map(is_layer, self._stack)):
            self._mark_layers([module])
        self._stack.append(module)

    def _leave(self, module: nn.Module, _args: Any, _output: Any) -> None:
        self._check_rows()
        while self._stack.pop() is not module:
            pass  # the model caught an exception

    def _mark_layers(self, layers: list[nn.Module]) -> None:
        if layers:
            LAYER_MARK(len(self.trace.layers))
            self.trace.layers += layers

    def _check_rows(self) -> None:
        rows: Any = self._inputs[self._batch.batched_tensors.index(True)].shape[0]
        if isinstance(rows, torch.SymInt) and rows.node.expr.is_number:
            guards = getattr(rows.node.shape_env, "guards", ())
            where = f" at {guards[-1].sloc.framework_loc}" if guards else ""
            raise Untraceable(f"it turns the batch size into a Python number{where}")

    def _eager(self, callee: nn.Module | Function, args: Any, kwargs: Any) -> Any:
        self._check_rows()
        number = len(self.trace.eager_calls)
        name = repr(self._state.module_names.get(callee) or callee.__name__)  # type: ignore
        records = [found[number] for found in self._eager_records if number < len(found)]
        if len(records) < len(self._trials) or any(r.callee is not callee for r in records):
            raise Untraceable(f"it does not call {name} in the same way on every batch")
        records = [with_traced_inputs(record, flatten((args, kwargs))[0]) for record in records]
        call, tensors, sizes = describe_call(name, records[0], args, kwargs)
        seen = [
            [*trial.batch.tensors, *(x for x in record.inputs if isinstance(x, TensorInfo))]
            for trial, record in zip(self._trials, records, strict=True)
        ]
        shapes = output_shapes(records, [*self._inputs, *tensors], seen)
        outputs = [entry for entry in records[0].outputs if isinstance(entry, TensorInfo)]
        likes = [
            torch.empty(shape, dtype=entry.dtype, device=entry.device)
            for shape, entry in zip(shapes, outputs, strict=True)
        ]
        if not likes:
            raise Untraceable(f"{name} must run eagerly, and returns no tensor")
        layers = self._trials[0].layers[records[0].first_layer : records[0].end_layer]
        self._mark_layers([record.module for record in layers])
        self.trace.eager_calls.append(call)
        results = iter(EAGER_CALL(number, tensors, sizes, likes))
        return records[0].output_structure.build(
            next(results) if isinstance(x, TensorInfo) else x for x in records[0].outputs
        )


def is_cache(value: Any) -> bool:
    """Whether a value is a Hugging Face key-value cache, which a graph returns as None.

    Those models return one unless told not to. Training has no use for it, and it would have to
    leave every stage.
    """
    cache_utils = sys.modules.get("transformers.cache_utils")
    return cache_utils is not None and isinstance(value, cache_utils.Cache)


@contextlib.contextmanager
def _symbolic_len(state: ModelState) -> Iterator[None]:
    """Gives the model's source files a `len` that keeps a tensor's length symbolic.

    Python's own must return an int, which would fix the batch size.
    """

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.dim() else builtins.len(value)

    sources = {
        sys.modules.get(inspect.unwrap(type(module).forward).__module__)
        for module in state.modules.values()
    }
    with contextlib.ExitStack() as stack:
        for source in sources:
            if source and not source.__name__.startswith("torch.") and "len" not in vars(source):
                stack.enter_context(patch.object(source, "len", length, create=True))
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences torch, which would print the graph for each failed attempt. Those are normal."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stderr(None),
            contextlib.redirect_stdout(None),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _explain(error: Exception) -> str:
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((*libraries, "<"))
        and Path(frame.filename).name != "contextlib.py"
    ]
    what = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__:
        what = "Python code depends on a tensor's values"
    if not frames:
        return what
    return f"{what}, at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)"
