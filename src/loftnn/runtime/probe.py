"""Running a few rows on stand-in weights, whole or in pieces, and noting what comes out."""

import contextlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from loftnn.accelerator import without_tf32
from loftnn.comm.buffers import merged_buffer
from loftnn.graph import randomness, surroundings
from loftnn.graph.inputs import Batch, is_plain
from loftnn.graph.outline import ModelOutline
from loftnn.graph.quantized import SCALES
from loftnn.graph.samples import is_handle
from loftnn.graph.sandbox import StandIns, substituted
from loftnn.graph.state import ModelState
from loftnn.graph.watching import watch_functions, watch_modules
from loftnn.planning.pieces import spans
from loftnn.runtime import outputs
from loftnn.runtime.loss import Objective, PieceLoss, combine, summarise
from loftnn.runtime.loss_reduction import LossWatcher
from loftnn.runtime.observation import Observation, Watch
from loftnn.runtime.projection import Projection, pattern
from loftnn.runtime.spilling import spilling
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.trees import flatten, map_tensors, tensors_in

# A step scales its gradients after backward, which a backward pass that is not linear would miss.
_PIECES_FACTOR = 4.0


class Ending(Enum):
    """What backward starts from."""

    OUTPUTS = auto()  # a random projection of them
    PIECE_LOSSES = auto()
    GATHERED_LOSS = auto()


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
        watch = Watch(self.dtype if self._widens else None, found, with_sizes, whole is None)
        with (
            StandIns(state, self._device, self.dtype, lively=True).installed(True) as tensors,
            surroundings.restored(state, self._objective.functions),
            surroundings.without_collectives(watch.on_collective),
            watch_functions(watch.around_function),
            torch.autocast(
                self._device.type,
                enabled=torch.is_autocast_enabled(self._device.type) and not self.dtype,
            ),
            spilling(self._device, tensors),
            without_tf32(),
        ):
            for module in self._calm:
                module.training = False
            watch_modules(state.modules.values(), watch.enter, watch.leave)
            try:
                factor = _PIECES_FACTOR if whole else 1.0
                projection = Projection(self._trained(tensors), factor, found.gradients)
                joined, losses = self._forward(counts, ending, whole, as_replicas, watch)
                if not with_sizes:
                    _backward(self._root(ending, joined, losses, watch), projection, watch)
            except Exception as error:
                found.error, found.running = error.with_traceback(None), watch.running
            finally:
                watch.undo_writes()
                joined, losses = None, []
            found.kept_by = watch.keeper()
        self.has_narrowed |= watch.has_narrowed
        return found

    def _forward(
        self,
        counts: Sequence[int],
        ending: Ending,
        whole: Observation | None,
        as_replicas: bool,
        watch: Watch,
    ) -> tuple[Any, list[PieceLoss]]:
        """Gives the joined outputs, and each piece's loss if backward is to start from those."""
        state, inputs, found = self._state, self.batch.inputs, watch.found
        has_scalars = whole and any(not x.dim() for x in tensors_in(whole.outputs))
        before = {name: state[name].clone() for name in self._buffers}
        parts, watchers, losses, changes = [], [], [], []
        for rows in spans(counts):
            piece = self._widened(inputs.piece(rows, self._device))
            watchers.append(watcher := LossWatcher(len(rows), inputs.rows))
            watcher.add_constants(piece)
            own = {name: state[name].clone() for name in self._buffers if as_replicas}
            with substituted(state, own) if as_replicas else contextlib.nullcontext():
                randomness.reseed(0, self._device)
                watch.begin_forward([*tensors_in(piece.nest()), *state.weights()])
                with watch, watcher if has_scalars else contextlib.nullcontext():
                    parts.append(piece.call_model(state.model))
                found.has_odd_loss |= any(watcher.of(x).doubt for x in tensors_in(parts[-1]))
                if ending is Ending.PIECE_LOSSES:
                    losses.append(self._piece_loss(parts[-1], rows, watch, watcher))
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
        return joined, losses

    def _piece_loss(self, nest: Any, rows: range, watch: Watch, watcher: LossWatcher) -> PieceLoss:
        targets, work = self._targets(rows), Work(Purpose.TRAINING, self.batch, 0)
        watch.begin_loss(nest)
        with watch:
            loss = self._objective.of_piece(nest, targets, work, watcher)
        if loss.error:
            raise loss.error
        watch.found.doubt = watch.found.doubt or loss.doubt
        return loss

    def _root(self, ending: Ending, joined: Any, losses: list[PieceLoss], watch: Watch) -> Tensor:
        """The number that backward starts from."""
        zero = torch.zeros((), device=self._device)
        if ending is Ending.OUTPUTS:
            roots = [x.flatten() for x in tensors_in(joined) if x.requires_grad and not x.is_sparse]
            return sum(((x * pattern(len(x), n, x)).real.sum() for n, x in enumerate(roots)), zero)
        if ending is Ending.PIECE_LOSSES:
            factor = combine(summarise(losses))[1]
            root = sum((x.value.sum() * x.scale * factor for x in losses if x.scale), zero)
        else:
            targets = self._targets(range(self.batch.inputs.rows)).nest()
            watch.begin_loss(joined)
            with watch:
                root = self._objective.of_batch(joined, targets).sum()
        watch.found.loss = root.detach()
        return root

    def _targets(self, rows: range) -> Batch:
        assert self.batch.targets is not None
        return self._widened(self.batch.targets.piece(rows, self._device))

    def _trained(self, tensors: dict[str, Tensor]) -> dict[Tensor, str]:
        """The weights whose gradients count, and their names. Small frozen ones may thaw."""
        names = {}
        for name in self._state.parameters:
            weight = tensors[name]
            if weight.requires_grad or (
                weight.dim() == 1 and weight.is_floating_point() and SCALES not in name
            ):
                names[weight.requires_grad_()] = name
        return names

    def _widened(self, batch: Batch) -> Batch:
        def widen(tensor: Tensor) -> Tensor:
            if not (self.dtype and tensor.is_floating_point()) or is_handle(tensor):
                return tensor
            return tensor.detach().to(self.dtype).requires_grad_(tensor.requires_grad)

        return batch.with_tensors(list(map(widen, batch.tensors)))


def _backward(root: Tensor, projection: Projection, watch: Watch) -> None:
    if root.requires_grad and (weights := projection.names):
        projection.follow_uses(root)
        watch.begin_backward()
        seed = torch.full_like(root, projection.factor)
        start, *ends = map(torch.autograd.graph.get_gradient_edge, (root, *weights))
        # Given edges, torch keeps the mode for what is computed again. Patches are by thread.
        with torch.autograd.set_multithreading_enabled(False), watch:
            torch.autograd.backward([start], [seed], inputs=ends)


def _bare(nest: Any) -> Any:
    """The outputs without their history, and without objects that may hold on to it."""
    leaves, structure = flatten(map_tensors(lambda x: x.detach().clone(), nest))
    return structure.build(x if isinstance(x, Tensor) or is_plain(x) else None for x in leaves)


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
