"""A loss that couples samples: it is computed once, on the outputs of all pieces.

Each piece then gets its part of the gradient, and runs backward from there (Gao et al., Scaling
Deep Contrastive Learning Batch Size under Memory Limited Setup, 2021).
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.consistency import alike
from loftnn.errors import InexactWarning
from loftnn.graph.inputs import Batch
from loftnn.graph.outline import ModelOutline
from loftnn.graph.samples import concatenated, handle_for, is_sequence, rows_of, unwrapped
from loftnn.planning.pieces import shared_rows
from loftnn.runtime import outputs
from loftnn.runtime.loss import Objective
from loftnn.runtime.loss_reduction import LossWatcher
from loftnn.runtime.work import GlobalBatch
from loftnn.trees import map_tensors, tensors_in


class _Held(NamedTuple):
    """What a piece has left for the loss. It can travel as a nest."""

    place: int  # of its batch in the step
    start: int
    stop: int
    leaves: list[Any]
    weights: outputs.Weights
    targets: list[Any] | None  # with local data
    owners: list[list[int]]  # each rank that has brought some of the rows, with their range


class GatheredLoss:
    """The loss of one step's `batches`, on the ranks of the last stage."""

    def __init__(
        self, objective: Objective, batches: Sequence[GlobalBatch], outline: ModelOutline
    ) -> None:
        self._objective, self._batches, self._outline = objective, batches, outline
        self._form: Any = outline.output_structure, outline.output_row_dims  # as last seen
        self._held: list[_Held] = []
        self._gradients: dict[tuple[int, int], list[Tensor | None]] = {}
        self.is_computed = False
        self.joined: Any = None  # the whole batch's outputs, where the loss was computed

    def add(
        self,
        place: int,
        rows: range,
        nest: Any,
        watcher: LossWatcher,
        targets: Batch,
        owners: dict[int, range],
    ) -> None:
        """Keeps a piece's outputs. With local data, `owners` has the rows of each rank."""
        if not self.is_computed:
            leaves = self._leaves(nest)
            own = list(map(unwrapped, targets.tensors)) if owners else None
            spans = [[rank, found.start, found.stop] for rank, found in owners.items()]
            kept, weights = map_tensors(Tensor.detach, leaves), watcher.weights_of(leaves)
            self._held.append(_Held(place, rows.start, rows.stop, kept, weights, own, spans))

    def compute(
        self, call: Call, ranks: Sequence[int], backward: bool, on_leaf: Callable[[Tensor], None]
    ) -> Tensor | None:
        """All `ranks` call this once. The first gets the loss, and each its gradients."""
        (lead, *others), own, self._held = ranks, self._held, []
        self.is_computed = True
        if call.rank != lead:
            outputs.send_nest(call, lead, "outputs for the loss", own)
            if backward:
                self._gradients = outputs.receive_nest(call, lead, "gradients of the outputs")
            return None
        by_rank = {lead: own}
        for peer in others:
            found = outputs.receive_nest(call, peer, "outputs for the loss")
            by_rank[peer] = [_Held(*piece) for piece in found]
        pieces = [piece for found in by_rank.values() for piece in found]
        for tensor in tensors_in([piece.leaves for piece in pieces]):
            tensor.requires_grad_(backward and (tensor.is_floating_point() or tensor.is_complex()))
        with torch.set_grad_enabled(backward):
            loss = self._loss(pieces, call.device, on_leaf)
        if backward:
            with torch.autocast(call.device.type, enabled=False):
                loss.backward()
            for rank, found in by_rank.items():
                gradients = {p[:2]: [x.grad for x in tensors_in(p.leaves)] for p in found}
                if rank == lead:
                    self._gradients = gradients
                else:
                    outputs.send_nest(call, rank, "gradients of the outputs", gradients)
        return loss.detach()

    def roots(self, place: int, rows: range, nest: Any) -> list[tuple[Tensor, Tensor]]:
        """The outputs from which a piece runs backward, each with its gradient."""
        gradients = self._gradients.pop((place, rows.start))
        pairs = zip(tensors_in(self._leaves(nest)), gradients, strict=True)
        return [(x, gradient) for x, gradient in pairs if x.requires_grad and gradient is not None]

    def _leaves(self, nest: Any) -> list[Any]:
        structure, dims = self._form = outputs.form_of(nest, self._outline)
        leaves: list[Any] = outputs.part_of(
            structure.leaves_of(nest) or [], dims, range(0), range(0)
        )
        return leaves

    def _loss(self, pieces: list[_Held], device: torch.device, on_leaf: Any) -> Tensor:
        pieces = sorted(pieces, key=lambda piece: piece[:2])
        groups = [list(found) for _, found in itertools.groupby(pieces, lambda piece: piece.place)]
        shapes = {
            (b.inputs.row_shapes(), b.targets and b.targets.row_shapes()) for b in self._batches
        }
        constants = [_constants(batch) for batch in self._batches]
        try:
            if all(alike(found, constants[0]) for found in constants):
                return self._loss_of(pieces, device, on_leaf)
        except Exception:
            if len(shapes) == 1:
                raise
        losses = [self._loss_of(group, device, on_leaf) for group in groups]
        warnings.warn(
            "The loss couples samples, and the accumulated batches cannot be joined. So it is "
            "computed for each, and averaged by samples. Pad them to one size, and give every "
            "target that differs between them one row for each sample.",
            InexactWarning,
            stacklevel=2,
        )
        rows = [batch.inputs.rows for batch in self._batches]
        return torch.stack([x * n / sum(rows) for x, n in zip(losses, rows, strict=True)]).sum()

    def _loss_of(self, pieces: list[_Held], device: torch.device, on_leaf: Any) -> Tensor:
        """The loss of those pieces, with the rows in the order that one process would have."""
        like = self._batches[pieces[0].place].targets
        assert like is not None
        (structure, dims), parts = self._form, []
        for piece in pieces:
            rows = range(piece.start, piece.stop)
            for rank, *span in piece.owners or [[0, piece.start, piece.stop]]:
                if wanted := shared_rows(rows, range(*span)):
                    leaves, weights = (
                        outputs.part_of(piece.leaves, dims, rows, wanted),
                        piece.weights,
                    )
                    if wanted.start != rows.start:  # a number counts once for its piece
                        leaves = [x.detach() * 0 if _is_number(x) else x for x in leaves]
                        weights = [w and [0, *w[1:]] for w in weights]
                    order = piece.place, rank, wanted.start
                    parts.append((order, leaves, weights, self._targets(piece, wanted, device)))
        _, values, all_weights, targets = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
        joined = structure.build(outputs.join_leaves(values, dims, all_weights))
        columns = zip(zip(*targets, strict=True), like.batched_tensors, strict=True)
        whole = like.with_tensors([concatenated(c) if batched else c[0] for c, batched in columns])
        self.joined = map_tensors(Tensor.detach, joined)
        return self._objective.of_batch(joined, whole.nest(), on_leaf)

    def _targets(self, piece: _Held, rows: range, device: torch.device) -> list[Tensor]:
        whole = self._batches[piece.place].targets
        assert whole is not None
        if piece.targets is None:
            return whole.piece(rows, device).tensors
        own = range(rows.start - piece.start, rows.stop - piece.start)
        tensors = (handle_for(x) if is_sequence(x) else x for x in piece.targets)
        pairs = zip(tensors, whole.batched_tensors, strict=True)
        return [rows_of(tensor, own) if batched else tensor for tensor, batched in pairs]


def _constants(batch: GlobalBatch) -> list[Any]:
    """The values of the targets that have no rows."""
    assert batch.targets is not None
    pairs = zip(batch.targets.leaves, batch.targets.batched, strict=True)
    return [x.tolist() if isinstance(x, Tensor) else x for x, batched in pairs if not batched]


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim() and value.is_floating_point()
