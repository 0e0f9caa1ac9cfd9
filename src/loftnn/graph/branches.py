"""Two kinds of branch on a tensor's value that a graph can hold: a check, and LayerDrop.

A check is a branch whose other side raises. The graph takes the trial's side, and raises too if
the data would take the other. For LayerDrop the graph runs the layer, and a coin decides whether
its result counts.
"""

import inspect
import linecache
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from loftnn.errors import InputError
from loftnn.graph.neutral import HEADS, is_coin, name_of
from loftnn.trees import flatten, tensors_in

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
_COMPARISONS = ("lt", "le", "gt", "ge")


def _check(condition: Tensor, expected: bool, where: str) -> None:
    if bool(condition) != expected:
        raise InputError(f"The batch fails the model's own check at {where}. Mend the batch.")


torch.library.define("loftnn::check", "(Tensor condition, bool expected, str where) -> ()")
torch.library.impl("loftnn::check", "CompositeExplicitAutograd", _check)
torch.library.register_fake("loftnn::check", lambda condition, expected, where: None)
_CHECK = torch.fx.has_side_effect(torch.ops.loftnn.check.default)


class Site(NamedTuple):
    """The place in the model's code from which torch was called."""

    file: str
    line: int
    instruction: int

    @classmethod
    def here(cls) -> "Site":
        frame: Any = inspect.currentframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)

    def __str__(self) -> str:
        return f"{self.file}:{self.line} (`{linecache.getline(self.file, self.line).strip()}`)"


class _WentOn(BaseException):
    """The other side of a branch did not raise. It passes any `except Exception` of the model."""


class _OtherSide(TorchFunctionMode):
    """Takes the other side of the branch at `site`, and ends the run unless that raises soon."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self._site, self.calls_since = site, -1

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.calls_since < 0:
            result = func(*args, **(kwargs or {}))
            if func is Tensor.__bool__ and Site.here() == self._site:
                self.calls_since = 0
                return not result
            return result
        self.calls_since += 1  # a message may quote a few values
        if self.calls_since > 20 or func is Tensor.__bool__:
            raise _WentOn
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            raise _WentOn from None


def is_check(site: Site, run: Callable[[], Any]) -> bool:
    """Whether the model, which `run` calls, raises on the other side of the branch at `site`."""
    try:
        with (mode := _OtherSide(site)):
            run()
    except _WentOn:
        return False
    except Exception:
        return mode.calls_since >= 0
    return False


class Branches(TorchFunctionMode):
    """Answers those branches while the model is traced. `checks` has the answer at each check.

    `unanswered` is the last branch that it has left to the tracer.
    """

    def __init__(self, checks: dict[Site, bool]) -> None:
        super().__init__()
        self._checks = checks
        self.unanswered: Site | None = None
        self._coins, self._answers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._keeping: Tensor | None = None  # whether the next module's result counts
        self._open: list[tuple[nn.Module, Tensor | None, list[Tensor]]] = []
        self.drops_layers: nn.Module | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__bool__:
            return self._answer(args[0])
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if is_coin(func, result):
            self._coins[result] = True
        elif name in _COMPARISONS and args[0] in self._coins and type(args[-1]) in (int, float):
            compare = getattr(operator, name)
            self._answers[result] = compare(HEADS, args[-1]), compare(1e-30, args[-1])
        return result

    def _answer(self, condition: Tensor) -> bool:
        if condition in self._answers:
            heads, tails = self._answers[condition]
            if heads != tails and self._open:
                self._keeping = condition if heads else ~condition
                self.drops_layers = self._open[-1][0]
            if heads == tails or self._open:
                return bool(heads)
        if (site := Site.here()) in self._checks:
            _CHECK(condition, self._checks[site], str(site))
            return self._checks[site]
        self.unanswered = site
        answer, self.unanswered = bool(condition), None
        return answer

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = [] if self._keeping is None else tensors_in((args, kwargs))
        self._open.append((module, self._keeping, inputs))
        self._keeping = None

    def leave(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        """Gives the module's result, in which its input takes the first place if it is dropped."""
        _, keeping, inputs = self._open.pop()
        if keeping is None:
            return None
        (first, *rest), structure = flatten(output)
        kept = torch.where(keeping.reshape(()).to(first.device), first, inputs[0])
        return structure.build([kept, *rest])
