"""Tracing a repeated block once.

Two calls of modules are alike if their settings are equal and a trial saw them take the same steps.
The first is traced as a template. Each later one leaves only a marker, for which the graph gets a
copy of the template's nodes, on that module's own weights.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.graph.inputs import is_plain
from loftnn.graph.state import ModelState, settings_of
from loftnn.graph.trial import CallRecord, Trial
from loftnn.trees import Structure, flatten

_LEAST_TENSORS = 4  # a call that makes fewer is traced as quickly as its markers are
_NUMBERING = re.compile("layer|block|idx|index")

torch.library.define("loftnn::repeat", "(int number, Tensor[] tensors, Tensor[] likes) -> Tensor[]")
torch.library.impl("loftnn::repeat", "Autograd", torch.library.fallthrough_kernel)
torch.library.register_fake(
    "loftnn::repeat", lambda number, tensors, likes: list(map(torch.empty_like, likes))
)
REPEAT_MARK = torch.fx.has_side_effect(torch.ops.loftnn.repeat.default)

Kinds = dict[tuple[nn.Module, int], int]  # from a module and which call of it, to a number


@dataclass(eq=False)
class Template:
    """A traced call. One marker has its arguments, and a second one its results."""

    module: nn.Module
    first_layer: int
    layers: list[nn.Module] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)  # those that are no arguments
    structure: Structure = field(default_factory=Structure)
    leaves: list[Any] = field(default_factory=list)  # a `_Place` for each tensor


@dataclass(frozen=True)
class Repeat:
    """A call that was left out. `names` leads from the template's state to its own."""

    template: Template
    first_layer: int
    names: dict[str, str]


@dataclass(frozen=True)
class _Place:
    index: int  # among a call's arguments, followed by its results


def alike_calls(state: ModelState, trial: Trial, whole: Collection[nn.Module]) -> Kinds:
    """Gives calls that are alike the same number. It leaves out those that have eager parts."""
    unusable: set[CallRecord | None] = set()
    for record in reversed(trial.records):
        if record in unusable or record.callee in whole or not isinstance(record.callee, nn.Module):
            unusable |= {record, record.caller}
    classes = Counter(type(record.callee) for record in trial.records)
    calls, groups = Counter[nn.Module](), defaultdict(list)
    for record in trial.records:
        module, (first, end) = record.module, record.span
        if record.callee is not module:
            continue
        calls[module] += 1
        if (
            classes[type(module)] > 1
            and end.tensors - first.tensors >= _LEAST_TENSORS
            and record.caller is not None
            and not (record in unusable or record.written or record.caller.inside_layer)
        ):
            own = (trial.tensors[name] for name in state.within(module))
            if steps := trial.log.between(first, end, own):
                groups[steps, _settings(state, module)].append((module, calls[module]))
    return {call: n for n, alike in enumerate(groups.values()) if alike[1:] for call in alike}


def _settings(state: ModelState, block: nn.Module) -> Hashable:
    """All about a block that its steps may depend on at other sizes, but for its own number."""
    numbers = set(state.module_names[block].split("."))
    return tuple(
        (module.training, name, None if value in numbers and _NUMBERING.search(name) else value)
        for module in block.modules()
        for name, value in settings_of(module).items()
    ), tuple((state[name].shape, state[name].dtype) for name in state.within(block))


class Repeater:
    """Stands in for the forward of the modules in `kinds` during a trace.

    A marker's number is an index in `marks`. `layers` is the trace's list, which a repeat adds to.
    """

    def __init__(self, state: ModelState, kinds: Kinds, layers: list[nn.Module]) -> None:
        self.marks: list[Template | Repeat] = []
        self._state, self._kinds, self._layers = state, kinds, layers
        self._calls = Counter[nn.Module]()
        self._templates: dict[Hashable, Template] = {}
        self._arguments: list[Any] = []  # kept, so that nothing else gets the same `id`

    @property
    def has_repeated(self) -> bool:
        return any(isinstance(mark, Repeat) for mark in self.marks)

    def install(self) -> None:
        """Call it only inside `sandbox.substituted`, which restores the modules."""
        for module in {module for module, _ in self._kinds}:
            own = functools.partial(self._forward, module, module.forward)
            vars(module)["forward"] = functools.update_wrapper(own, module.forward)

    def _forward(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._calls[module] += 1
        leaves, structure = flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors or (kind := self._kinds.get((module, self._calls[module]))) is None:
            return forward(*args, **kwargs)
        self._arguments += leaves
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(tensors[0].device.type)
        key = kind, structure, tuple(_form(leaf, tensors) for leaf in leaves), modes
        if template := self._templates.get(key):
            return self._repeat(template, module, tensors)
        template = Template(module, len(self._layers))
        self._mark(template, tensors, [])
        output = forward(*args, **kwargs)
        if self._finish(template, output, tensors, leaves):
            self._templates[key] = template
        return output

    def _finish(
        self, template: Template, output: Any, tensors: list[Tensor], given: list[Any]
    ) -> bool:
        """Notes a template's results, and tells whether another call could give the like."""
        leaves, template.structure = flatten(output)
        known = list(tensors)
        for leaf in leaves:
            sizes = leaf.shape if isinstance(leaf, Tensor) else [leaf]
            if any(isinstance(n, torch.SymInt) and not n.node.has_hint() for n in sizes):
                return False  # it depends on the data
            if isinstance(leaf, Tensor):
                known += [leaf] if _index(leaf, known) is None else []
                leaf = _Place(_index(leaf, known) or 0)
            elif (
                not isinstance(leaf, torch.SymInt)
                and not is_plain(leaf)
                and _index(leaf, given) is None
            ):
                return False
            template.leaves.append(leaf)
        template.results, template.layers = (
            known[len(tensors) :],
            self._layers[template.first_layer :],
        )
        if template.results:
            self._mark(template, template.results, [])
        return bool(template.results)

    def _repeat(self, template: Template, module: nn.Module, tensors: list[Tensor]) -> Any:
        pair = template.module, module
        names = dict(zip(*map(self._state.within, pair), strict=True))
        modules = dict(zip(*(block.modules() for block in pair), strict=True))
        repeat = Repeat(template, len(self._layers), names)
        self._layers += [modules.get(layer, layer) for layer in template.layers]
        known = [*tensors, *self._mark(repeat, tensors, template.results)]
        leaves = (
            known[leaf.index] if isinstance(leaf, _Place) else leaf for leaf in template.leaves
        )
        return template.structure.build(leaves)

    def _mark(self, mark: Template | Repeat, tensors: list[Tensor], likes: list[Tensor]) -> Any:
        self.marks.append(mark)
        return REPEAT_MARK(len(self.marks) - 1, tensors, likes)


def _form(leaf: Any, tensors: list[Tensor]) -> object:
    """A key for an argument, with its symbolic sizes."""
    if isinstance(leaf, Tensor):
        strides = leaf.stride() if leaf.layout == torch.strided else ()
        sizes = tuple(_form(size, []) for size in (*leaf.shape, *strides))
        return _index(leaf, tensors), leaf.dtype, leaf.device, sizes
    if isinstance(leaf, torch.SymInt):
        return int(leaf.node.expr) if leaf.node.expr.is_number else leaf.node.expr
    if type(leaf) is int:
        return leaf
    return (type(leaf), leaf) if is_plain(leaf) else ("object", id(leaf))


def _index(value: Any, values: list[Any]) -> int | None:
    return next((index for index, other in enumerate(values) if other is value), None)
