"""The split check: what differs between a few rows taken whole and in pieces, and why.

A first comparison runs in the model's own precision. A difference counts only if a second one, in
float64 where that works, shows it too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loftnn.graph.sandbox import StandIns
from loftnn.graph.state import ModelState
from loftnn.graph.trial import run_trial
from loftnn.planning.restrictions import Restrictions
from loftnn.runtime.few_rows import few_rows, may_index_rows
from loftnn.runtime.loss import Objective
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.observation import Observation
from loftnn.runtime.probe import Ending, Probe
from loftnn.runtime.work import GlobalBatch
from loftnn.trees import flatten, tensors_in

# For outputs; gradients get `_GRADIENT_SLACK` times as much.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5}
_GRADIENT_SLACK, _LAST_WORD_SLACK = 30, 30
ANY_LOSS = Doubt("is no mean or sum over samples")
_UNCHECKED = "LoftNN could not check whether the batch may be split. On stand-in weights,"
_IN_LOSS_FN = "A loss that couples samples is exact if loss_fn computes it from outputs with rows."


class _Difference(NamedTuple):
    """The first thing in which two runs differ."""

    kind: str  # "error", "outputs", "loss", "buffer" or "gradient"
    name: str = ""


class Diagnosis:
    """Finds the restrictions for batches like `batch`, whose values are this rank's own."""

    def __init__(
        self, state: ModelState, device: torch.device, objective: Objective, batch: GlobalBatch
    ) -> None:
        self._state, self._device, self._objective, self._batch = state, device, objective, batch
        floats = {weight.dtype for weight in state.weights() if weight.is_floating_point()}
        self._usual = torch.float64 if torch.float64 in floats else torch.float32
        self._calm: list[nn.Module] = []
        self._shortened = True
        self._has_looked = self._sets_attributes = False  # see `_calm_down`
        self.is_plain = False  # whether the model has passed at once, without its loss

    def restrictions(self, doubt: Doubt | None = None) -> Restrictions:
        """The loss is called only for a `doubt`, or if the model leaves one."""
        targets = self._batch.targets
        if targets and targets.lacks_rows:
            return Restrictions.whole_batch(targets.why_no_rows(), indivisible=True)
        ending = Ending.PIECE_LOSSES if doubt else Ending.OUTPUTS
        probe, whole = self._whole(3, self._usual, ending)
        if whole.error:
            return self._explain_failure(whole, ending, doubt)
        if _nan_shares(whole) == {1.0} and whole.gradients:
            return Restrictions(unchecked=f"{_UNCHECKED} all outputs of the model are NaN.")
        if whole.collective:
            name, module = whole.collective
            return Restrictions(
                collective=f"{self._named(module)} calls torch.distributed ({name}) in its forward "
                "pass. LoftNN sums the gradients itself, and a loss_fn may couple samples freely, "
                "so remove that call."
            )
        pieces = probe.run(_counts(probe), ending, whole)
        difference = self._difference(whole, pieces, probe)
        if difference and not self._has_looked and self._calm_down():
            return self.restrictions(doubt)
        uses_outputs = difference and difference.kind == "outputs"
        if targets and not doubt and (whole.kept_by or pieces.has_odd_loss or uses_outputs):
            return self.restrictions(ANY_LOSS)
        self.is_plain = not (
            self._calm
            or doubt
            or difference
            or whole.buffers
            or whole.kept_by
            or pieces.has_odd_loss
        )
        found = self._side_channel(whole, doubt)
        if difference or whole.buffers or doubt:
            doubt = pieces.doubt if pieces.doubt and pieces.doubt.certain else doubt
            found |= self._confirmed(ending, doubt, bool(difference), whole)
        return found

    def _confirmed(
        self, ending: Ending, doubt: Doubt | None, differs: bool, first: Observation
    ) -> Restrictions:
        """Compares again, as precisely as it can, and tells the kinds of split apart."""
        is_aside, keeps = first.read_aside is not None, first.kept_by is not None
        probe, whole = self._whole(5 + keeps, torch.float64, ending)
        if whole.error:
            probe, whole = self._whole(5 + keeps, self._usual, ending)
        if whole.error:
            return self._explain_failure(whole, ending, doubt)
        if self._calm and (mixes := self._mixes_despite_randomness(probe)) is not None:
            return (
                Restrictions.whole_batch(self._mixing(self._state.model))
                if mixes
                else Restrictions()
            )
        rows, causes = probe.batch.inputs.rows, list[str | None]((None, None))
        splits = [_counts(probe), _counts(probe)[::-1], [1, rows - 1]]  # one may agree by luck
        splits = splits if differs else splits[:1]
        if keeps:  # a state that it carries over may start afresh whenever the size changes
            splits.insert(1, [rows // 2, rows - rows // 2])
        for counts in splits:
            for place in range(2):
                if place and not (whole.buffers or keeps or self._sets_attributes):
                    causes[1] = causes[0]  # nothing carries over from one piece to the next
                    break
                pieces = probe.run(counts, ending, whole, as_replicas=bool(place))
                if difference := self._difference(whole, pieces, probe, is_last_word=True):
                    causes[place] = self._cause(
                        difference, probe, whole, pieces, counts, bool(place)
                    )
            if any(causes):
                break
        if counts[0] == 1 and pieces.error:
            return Restrictions(single_rows=f"On a single sample, {self._raising(pieces)}")
        is_certain = bool(doubt and doubt.certain)
        if whole.loss_calls and (any(causes) or is_certain):  # one rank alone would wait for ever
            return Restrictions(
                unchecked=f"loss_fn couples samples and calls torch.distributed "
                f"({whole.loss_calls}), so it is computed for each piece, and averaged. Without "
                "that call, it would get the outputs of the whole batch."
            )
        if (
            doubt
            and (any(causes) or is_certain)
            and not (is_aside or (doubt.inside and is_certain))
        ):
            gathered = (
                probe.run(counts, Ending.GATHERED_LOSS, whole, as_replicas)
                for as_replicas in (False, True)[: 1 + bool(whole.buffers)]
            )
            if not any(self._difference(whole, run, probe, is_last_word=True) for run in gathered):
                return Restrictions(coupled=_coupling(doubt))
        if doubt and is_certain and not any(causes):
            where = self._named(self._state.model) if doubt.inside else "loss_fn"
            return Restrictions.whole_batch(f"The loss in {where} {doubt.text}. {_IN_LOSS_FN}")
        return Restrictions(causes[0], causes[1], indivisible=pieces.running is not None)

    def _whole(self, rows: int, dtype: torch.dtype, ending: Ending) -> tuple[Probe, Observation]:
        """Runs that many rows whole. It gives up the precision or the shortening if they fail."""
        rows = max(rows, self._batch.inputs.rows * may_index_rows(self._batch.inputs))
        widening: list[torch.dtype | None] = [dtype, None] if dtype == self._usual else [dtype]
        for shortened in dict.fromkeys((self._shortened, False)):
            batch = few_rows(self._batch, rows, shortened)
            for own in widening:
                probe = Probe(self._state, self._device, batch, self._objective, own, self._calm)
                whole = probe.run([rows], ending)
                # The tokens that are left may have no label that counts.
                if not (whole.error or (shortened and _nan_shares(whole) != {0.0})):
                    self._shortened = shortened
                    return probe, whole
        return probe, whole

    def _explain_failure(
        self, few: Observation, ending: Ending, doubt: Doubt | None
    ) -> Restrictions:
        """Tells a model that needs the whole batch from one that cannot run on stand-ins."""
        probe = Probe(self._state, self._device, self._batch, self._objective, None)
        whole = probe.run([self._batch.inputs.rows], ending)
        if doubt and few.running is None:  # the loss has raised, and not the model
            if whole.error and doubt.failed:
                return Restrictions()  # it is a fault of the script's
            plain = Diagnosis(
                self._state, self._device, self._objective, replace(self._batch, targets=None)
            )
            found = plain.restrictions()
            return found if found != Restrictions() else Restrictions(coupled=_coupling(doubt))
        if whole.error:
            return Restrictions(unchecked=f"{_UNCHECKED} {self._raising(whole)}")
        return Restrictions.whole_batch(self._needs_all(few), indivisible=True)

    def _calm_down(self) -> bool:
        """Puts modules that draw from Python or NumPy in eval mode. Tells if there are any."""
        self._has_looked, inputs = True, few_rows(self._batch, 3, self._shortened).inputs
        try:
            trial = run_trial(StandIns(self._state, self._device), inputs, inputs.rows)
        except Exception:
            return False
        self._calm = [vars(m).get("owner", m) for m in trial.random]
        self._sets_attributes = bool(trial.assigned)
        return bool(self._calm)

    def _mixes_despite_randomness(self, probe: Probe) -> bool | None:
        """If draws still differ between rows, whether the last one changes the others' outputs.

        Two batches of one shape get the same draws. None tells that the usual comparison works.
        """
        inputs, rows = probe.batch.inputs, probe.batch.inputs.rows

        def outputs(order: Sequence[int]) -> list[Tensor]:
            batch = GlobalBatch(inputs.piece(order, self._device), None)
            other = Probe(
                self._state, self._device, batch, self._objective, probe.dtype, self._calm
            )
            leaves = flatten(other.run([rows], Ending.OUTPUTS).outputs)[0]
            return [x for x in leaves if isinstance(x, Tensor) and x.dim() and len(x) == rows]

        tolerance = self._tolerance(probe, True)
        if all(_is_close(x[0], x[1], tolerance) for x in outputs([0] * rows)):
            return None
        pairs = zip(outputs(range(rows)), outputs([*range(rows - 1), 0]), strict=False)
        return not all(_is_close(a[:-1], b[:-1], tolerance) for a, b in pairs)

    def _side_channel(self, whole: Observation, doubt: Doubt | None) -> Restrictions:
        if whole.read_aside is not None:
            return Restrictions(
                graph=f"loss_fn reaches into {self._named(whole.read_aside)}: it reads a tensor "
                "that is no output, or differentiates through it. Compute that term in forward, "
                "and return it."
            )
        if whole.reads_parameters and doubt and doubt.failed:
            return Restrictions(
                graph="loss_fn uses parameters that another stage would hold. Compute that term in "
                "the model's forward, or use the optimizer's weight_decay."
            )
        if whole.has_parameters and doubt and doubt.failed:
            return Restrictions(replicas="loss_fn has trainable parameters of its own.")
        return Restrictions()

    def _tolerance(self, probe: Probe, is_last_word: bool) -> float:
        tolerance = _TOLERANCES[probe.dtype] if probe.dtype else 1e-3
        if probe.has_narrowed:
            return 1e-6
        return tolerance * (_LAST_WORD_SLACK if is_last_word else 1)

    def _difference(
        self, whole: Observation, pieces: Observation, probe: Probe, is_last_word: bool = False
    ) -> _Difference | None:
        tolerance = self._tolerance(probe, is_last_word)
        if pieces.error:
            return _Difference("error")
        if whole.loss is None:
            ours, theirs = (flatten(run.outputs)[0] for run in (pieces, whole))
            pairs = zip(ours, theirs, strict=False)
            if len(ours) != len(theirs) or not all(_is_close(*p, tolerance) for p in pairs):
                return _Difference("outputs")
        for name in {**whole.buffers, **pieces.buffers}:
            if not _is_close(pieces.buffers.get(name), whole.buffers.get(name), tolerance):
                return _Difference("buffer", name)
        if whole.loss is not None and not _is_close(pieces.loss, whole.loss, tolerance):
            return _Difference("loss")
        sizes = {name: g.abs().max().item() for name, g in whole.gradients.items()}
        floor = 0.01 * max(filter(math.isfinite, sizes.values()), default=0.0)
        for name in {**whole.gradients, **pieces.gradients}:  # in the order of backward
            gap = (whole.gradients.get(name, 0) - pieces.gradients.get(name, 0)).abs().max()  # type: ignore[union-attr]
            if gap > min(0.3, _GRADIENT_SLACK * tolerance) * (sizes.get(name, 0.0) + floor):
                return _Difference("gradient", name)
        return None

    def _cause(
        self,
        difference: _Difference,
        probe: Probe,
        whole: Observation,
        pieces: Observation,
        counts: Sequence[int],
        as_replicas: bool,
    ) -> str:
        state = self._state
        if difference.kind == "error":
            return self._needs_all(pieces)
        module = state.model.get_submodule(difference.name.rpartition(".")[0])
        if difference.kind == "buffer":
            return (
                f"{self._named(module)} updates its buffer {difference.name!r} in each forward "
                "pass, and pieces of a batch leave another value there than the whole does."
            )
        if difference.kind == "gradient":
            function, caller = next(reversed(whole.functions.items()), (None, None))
            suspect = (
                f" {self._named(caller)} calls the autograd function {function}." if caller else ""
            )
            return (
                f"Pieces of a batch give {difference.name!r} another gradient than the whole does, "
                f"since backward adds to it or mixes samples.{suspect}"
            )
        culprit = self._first_to_differ(probe, counts, as_replicas) or whole.read_aside
        pairs = zip(*(tensors_in(run.outputs) for run in (pieces, whole)), strict=False)
        rows_differ = any(
            b.dim() and not _is_close(a, b, self._tolerance(probe, True)) for a, b in pairs
        )
        if culprit is not None or rows_differ or difference.kind == "outputs":
            return self._mixing(culprit or state.model)
        return (
            f"The loss of {self._named(state.model)} is no mean or sum over samples, so pieces of "
            f"a batch give another than the whole does. {_IN_LOSS_FN}"
        )

    def _first_to_differ(
        self, probe: Probe, counts: Sequence[int], as_replicas: bool
    ) -> nn.Module | None:
        """The module that first makes a tensor which is neither shared nor made of the pieces'."""
        whole = probe.run([probe.batch.inputs.rows], Ending.OUTPUTS, with_sizes=True)
        pieces = probe.run(counts, Ending.OUTPUTS, whole, as_replicas, with_sizes=True)
        tolerance = self._tolerance(probe, True)
        for key, sizes in whole.sizes[0].items():
            for size, *parts in zip(
                sizes, *(found.get(key, ()) for found in pieces.sizes), strict=False
            ):
                adds_up = math.isclose(size, sum(parts), rel_tol=tolerance)
                if not (adds_up or all(math.isclose(size, n, rel_tol=tolerance) for n in parts)):
                    return key[0]
        return None

    def _mixing(self, module: nn.Module) -> str:
        return (
            f"{self._named(module)} mixes the samples of a batch or keeps a state, so pieces give "
            f"other outputs than the whole does. {_IN_LOSS_FN}"
        )

    def _needs_all(self, run: Observation) -> str:
        return (
            f"On a part of the batch, {self._raising(run)}\nSo dimension 0 of the inputs does not "
            "seem to hold samples that can be taken apart. Pad packed samples to rows, and give a "
            "shared table a first dimension of 1."
        )

    def _raising(self, run: Observation) -> str:
        where = "loss_fn" if run.running is None else self._named(run.running)
        return f"{where} raises {type(run.error).__name__}: {str(run.error).partition(chr(10))[0]}"

    def _named(self, module: nn.Module) -> str:
        name = self._state.module_names.get(module)
        return f"{type(module).__name__} {name!r}" if name else type(module).__name__


def _counts(probe: Probe) -> list[int]:
    """Two unequal pieces."""
    rows = probe.batch.inputs.rows
    return [(rows - 1) // 2, rows - (rows - 1) // 2]


def _nan_shares(run: Observation) -> set[float]:
    """Which share of each output, and of the loss, is NaN."""
    floats = (x for x in tensors_in([run.outputs, run.loss]) if x.is_floating_point() and x.numel())
    return {x.to_dense().isnan().double().mean().item() for x in floats} or {0.0}


def _coupling(doubt: Doubt) -> str:
    return f"The loss {doubt.text}, so it is computed once, on the outputs of the whole batch."


def _is_close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.to_dense(), theirs.to_dense()
    if not (theirs.is_floating_point() and theirs.numel()):
        return torch.allclose(ours.to(theirs.dtype), theirs, equal_nan=True)
    usual = theirs.abs().nan_to_num(0, 0, 0)
    scale = usual.masked_fill_(usual > 1e6, 0).max().item()  # without the values of a mask
    return torch.allclose(ours.to(theirs.dtype), theirs, tolerance, tolerance * scale, True)
