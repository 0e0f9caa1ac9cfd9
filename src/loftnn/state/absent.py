"""What a script finds in the place of a parameter that another rank holds.

torch lets a tensor on meta take part in an in-place operation and adds nothing, so a moving average
of such weights would decay in silence. These raise instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.errors import InputError
from loftnn.graph.neutral import name_of, writes_in_place
from loftnn.trees import tensors_in

_MARK = "_loftnn_absent"


class Absent(Tensor):
    """A tensor on meta that follows from such a parameter."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (name := name_of(func)) in ("get", "set") and func.__self__ is not Tensor.data:
                return func(*args)
            given = tensors_in((args, kwargs))
            marks = (vars(x)[_MARK] for x in given if isinstance(x, Absent) and _MARK in vars(x))
            mark = parameter, writes_are_lost = next(marks, ("a parameter", False))
            if writes_in_place(func) and name != "requires_grad":
                _check_write([*args, *(kwargs or {}).values()], parameter, writes_are_lost)
            elif any(x.dim() and not x.is_meta for x in given) and name != "set":
                raise _elsewhere(parameter)
            try:
                result = func(*args, **(kwargs or {}))
            except (RuntimeError, TypeError) as error:
                raise (_elsewhere(parameter) if "meta" in str(error) else error) from None
            for tensor in () if name.endswith("_like") else tensors_in(result):
                if type(tensor) is Tensor and tensor.is_meta:
                    tensor.__class__, vars(tensor)[_MARK] = Absent, mark
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.empty_like(self).__reduce_ex__(protocol)


class _AbsentParameter(Absent, nn.Parameter):
    __torch_function__ = Absent.__torch_function__  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = memo[id(self)] = nn.Parameter(torch.empty_like(self), self.requires_grad)
        mark_absent(copied, *vars(self)[_MARK])
        return copied


def mark_absent(parameter: Tensor, name: str, writes_are_lost: bool) -> None:
    """`writes_are_lost` tells that the rank which holds it does not run the script."""
    if type(parameter) in (nn.Parameter, _AbsentParameter):
        parameter.__class__, vars(parameter)[_MARK] = _AbsentParameter, (name, writes_are_lost)


def _check_write(args: Sequence[Any], parameter: str, writes_are_lost: bool) -> None:
    """Each rank may write to its own part, but not from what it lacks."""
    lists = [tensors_in(value) for value in args]
    for target, *sources in zip(*(x for x in lists if len(x) == len(lists[0])), strict=True):
        if isinstance(target, Absent) and writes_are_lost:
            raise InputError(
                f"The script writes to {parameter!r}, which a rank without data holds, so that "
                "would be lost. Do it in the optimizer, or in a hook on its step."
            )
        if not target.is_meta and any(isinstance(source, Absent) for source in sources):
            raise _elsewhere(parameter)


def _elsewhere(parameter: str) -> InputError:
    return InputError(
        f"The script uses {parameter!r}, which another stage holds. Read weights, as for a moving "
        "average, from trainer.state_dict() or net.full_state_dict() on every rank. Compute a "
        "term of the loss in the model's forward, or use weight_decay. To train one network "
        "through another, as a GAN does, make both parts of one module: see examples/gan.py."
    )
