"""The captured graph as a flat list of operations, each in its layer."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor

from loftnn.graph.eager import Untraceable
from loftnn.graph.repeats import REPEAT_MARK, Repeat, Template
from loftnn.graph.sizes import Sizes
from loftnn.graph.tracing import EAGER_CALL, LAYER_MARK, TracedModel

aten = torch.ops.aten


class Kind(Enum):
    """What a node is, which decides what its `target` holds."""

    INPUT = auto()  # its index among the input tensors
    STATE = auto()  # its name in the model
    CONSTANT = auto()  # its value
    SIZE = auto()  # its expression in the input sizes
    CALL = auto()  # the function


# A no_grad or autocast block around a node: the context manager and its arguments.
Region = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass(eq=False, repr=False)
class Node:
    """One value of a graph: a source such as an input, or the result of a call."""

    kind: Kind
    target: Any
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    layer: int = 0
    regions: tuple[Region, ...] = ()
    shape: tuple[sympy.Expr, ...] | None = None  # None unless it is a tensor
    dtype: torch.dtype | None = None
    shares_storage: bool = False  # with its first argument, in the example

    def inputs(self) -> Iterator["Node"]:
        return nodes_in([self.args, list(self.kwargs.values())])


def nodes_in(value: Any) -> Iterator[Node]:
    """The nodes in nested lists and tuples."""
    if isinstance(value, Node):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from nodes_in(item)


def map_nodes(function: Callable[[Any], Any], value: Any, kind: type = Node) -> Any:
    """Applies `function` to each instance of `kind` in nested containers. Tuples become lists."""
    if isinstance(value, dict):
        return {key: map_nodes(function, item, kind) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_nodes(function, item, kind) for item in value]
    return function(value) if isinstance(value, kind) else value


class _Lowered(NamedTuple):
    """Where a template is among the nodes, with its arguments and its results."""

    first: int
    regions: tuple[Region, ...]
    arguments: list[Node]
    end: int = 0
    results: Sequence[Node] = ()


class Lowering:
    """Turns an exported program into one flat list of `nodes`, and its `outputs`."""

    def __init__(self, trace: TracedModel, sizes: Sizes) -> None:
        self.nodes: list[Node] = []
        self._trace, self._sizes = trace, sizes
        self._size_nodes: dict[sympy.Expr, Node] = {}
        self._templates: dict[Template, _Lowered] = {}
        self._layer = -1  # what comes before the first layer joins it in the end
        program = trace.program
        sources = [(Kind.STATE, name) for name in trace.state_names]
        remaining = iter([*sources, *((Kind.INPUT, n) for n in range(len(sizes.input_shapes)))])
        arguments = []
        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, placeholder in zip(
            program.graph_signature.input_specs, placeholders, strict=True
        ):
            if spec.target is None:
                source: tuple[Kind, Any] = next(remaining)
            else:
                source = _constant_source(program.constants[spec.target], trace.parameters)
            arguments.append(self._add(Node(*source), placeholder))
        self._state_nodes = {node.target: node for node in arguments if node.kind is Kind.STATE}
        self.outputs: list[Any] = self._inline(program.graph_module, arguments, ())
        for node in self.nodes:
            node.layer = max(node.layer, 0)
        # The program outlives this, and would keep the stand-ins' pools.
        program.constants.clear()
        for placeholder in placeholders:
            if isinstance(example := placeholder.meta.get("val"), FakeTensor):
                example.constant = None

    def _inline(self, module: fx.GraphModule, arguments: Any, regions: tuple[Region, ...]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for old in module.graph.nodes:
            args, kwargs = map_nodes(values.__getitem__, [old.args, old.kwargs], fx.Node)
            if old.op == "output":
                return args[0]
            if old.op == "get_attr":
                values[old] = operator.attrgetter(old.target)(module)
            elif old.op != "placeholder":
                values[old] = self._call(old, args, kwargs, regions)

    def _call(self, old: fx.Node, args: Any, kwargs: Any, regions: tuple[Region, ...]) -> Any:
        target, example = old.target, old.meta.get("val")
        name = getattr(target, "__name__", "")
        if target is LAYER_MARK:
            self._layer = args[0]
            return None
        if target is REPEAT_MARK:
            return self._follow_mark(self._trace.marks[args[0]], args[1], regions)
        if name == "wrap_with_set_grad_enabled":
            # An enabled region restores what the caller had, which is off in evaluation.
            outer = tuple(region for region in regions if region[0] is not torch.no_grad)
            return self._inline(
                args[1], args[2:], outer if args[0] else (*outer, (torch.no_grad, ()))
            )
        if name == "wrap_with_autocast":
            return self._inline(args[4], args[5:], (*regions, (torch.autocast, tuple(args[:4]))))
        if name.startswith("_assert_tensor_metadata"):
            return None
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if isinstance(example, torch.SymInt) and self._sizes.knows(self._sizes.expression(example)):
            return self._size(example)
        if target is EAGER_CALL:
            target = self._trace.eager_calls[args[0]]
            shapes = [list(map(self._size, like.shape)) for like in example or ()]
            args = [args[1], args[2], shapes]
        elif target is aten.view.default:
            target = aten.reshape.default  # a transfer can change the strides that a view needs
        elif name.startswith("squeeze.") and isinstance(args[0], Node) and args[0].shape:
            target, args = aten.squeeze.dims, [args[0], _squeezed_dims(args)]
        node = Node(Kind.CALL, target, args, kwargs, self._layer, regions)
        first = old.all_input_nodes[0].meta.get("val") if old.all_input_nodes else None
        if all(isinstance(t, Tensor) and t.layout == torch.strided for t in (example, first)):
            node.shares_storage = example.untyped_storage() is first.untyped_storage()  # type: ignore
        return self._add(node, old)

    def _follow_mark(
        self, mark: Template | Repeat, nodes: list[Node], regions: tuple[Region, ...]
    ) -> list[Node]:
        if isinstance(mark, Repeat):
            return self._copy(mark, nodes, regions)
        if begun := self._templates.get(mark):
            self._templates[mark] = begun._replace(end=len(self.nodes), results=nodes)
        else:
            self._templates[mark] = _Lowered(len(self.nodes), regions, nodes)
        return []

    def _copy(
        self, repeat: Repeat, arguments: list[Node], regions: tuple[Region, ...]
    ) -> list[Node]:
        """Adds a template's nodes again, for other arguments and state. Gives the results."""
        template, first_layer = self._templates[repeat.template], repeat.template.first_layer
        copies = dict(zip(template.arguments, arguments, strict=True))

        def copy_of(node: Node) -> Node:
            if node in copies:
                return copies[node]
            if node.kind is Kind.CALL or regions != template.regions:
                raise Untraceable("a repeated block depends on more than its arguments")
            if node.kind is not Kind.STATE:
                return node
            if (name := repeat.names.get(node.target, node.target)) not in self._state_nodes:
                self._state_nodes[name] = replace(node, target=name)
                self.nodes.append(self._state_nodes[name])
            return self._state_nodes[name]

        for node in self.nodes[template.first : template.end]:
            if node.kind is Kind.CALL:
                if node.layer >= first_layer:
                    self._layer = node.layer + repeat.first_layer - first_layer
                args, kwargs = map_nodes(copy_of, [node.args, node.kwargs])
                copies[node] = replace(node, args=args, kwargs=kwargs, layer=self._layer)
                self.nodes.append(copies[node])
        if repeat.template.layers:
            self._layer = repeat.first_layer + len(repeat.template.layers) - 1
        return list(map(copy_of, template.results))

    def _size(self, size: Any) -> Any:
        expression = self._sizes.expression(size)
        if expression.is_number:
            return int(expression)
        if expression not in self._size_nodes:
            self._size_nodes[expression] = Node(Kind.SIZE, expression)
            self.nodes.append(self._size_nodes[expression])
        return self._size_nodes[expression]

    def _add(self, node: Node, old: fx.Node) -> Node:
        if isinstance(example := old.meta.get("val"), Tensor):
            node.shape = tuple(map(self._sizes.expression, example.shape))
            node.dtype = example.dtype
        self.nodes.append(node)
        return node


def _constant_source(value: Any, parameters: dict[int, str]) -> tuple[Kind, Any]:
    if id(value) in parameters:
        return Kind.STATE, parameters[id(value)]
    if isinstance(value, Tensor) and value.requires_grad:
        raise Untraceable(
            f"it uses a tensor of shape {list(value.shape)} that needs a gradient, but was no "
            "parameter of the model when LoftNN got it"
        )
    return Kind.CONSTANT, value


def _squeezed_dims(args: list[Any]) -> list[int]:
    """The dimensions that `squeeze` drops on the whole batch, so a one-row piece keeps its rows."""
    shape = args[0].shape
    dims = range(len(shape)) if len(args) == 1 else args[1]
    return [dim for dim in ([dims] if isinstance(dims, int) else dims) if shape[dim] == 1]
