"""Capturing a model as a verified graph, and again when the batch or the model has changed."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loftnn.accelerator import autocast_dtype
from loftnn.errors import CaptureError
from loftnn.graph.branches import Site
from loftnn.graph.eager import SizesUnclear, Untraceable, outermost_eager
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.methods import Method, methods_of
from loftnn.graph.outline import ModelOutline
from loftnn.graph.sandbox import StandIns
from loftnn.graph.sizes import shapes_of
from loftnn.graph.state import ModelState, settings_of
from loftnn.graph.steps import StepLog
from loftnn.graph.tracing import trace
from loftnn.graph.trial import Trial, run_trial
from loftnn.graph.verification import verify, verify_dropping
from loftnn.graph.watching import has_hooks
from loftnn.progress_bar import progress
from loftnn.trees import tensors_in

_KEPT_CAPTURES = 32
_CAPTURES_BEFORE_WARNING = 12
_TRIAL_ROWS = (3, 2)


class _Context(NamedTuple):
    form: Hashable  # of the batch
    autocast: torch.dtype | None
    channels_last: bool
    train_modes: tuple[bool, ...]


@dataclass(eq=False)
class Capture:
    """A graph, with the conditions under which it stands for the model."""

    graph: Graph
    outline: ModelOutline
    example: Batch
    dynamic: list[set[int]]  # for each input tensor, its symbolic dimensions
    context: _Context
    settings: dict[nn.Module, Any]  # the attributes that the graph holds as constants
    log: StepLog  # of its trial
    borrowed: bool = False  # it is another mode's graph, and stands only for the example's lengths

    def accepts(self, batch: Batch) -> bool:
        if self.borrowed and batch.row_shapes() != self.example.row_shapes():
            return False
        return self.graph.sizes.accepts(shapes_of(batch.tensors))


class CaptureCache:
    """A cache of one model's graphs: for training, for evaluation, for other shapes and settings.

    The number of rows and the length of tokens are symbolic from the start. Another dimension
    becomes symbolic when its size first changes.
    """

    def __init__(self, state: ModelState, device: torch.device) -> None:
        self.state, self.device = state, device
        self._kept: list[Capture] = []
        self._count = 0
        self._changing_modules: dict[nn.Module, str] = {}
        self._outlines: dict[Hashable, ModelOutline] = {}
        self._failed: tuple[Batch, _Context, CaptureError] | None = None  # the last that did
        self._checks: dict[Site, bool] = {}
        self._opened: set[nn.Module] = set()  # whose methods may be eager by themselves

    def read(
        self, inputs: Any, targets: Any = None, is_list: Callable[[Any], bool] = bool
    ) -> Batch:
        """An example of the inputs. A list is one of samples, unless the model needs all of it."""
        batch = Batch.of_inputs(inputs, None, targets, is_list)
        if batch.has_lists and any(tensor.dim() for tensor in tensors_in(inputs)):
            plain, stand_ins = (
                Batch.of_inputs(inputs, is_list=lambda _: False),
                StandIns(self.state, self.device),
            )
            rows = 2 if batch.rows > 2 else 3
            if not runs(stand_ins, batch, rows) and runs(stand_ins, plain, rows):
                return plain
        return batch

    def outline(self, batch: Batch) -> ModelOutline:
        """The outline for such a batch, found without tracing, for a model that is not cut."""
        key = (self._context(batch), batch.rows == 1, self.state.has_norm and batch.row_shapes())
        if key not in self._outlines:
            if len(self._outlines) >= _KEPT_CAPTURES:
                del self._outlines[next(iter(self._outlines))]
            if capture := self._kept_for(batch):
                self._outlines[key] = capture.outline
            else:
                stand_ins, counts = StandIns(self.state, self.device), _trial_rows(batch)
                trials = [run_trial(stand_ins, batch, rows, brief=True) for rows in counts]
                self._outlines[key] = ModelOutline.of(trials)
        return self._outlines[key]

    def for_batch(self, batch: Batch) -> Capture:
        """A capture that does what the model does on the whole of `batch`, cached if possible."""
        if capture := self._kept_for(batch):
            return capture
        context = self._context(batch)
        if self._failed and self._failed[0] is batch and self._failed[1] == context:
            raise self._failed[2]
        related = [capture for capture in self._kept if capture.context == context]
        for module in self._changed(related[-1]) if related else ():
            if not list(module.children()) and module is not self.state.model:
                self._changing_modules[module] = "its attributes change between steps"
        with progress("Capturing the model"), _without_full_collections():
            try:
                while not (capture := self._capture(batch, context, related)):
                    pass
            except CaptureError as error:
                self._failed = batch, context, CaptureError(str(error))
                raise
        self._kept = [*self._kept[1 - _KEPT_CAPTURES :], capture]
        self._count += 1
        if self._count == _CAPTURES_BEFORE_WARNING:
            warnings.warn(
                f"LoftNN has captured the model {self._count} times, which is slow. Numbers that "
                "change from step to step, as arguments or as attributes of a module, cause "
                "that: make them tensors.",
                stacklevel=2,
            )
        return capture

    def _kept_for(self, batch: Batch) -> Capture | None:
        context = self._context(batch)
        for capture in reversed(self._kept):
            if capture.context == context and capture.accepts(batch) and not self._changed(capture):
                self._kept.remove(capture)
                self._kept.append(capture)
                return capture
        return None

    def _context(self, batch: Batch) -> _Context:
        modes = tuple(self.state.train_modes())
        return _Context(batch.form(), autocast_dtype(self.device), self.state.channels_last, modes)

    def _changed(self, capture: Capture) -> list[nn.Module]:
        return [module for module, was in capture.settings.items() if _settings(module) != was]

    def _capture(self, batch: Batch, context: _Context, related: list[Capture]) -> Capture | None:
        """None tells that another attempt may leave less of the model eager."""
        stand_ins = StandIns(self.state, self.device)
        trial = _checked_trial(stand_ins, batch, _trial_rows(batch)[0])
        if not related and (other := self._of_another_mode(batch, context, trial)):
            outline = ModelOutline.of([trial], other.graph)
            return replace(other, outline=outline, context=context, borrowed=True)
        rows_only = [{0} if batched else set() for batched in batch.batched_tensors]
        dynamic = [dims | _length_dims(t) for dims, t in zip(rows_only, batch.tensors, strict=True)]
        earlier = [c for c in related if c.example.row_shapes() != batch.row_shapes()]
        for capture in earlier:
            for dims, was, old, new in zip(
                dynamic,
                capture.dynamic,
                capture.example.row_shapes(),
                batch.row_shapes(),
                strict=True,
            ):
                dims |= was | {dim for dim, size in enumerate(new) if size != old[dim]}
        try:
            other_sizes = earlier[-1].example if earlier else _shortened(batch)
            graph = self._verified_graph(stand_ins, batch, dynamic, trial, other_sizes)
        except SizesUnclear:
            graph = self._verified_graph(stand_ins, batch, rows_only, trial, batch)
        if graph is None:
            return None
        eager = {inner for module in graph.whole for inner in module.modules()}
        settings = {m: _settings(m) for m in self.state.modules.values() if m not in eager}
        outline = ModelOutline.of([trial], graph)
        return Capture(graph, outline, trial.batch, dynamic, context, settings, trial.log)

    def _of_another_mode(self, batch: Batch, context: _Context, trial: Trial) -> Capture | None:
        """A capture whose graph will do, since the model takes the same steps in both modes."""
        for capture in reversed(self._kept):
            if (
                capture.context._replace(train_modes=context.train_modes) == context
                and not (trial.untraceable or capture.graph.whole)
                and capture.log.steps == trial.log.steps
                and capture.accepts(batch)
                and capture.example.row_shapes() == batch.row_shapes()
                and not self._changed(capture)
                and len(outermost_eager(trial, {})) == 0
            ):
                return capture
        return None

    def _verified_graph(
        self,
        stand_ins: StandIns,
        batch: Batch,
        dynamic: list[set[int]],
        trial: Trial,
        other_sizes: Batch,
    ) -> Graph | None:
        """Traces and verifies, leaving one more module eager after each failure.

        The sizes of what eager calls return are learnt from more trials, one on `other_sizes`.
        """
        model, trials = self.state.model, [trial]
        whole = {**self._changing_modules, **trial.untraceable}
        cause, repeating = None, True
        while not self._open_methods(whole, trial):
            if model in whole:
                raise CaptureError(
                    f"{type(model).__name__}.forward cannot be captured, so the model cannot be "
                    f"cut: {whole[model]}. Move that code into a method or a submodule, which then "
                    "runs whole, or use a plan with one stage."
                ) from cause
            if len(trials) == 1 and outermost_eager(trial, whole):
                trials += [_checked_trial(stand_ins, batch, n) for n in _trial_rows(batch)[1:]]
                if other_sizes.row_shapes() != batch.row_shapes():
                    try:
                        trials.append(run_trial(stand_ins, other_sizes, trial.batch.rows))
                    except Exception:
                        raise SizesUnclear from None
                for later in trials:
                    whole.update(later.untraceable)
                if model in whole:
                    continue
            try:
                traced = trace(stand_ins, batch, dynamic, trials, whole, repeating, self._checks)
                graph = Graph(self.state, traced, trial, whole)
                verify(graph, stand_ins, trial)
                if traced.drops_layers:
                    verify_dropping(graph, stand_ins, trial, traced.drops_layers)
                return graph
            except Untraceable as error:
                if repeating and error.module is None:  # see whether it fails without repeats too
                    repeating = False
                    continue
                failed, cause, repeating = error.module or model, error.__cause__, True
                # Other modules of its class would fail alike, and each would cost an attempt.
                general = failed is not model and not isinstance(failed, (nn.Sequential, Method))
                for module in (*self.state.modules.values(), *self.state.methods):
                    alike = general and type(module) is type(failed) and module is not model
                    if module is failed or alike:
                        whole.setdefault(module, str(error))
        return None

    def _open_methods(self, whole: Collection[nn.Module], trial: Trial) -> bool:
        """Tells apart the methods of each eager module that holds much of the model.

        It gives True if there are new ones, for which a new trial is needed.
        """
        state, count = self.state, len(self.state.methods)
        for record in trial.records:
            module, layers = record.module, record.end_layer - record.first_layer
            if module in whole and module not in self._opened and 4 * layers > len(trial.layers):
                self._opened.add(module)
                for method in methods_of(module):
                    state.methods.append(method)
                    name = f"{state.module_names[module]}.{vars(method)['name']}"
                    state.module_names[method] = name.removeprefix(".")
        return len(state.methods) > count


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """A capture makes many objects, and each full collection would walk all of torch's too."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _trial_rows(batch: Batch) -> Sequence[int]:
    return _TRIAL_ROWS if batch.rows > 1 else (1,)


def runs(stand_ins: StandIns, batch: Batch, rows: int) -> bool:
    """Whether the model takes that many rows of the batch without raising."""
    try:
        run_trial(stand_ins, batch, rows, brief=True)
    except Exception:
        return False
    return True


def _checked_trial(stand_ins: StandIns, batch: Batch, rows: int) -> Trial:
    try:
        return run_trial(stand_ins, batch, rows)
    except Exception as error:
        raise CaptureError(
            f"The model raised {type(error).__name__}: {error}\nThat was in a trial run on "
            f"{rows} rows of the batch. Check that the model takes these inputs; "
            "to be cut, it must also take any number of rows."
        ) from error


def _length_dims(tensor: Tensor) -> set[int]:
    """The dimension that is a length, if the tensor looks like rows of tokens or their mask."""
    whole_numbers = not (tensor.is_floating_point() or tensor.is_complex())
    return {1} if whole_numbers and tensor.dim() == 2 and tensor.shape[1] > 1 else set()


def _shortened(batch: Batch) -> Batch:
    """The batch without the last token of each row."""
    return batch.with_tensors([t[:, :-1] if _length_dims(t) else t for t in batch.tensors])


def _settings(module: nn.Module) -> Any:
    """The hooks, children and attributes of a module that a graph treats as constant."""
    return has_hooks(module), [*module._modules.values()], settings_of(module)
