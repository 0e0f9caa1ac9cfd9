"""Running a few rows on stand-in weights, whole or in pieces, and noting what comes out."""

import contextlib
import gc
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakIdKeyDictionary

from loftnn.accelerator import is_gpu
from loftnn.comm.buffers import merged_buffer
from loftnn.graph import randomness, surroundings
from loftnn.graph.capture import ModelOutline
from loftnn.graph.inputs import Batch, is_plain
from loftnn.graph.neutral import Neutral, name_of, writes_in_place
from loftnn.graph.quantized import SCALES
from loftnn.graph.samples import is_handle
from loftnn.graph.sandbox import StandIns, substituted
from loftnn.graph.state import ModelState
from loftnn.graph.watching import watch_functions, watch_modules
from loftnn.planning.pieces import spans
from loftnn.runtime import outputs
from loftnn.runtime.loss import Objective, PieceLoss, combine, summarise
from loftnn.runtime.loss_reduction import LossWatcher
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.trees import flatten, map_tensors, tensors_in
from loftnn.worker_utils import free_memory

_KEPT_BYTES = 32 << 20  # of activations; the rest waits for backward in a file
_DIRECTIONS = 4  # onto which a gradient is projected
# A step scales its gradients after backward, which a backward pass that is not linear would miss.
_PIECES_FACTOR = 4.0


class Ending(Enum):
    """What backward starts from."""

    OUTPUTS = auto()  # a random projection of them
    PIECE_LOSSES = auto()
    GATHERED_LOSS = auto()


@dataclass
class Observation:
    """What one run has given. `error` is what it has raised, in the module `running`."""

    outputs: Any = None
    loss: Tensor | None = None
    gradients: dict[str, Tensor] = field(default_factory=dict)  # each one's projection
    buffers: dict[str, Tensor] = field(default_factory=dict)  # those that have changed
    # What each piece's modules take and give: from the culprit and the event, to sums of squares.
    sizes: list[dict[tuple[nn.Module, Any], list[float]]] = field(default_factory=list)
    functions: dict[str, nn.Module] = field(default_factory=dict)  # custom ones, with their caller
    kept_by: nn.Module | None = None  # a module whose tensor outlives the forward pass
    read_aside: nn.Module | None = None  # one of whose tensors the loss reads, other than an output
    has_odd_loss: bool = False  # an output is a number that is no plain mean or sum
    reads_parameters: bool = False  # the loss does, those of the model
    has_parameters: bool = False  # the loss has trainable ones of its own
    collective: tuple[str, nn.Module] | None = None
    doubt: Doubt | None = None  # about the loss of a piece
    error: Exception | None = None
    running: nn.Module | None = None


class Probe:
    """Runs `inputs` on stand-ins in `dtype`, or else in the model's own. It leaves no trace.

    The modules in `calm` run in eval mode.
    """

    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        batch: GlobalBatch,
        objective: Objective,
        dtype: torch.dtype | None,
        calm: Sequence[nn.Module] = (),
    ) -> None:
        self._state, self._device, self.batch, self._objective = state, device, batch, objective
        self.dtype, self._calm, self.has_narrowed = dtype, calm, False
        given = (*state.weights(), *tensors_in(batch.inputs.nest()))
        self._widens = {x.dtype for x in given if x.is_floating_point()} | {dtype} != {
            torch.float32
        }
        norms = (module for module in state.modules.values() if isinstance(module, _NormBase))
        statistics = {name for module in norms for name in state.within(module)}
        self._buffers = [name for name in state.buffers if name not in statistics]

    def run(
        self,
        counts: Sequence[int],
        ending: Ending,
        whole: Observation | None = None,
        as_replicas: bool = False,
        with_sizes: bool = False,
    ) -> Observation:
        """Runs pieces of those numbers of rows, one after another or `as_replicas`.

        To join several, it needs what the `whole` gave.
        """
        found, state = Observation(), self._state
        watch = _Watch(self.dtype if self._widens else None, found, with_sizes, whole is None)
        with (
            StandIns(state, self._device, self.dtype, lively=True).installed(True) as tensors,
            surroundings.restored(state, self._objective.functions),
            surroundings.without_collectives(watch.on_collective),
            watch_functions(watch.around_function),
            torch.autocast(
                self._device.type,
                enabled=torch.is_autocast_enabled(self._device.type) and not self.dtype,
            ),
            _spilling(self._device, tensors),
        ):
            for module in self._calm:
                module.training = False
            watch_modules(state.modules.values(), watch.enter, watch.leave)
            try:
                self._run(counts, ending, whole, as_replicas, watch, tensors)
            except Exception as error:
                found.error, found.running = error.with_traceback(None), watch.running
            finally:
                watch.undo_writes()
            found.kept_by, self.has_narrowed = (
                watch.keeper(),
                self.has_narrowed or watch.has_narrowed,
            )
        return found

    def _run(
        self,
        counts: Sequence[int],
        ending: Ending,
        whole: Observation | None,
        as_replicas: bool,
        watch: "_Watch",
        tensors: dict[str, Tensor],
    ) -> None:
        state, (inputs, targets), found = (
            self._state,
            (self.batch.inputs, self.batch.targets),
            watch.found,
        )
        before = {name: state[name].clone() for name in self._buffers}
        trained = self._watch_gradients(tensors, found, _PIECES_FACTOR if whole else 1.0)
        work = Work(Purpose.TRAINING, self.batch, 0)
        parts, watchers, losses, changes = [], [], list[PieceLoss](), []
        for rows in spans(counts):
            piece = self._widened(inputs.piece(rows, self._device))
            watcher = LossWatcher(len(rows), inputs.rows)
            watcher.add_constants(piece)
            own = {name: state[name].clone() for name in self._buffers if as_replicas}
            with substituted(state, own) if as_replicas else contextlib.nullcontext():
                randomness.reseed(0, self._device)
                watch.begin_forward(
                    [*tensors_in(piece.nest()), *map(tensors.get, state.parameters)]
                )
                has_scalars = whole and any(not x.dim() for x in tensors_in(whole.outputs))
                with watch, watcher if has_scalars else contextlib.nullcontext():
                    parts.append(piece.call_model(state.model))
                watchers.append(watcher)
                found.has_odd_loss |= any(watcher.of(x).doubt for x in tensors_in(parts[-1]))
                if ending is Ending.PIECE_LOSSES and targets:
                    watch.begin_loss(parts[-1])
                    own_targets = self._widened(targets.piece(rows, self._device))
                    with watch:
                        losses.append(
                            self._objective.of_piece(parts[-1], own_targets, work, watcher)
                        )
                    if losses[-1].error:
                        raise losses[-1].error
                    found.doubt = found.doubt or losses[-1].doubt
                changes.append({name: state[name].detach().clone() for name in self._buffers})
        found.buffers = _merged(before, changes if as_replicas else changes[-1:], counts)
        joined = parts[0]
        if whole:
            outline = ModelOutline.of_outputs(parts[0], whole.outputs)
            structure = outline.output_structure
            leaves = [structure.leaves_of(part) or [] for part in parts]
            weights = [w.weights_of(own) for w, own in zip(watchers, leaves, strict=True)]
            joined = structure.build(outputs.join_leaves(leaves, outline.output_row_dims, weights))
        found.outputs = _bare(joined)
        if watch.with_sizes:
            return
        if ending is Ending.OUTPUTS or not targets:
            roots = [x for x in tensors_in(joined) if x.requires_grad and not x.is_sparse]
            root = sum(
                (x.flatten() * _pattern(x.numel(), n, x)).real.sum() for n, x in enumerate(roots)
            )
        elif ending is Ending.PIECE_LOSSES:
            factor = combine(summarise(losses))[1]
            root = sum(loss.value.sum() * loss.scale * factor for loss in losses if loss.scale)
        else:
            watch.begin_loss(joined)
            whole_targets = self._widened(targets.piece(range(targets.rows), self._device)).nest()
            with watch:
                root = self._objective.of_batch(joined, whole_targets).sum()
        if isinstance(root, Tensor):
            found.loss = root.detach() if ending is not Ending.OUTPUTS else None
            if root.requires_grad and trained:
                watch.begin_backward()
                seed = torch.full_like(root, _PIECES_FACTOR if whole else 1.0)
                edges = list(map(torch.autograd.graph.get_gradient_edge, (root, *trained)))
                with watch:  # given edges, torch keeps the mode for what is computed again
                    torch.autograd.backward(edges[:1], [seed], inputs=edges[1:])

    def _watch_gradients(
        self, tensors: dict[str, Tensor], found: Observation, factor: float
    ) -> list[Tensor]:
        """Has each gradient projected and freed. Small frozen weights count too: they may thaw."""
        names = {}
        for name in self._state.parameters:
            weight = tensors[name]
            if weight.requires_grad or (
                weight.dim() == 1 and weight.is_floating_point() and SCALES not in name
            ):
                names[weight.requires_grad_()] = name

        def project(weight: Tensor) -> None:
            with torch._C.DisableTorchFunction():
                assert weight.grad is not None
                gradient, weight.grad = weight.grad.to_dense(), None
                rows = gradient.reshape(len(gradient) if gradient.dim() else 1, -1)
                rows = rows @ _pattern(rows.shape[1], 0, rows)
                directions = _pattern(_DIRECTIONS * len(rows), 1, rows).view(_DIRECTIONS, -1)
                earlier = found.gradients.get(names[weight], 0)
                found.gradients[names[weight]] = earlier + directions @ rows / factor

        for weight in filter(torch.numel, names):
            weight.register_post_accumulate_grad_hook(project)
        return list(names)

    def _widened(self, batch: Batch) -> Batch:
        def widen(tensor: Tensor) -> Tensor:
            if not (self.dtype and tensor.is_floating_point()) or is_handle(tensor):
                return tensor
            return tensor.detach().to(self.dtype).requires_grad_(tensor.requires_grad)

        return batch.with_tensors(list(map(widen, batch.tensors)))


class _Watch(Neutral):
    """Notes which module makes each tensor that follows from the inputs or from the weights.

    It does that only if it `follows` them, which takes time.
    """

    def __init__(
        self, dtype: torch.dtype | None, found: Observation, with_sizes: bool, follows: bool
    ) -> None:
        super().__init__(dtype)
        self._follows = follows
        self.found, self.with_sizes = found, with_sizes
        self._stack: list[nn.Module] = []
        self._makers = WeakIdKeyDictionary()  # None for the inputs and the weights themselves
        self._outputs: set[int] | None = None  # while the loss runs
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._calls, self._in_backward = Counter[nn.Module](), False

    @property
    def running(self) -> nn.Module | None:
        return self._stack[-1] if self._stack else None

    def begin_forward(self, sources: Sequence[Any]) -> None:
        self._makers.update(dict.fromkeys(sources))
        self._outputs = None
        self._calls.clear()
        self.found.sizes.append({})

    def begin_loss(self, nest: Any) -> None:
        self._outputs = set(map(id, tensors_in(nest)))

    def begin_backward(self) -> None:
        self._in_backward = True

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._in_backward or not (self._follows or self._outputs is not None):
            return super().__torch_function__(func, types, args, kwargs)
        given = [x for x in tensors_in((args, kwargs)) if x in self._makers]
        if self._outputs is not None:
            self._note_reads(func, args, given)
        result = super().__torch_function__(func, types, args, kwargs)
        if given and self._outputs is None:
            for tensor in tensors_in(args[0] if name_of(func) == "setitem" else result):
                self._makers.setdefault(tensor, self.running)
        return result

    def _note_reads(self, func: Any, args: Sequence[Any], given: list[Tensor]) -> None:
        own = (x for x in args if isinstance(x, nn.Parameter) and x not in self._makers)
        self.found.has_parameters |= any(parameter.requires_grad for parameter in own)
        for tensor in given if name_of(func) != "get" else ():
            if isinstance(tensor, nn.Parameter):
                self.found.reads_parameters = True
            elif id(tensor) not in (self._outputs or ()) or func is torch.autograd.grad:
                self.found.read_aside = self.found.read_aside or self._makers[tensor]
        if writes_in_place(func) and isinstance(args[0], Tensor) and not args[0].requires_grad:
            self._overwritten.append((args[0], args[0].clone()))

    def undo_writes(self) -> None:
        """Puts back what the loss has written to, such as a bank of earlier samples."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.data.copy_(before)

    def keeper(self) -> nn.Module | None:
        """A module that has made a tensor which is still alive."""
        if any(maker is not None for maker in self._makers.values()):
            gc.collect(1)
        return next((maker for maker in self._makers.values() if maker is not None), None)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls[module] += 1
        self._note_size(self.running or module, (module, self._calls[module], "in"), (args, kwargs))
        self._stack.append(module)

    def leave(self, module: nn.Module, _args: Any, output: Any) -> None:
        self._note_size(module, (module, self._calls[module], "out"), output)
        while self._stack and self._stack.pop() is not module:
            pass  # the model caught an exception

    def _note_size(self, culprit: nn.Module, event: Any, nest: Any) -> None:
        if self.with_sizes:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                floats = (x for x in tensors_in(nest) if x.is_floating_point() and x.dim())
                sizes = [x.double().clamp(-1e6, 1e6).square().sum().item() for x in floats]
            self.found.sizes[-1][culprit, event] = sizes

    def around_function(self, function: Any, _args: Any, run: Any) -> Any:
        if self.running is not None:
            self.found.functions[function.__name__] = self.running
        return run()

    def on_collective(self, name: str) -> None:
        if self.running is not None:
            self.found.collective = self.found.collective or (name, self.running)


def _bare(nest: Any) -> Any:
    """The outputs without their history, and without objects that may hold on to it."""
    leaves, structure = flatten(map_tensors(lambda x: x.detach().clone(), nest))
    return structure.build(x if isinstance(x, Tensor) or is_plain(x) else None for x in leaves)


def _pattern(size: int, seed: int, like: Tensor) -> Tensor:
    values = torch.randn(
        min(size, 8191) or 1, generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return values.to(like).repeat(-(-size // len(values)))[:size]


def _merged(
    before: dict[str, Tensor], changes: Sequence[dict[str, Tensor]], counts: Sequence[int]
) -> dict[str, Tensor]:
    """The buffers that have changed, merged as those of replicas are."""
    merged = {}
    for name, was in before.items():
        values = [found[name] for found in changes]
        if not all(torch.equal(value, was) for value in values):
            merged[name] = merged_buffer(list(zip(counts, values, strict=False)), values[0])
    return merged


@contextlib.contextmanager
def _spilling(device: torch.device, weights: dict[str, Tensor]) -> Iterator[None]:
    """Keeps most of what autograd saves in a file, so that a run needs little memory."""
    room = free_memory(device) // 4 if is_gpu(device) else _KEPT_BYTES
    pools = {x.untyped_storage().data_ptr() for x in weights.values() if not x.is_sparse}

    def pack(tensor: Tensor) -> Any:
        nonlocal room
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() in pools:
                return tensor.detach()
            if (room := room - tensor.nbytes) > 0 or tensor.nbytes < 4096:
                return tensor.detach()
            start = file.seek(0, 2)
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            return start, torch.empty_like(tensor, device="meta"), tensor.device

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        start, form, where = saved
        with torch._C.DisableTorchFunction():
            data = torch.empty(form.nbytes, dtype=torch.uint8, device="cpu")
            file.seek(start)
            file.readinto(data.numpy().data)
            return torch.empty_like(form, device=where).copy_(
                data.view(form.dtype).view(form.shape)
            )

    with tempfile.TemporaryFile() as file, torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
