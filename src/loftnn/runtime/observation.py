"""What the split check notes of one run, and the watching that gives it."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from loftnn.graph.neutral import Neutral, name_of, writes_in_place
from loftnn.runtime.loss_rows import Doubt
from loftnn.trees import tensors_in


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
    loss_calls: str | None = None  # a collective
    doubt: Doubt | None = None  # about the loss of a piece
    error: Exception | None = None
    running: nn.Module | None = None


class Watch(Neutral):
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
        elif not self._in_backward:
            self.found.loss_calls = name
