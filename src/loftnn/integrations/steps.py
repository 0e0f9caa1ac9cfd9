"""Running a script's own step function on a cut model.

The step runs three times. A first run ends at the model, and records its inputs. On the last stage
it then serves as the loss of each piece. Only the third run, which every rank makes on the whole
batch with the model's outputs at hand, may log, count or update a metric.
"""

import contextlib
import copy
import functools
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.accelerator import autocast_dtype
from loftnn.engine.commands import RunBatch
from loftnn.engine.engine import Engine
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.inputs import is_plain
from loftnn.integrations.tape import Network, Tape, Watcher, intercepted, record
from loftnn.trees import flatten, map_tensors, tensors_in

Step = Callable[
    [Any], Any
]  # from a batch to a loss, a mapping with "loss", or anything in evaluation

_SMALL_ROW_BYTES = 16 << 10  # such an output is delivered even if the step only stores it
_KEPT_TAPES = 64


class Steps:
    """Runs steps that call `model`. Those of `owners`' attributes change only in the last run.

    `metrics` name the model's children that hold state of that kind.
    """

    def __init__(self, model: nn.Module, owners: Sequence[Any], metrics: Sequence[str]) -> None:
        self._model, self._owners = model, owners
        self.network = Network(model, metrics)
        self._spare_metrics = {name: copy.deepcopy(model.get_submodule(name)) for name in metrics}
        self._calls: dict[bool, int] = {}  # in training and in evaluation
        self._tapes: dict[str, Tape] = {}
        self._read: set[int] = set()  # the places of the outputs that the last piece's step read

    def inputs_of(self, step: Step, batch: Any, backward: bool) -> Mapping[str, Any] | None:
        """The network's inputs for this step, or None if it does not call the model."""
        device = next((tensor.device for tensor in tensors_in(batch)), torch.device("cpu"))
        while True:
            with self._muted(), randomness.protected(device):
                own = functools.partial(step, map_tensors(Tensor.clone, batch))
                tape, tensors = record(self._model, own, self._calls.get(backward))
            if not tape.calls:
                return None
            if len(tape.calls) == self._calls.get(backward):
                break
            self._calls[backward] = len(tape.calls)
        if len(self._tapes) > _KEPT_TAPES:
            self._tapes.clear()
        self._now = step, self._tapes.setdefault(tape.text, tape), backward
        return self.network.inputs(self._now[1], tensors)

    def loss_of_piece(self, outputs: list[Any], batch: Any) -> Tensor:
        """The engine's `loss_fn`. In evaluation it only decides how scalar outputs are joined."""
        step, tape, backward = self._now
        leaves, structure = flatten(outputs)
        # A step may add to a loss in place.
        given = [x.clone() if isinstance(x, Tensor) and not x.dim() else x for x in leaves]
        with self._muted(), self._answering(tape, structure.build(given)), Watcher() as watcher:
            result = step(batch)
        read = watcher.read | set(map(id, tensors_in(result)))
        self._read = {place for place, leaf in enumerate(given) if id(leaf) in read}
        if backward:
            return _loss_in(result)
        scalars = (x for x in tensors_in(leaves) if not x.dim() and x.is_floating_point())
        return next(scalars, torch.zeros(()))

    def finish(self, engine: Engine, inputs: Any, batch: Any, place: Any) -> Any:
        """Every rank calls this after `inputs_of`, and gets what the step returns.

        In training, backward on that loss adds this batch's gradients to `.grad`.
        """
        step, tape, backward = self._now
        parameters = list(engine.model.named_parameters().values())
        earlier = _swap_gradients(parameters, [None] * len(parameters))
        try:
            result = engine.run(RunBatch(inputs, batch, backward, place, self._select))
        finally:
            held = _swap_gradients(parameters, earlier)
        with self._answering(tape, result.outputs):
            returned = step(batch)
        if not backward:
            return returned
        loss = _loss_in(returned).detach()
        _check(loss, result.loss)

        def install(factor: Tensor) -> None:
            for parameter, gradient in zip(parameters, held, strict=True):
                if gradient is not None:
                    gradient = gradient if factor.item() == 1 else gradient.mul_(factor.item())
                    own = parameter.grad
                    parameter.grad = gradient if own is None else own.add_(gradient)
            held.clear()

        loss.requires_grad_().register_hook(install)
        return {**returned, "loss": loss.clone()} if isinstance(returned, Mapping) else loss.clone()

    def _select(self, outputs: Any) -> Any:
        def is_needed(place: int, leaf: Any) -> bool:
            if not isinstance(leaf, Tensor):
                return is_plain(leaf)
            row_bytes = leaf.element_size() * math.prod(leaf.shape[1:])
            return place in self._read or row_bytes <= _SMALL_ROW_BYTES

        leaves, structure = flatten(outputs)
        return structure.build(x if is_needed(n, x) else None for n, x in enumerate(leaves))

    def _answering(self, tape: Tape, outputs: Sequence[Any]) -> Any:
        remaining = list(zip(tape.calls, outputs, strict=True))

        def answer(name: str, *_: Any) -> Any:
            if not remaining or remaining[0][0] != name:
                raise InputError(
                    f"The step calls the module {name!r} only after it has looked at an earlier "
                    "result, or only on some batches. Move its calls of modules into one forward, "
                    "and generate text after training."
                )
            return remaining.pop(0)[1]

        return intercepted(self._model, answer)

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        """Keeps a run from logging, printing, and changing its owners' attributes or metrics."""
        before = [dict(vars(owner)) for owner in self._owners]
        try:
            for owner, attributes in zip(self._owners, before, strict=True):
                for name, value in attributes.items():
                    if isinstance(value, (list, dict, set, Tensor)):
                        vars(owner)[name] = _copied(value)
                vars(owner)["log"] = lambda *_, **__: None
            for spare in self._spare_metrics.values():
                for metric in spare.modules():
                    getattr(metric, "reset", bool)()
            if self._spare_metrics:
                self._model._modules.update(self._spare_metrics)
            with contextlib.redirect_stdout(io.StringIO()):
                yield
        finally:
            for owner, attributes in zip(self._owners, before, strict=True):
                vars(owner).clear()
                vars(owner).update(attributes)


def _copied(value: Any, depth: int = 2) -> Any:
    """A copy that can be changed in place, as can the lists and the buffers that a dict holds."""
    if type(value) is Tensor:
        return value.clone()
    if not (depth and isinstance(value, (list, dict, set))):
        return value
    copied = copy.copy(value)
    if isinstance(copied, dict):
        copied.update({key: _copied(item, depth - 1) for key, item in copied.items()})
    return copied


def _swap_gradients(parameters: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    before = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, others, strict=True):
        parameter.grad = gradient
    return before


def _loss_in(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor):
        raise InputError(
            f"The training step returned {type(result).__name__} after it had called the model. "
            "Return the loss, or skip a batch before that call."
        )
    return loss


def _check(whole: Tensor, from_pieces: float) -> None:
    """Raises unless the gradients are those of the loss that the step has on the whole batch."""
    dtype = autocast_dtype(whole.device) or whole.dtype
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    if abs(whole.item() - from_pieces) > tolerance * max(abs(from_pieces), 0.01):
        raise InputError(
            f"The step's loss is {whole.item():.6g} on the whole batch, and {from_pieces:.6g} from "
            "its pieces, so the gradients would be wrong. Make it a mean or a sum over samples, "
            "and draw its random numbers in the model's forward or in the data loader. Or pass a "
            "plan with one rank in the last stage and one microbatch."
        )
