"""Cutting a graph into stages."""

import bisect
import difflib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loftnn.errors import PlanError
from loftnn.graph.codegen import generate
from loftnn.graph.deferred import DEFERRABLE_OPS
from loftnn.graph.flow import TransferMode
from loftnn.graph.graph import Graph
from loftnn.graph.nodes import Kind, Node, map_nodes, nodes_in
from loftnn.graph.sizes import shapes_of


def call_directly(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The `swap` that changes nothing: it runs the operation as it is."""
    return operation(*args, **kwargs)


@dataclass(frozen=True)
class StageCode:
    """One stage's forward pass, as generated code."""

    graph: Graph
    received: list[Node]
    sent: list[Node]
    sources: list[Node]  # the inputs, state, sizes and constants that it reads
    function: Callable[..., list[Any]]
    first_layer: int
    repeatable: bool  # whether it may run again, for recomputation
    written_state: set[str]

    def writes_to(self, node: Node) -> bool:
        """Whether this stage or a later one writes to the node's memory."""
        last_write = self.graph.aliases.last_write(node)
        return last_write is not None and last_write >= self.first_layer

    @property
    def inputs_read(self) -> set[int]:
        """The indices of the input tensors whose values it reads. The rest give only shapes."""
        return {node.target for node in self.sources if node.kind is Kind.INPUT}

    def __call__(
        self, inputs: Sequence[Tensor], received: dict[Node, Any], swap: Any = None
    ) -> tuple[dict[Node, Any], list[Any]]:
        """Runs the stage. Returns the values for later stages, and the model's outputs if last."""
        expressions = tuple(node.target for node in self.sources if node.kind is Kind.SIZE)
        sizes = iter(self.graph.sizes.evaluate(expressions, shapes_of(inputs)))
        values = [received[node] for node in self.received]
        for node in self.sources:
            if node.kind is Kind.STATE:
                values.append(self.graph.state[node.target])
            elif node.kind is Kind.INPUT:
                values.append(inputs[node.target])
            else:
                values.append(next(sizes) if node.kind is Kind.SIZE else node.target)
        results = self.function(values, swap or call_directly)
        return dict(zip(self.sent, results, strict=False)), results[len(self.sent) :]


class Partition:
    """A graph cut into stages that begin at the layers in `starts`.

    `code(stage)` gives a stage's `StageCode`, `crossings` the values that go between each pair of
    stages, and `state_used` the names of each stage's parameters and buffers. Code that is
    `compiled` goes through the model's `torch.compile`, and swaps no operation.
    """

    def __init__(self, graph: Graph, starts: Sequence[int], compiled: bool = False) -> None:
        self.graph, self.starts, self.compiled = graph, list(starts), compiled
        self._order = {node: place for place, node in enumerate(graph.nodes)}
        own: list[list[Node]] = [[] for _ in starts]
        for node in graph.nodes:
            if graph.travel[node] is not TransferMode.LOCAL:
                own[self._stage_of(node)].append(node)
        crossings: dict[tuple[int, int], list[Node]] = defaultdict(list)
        self._nodes: list[list[Node]] = []
        for stage, nodes in enumerate(own):
            needed = set(nodes)
            pending = [used for node in nodes for used in node.inputs()]
            pending += nodes_in(graph.outputs) if stage == len(starts) - 1 else []
            while pending:
                if (node := pending.pop()) not in needed:
                    needed.add(node)
                    pending += node.inputs() if graph.travel[node] is TransferMode.LOCAL else []
            self._nodes.append(sorted(needed, key=self._order.__getitem__))
            for node in self._nodes[stage]:
                if self._is_received(node, stage):
                    crossings[self._stage_of(node), stage].append(node)
        self.crossings = dict(crossings)
        self.state_used = [set().union(*map(graph.state_of, nodes)) for nodes in self._nodes]
        self.code = functools.cache(self._code)

    def operations(self, stage: int) -> str:
        """A key that is equal for stages with the same operations on the same shapes and dtypes."""

        def form(node: Node) -> object:
            trains = node.kind is Kind.STATE and self.graph.state[node.target].requires_grad
            return node.shape, node.dtype, trains

        calls = [
            (id(node.target), map_nodes(form, [node.args, node.kwargs]), node.regions)
            for node in self._nodes[stage]
            if node.kind is Kind.CALL and not self._is_received(node, stage)
        ]
        return repr(calls)

    def _stage_of(self, node: Node) -> int:
        return bisect.bisect_right(self.starts, node.layer) - 1

    def _is_received(self, node: Node, stage: int) -> bool:
        return self.graph.travel[node] is not TransferMode.LOCAL and self._stage_of(node) != stage

    def _code(self, stage: int) -> StageCode:
        nodes = self._nodes[stage]
        received = [node for node in nodes if self._is_received(node, stage)]
        sources = [node for node in nodes if node.kind is not Kind.CALL]
        body = [n for n in nodes if n.kind is Kind.CALL and not self._is_received(n, stage)]
        leaving = (crossing for (source, _), crossing in self.crossings.items() if source == stage)
        sent = list(dict.fromkeys(itertools.chain.from_iterable(leaving)))
        outputs = self.graph.outputs if stage == len(self.starts) - 1 else []
        compiler = self.graph.state.compile if self.compiled else None
        swappable = set() if compiler else DEFERRABLE_OPS
        function = generate([*received, *sources], body, [*sent, *outputs], swappable)
        function = compiler(function) if compiler else function
        repeatable = all(map(self.graph.is_repeatable, [*sources, *body]))
        written = self.state_used[stage] & self.graph.written_state
        return StageCode(
            self.graph, received, sent, sources, function, self.starts[stage], repeatable, written
        )


def resolve_starts(graph: Graph, starts: Sequence[int | str]) -> list[int]:
    """Turns the stages' starts, numbers or module names, into checked layer numbers."""
    numbers = [_layer_number(graph, start) for start in starts]
    labels = [
        f"{start!r} (layer {number})" if isinstance(start, str) else f"layer {number}"
        for start, number in zip(starts, numbers, strict=True)
    ]
    if numbers[0] != 0:
        raise PlanError(f"The first stage starts at {labels[0]}. It must start at layer 0.")
    if any(later <= earlier for earlier, later in itertools.pairwise(numbers)):
        raise PlanError(
            f"The stages start at {', '.join(labels)}. Each must start after the one before: "
            f"give rising split points from 1 to {len(graph.layers) - 1}."
        )
    return numbers


def _layer_number(graph: Graph, start: int | str) -> int:
    count = len(graph.layers)
    if isinstance(start, int):
        if start >= count:
            raise PlanError(
                f"There is no layer {start}: the model has {count}, so split points run from 1 to "
                f"{count - 1}. loftnn.layers(model, X) lists them."
            )
        return start
    modules = dict(graph.state.model.named_modules(remove_duplicate=False))
    if start not in modules:
        close = difflib.get_close_matches(start, modules, 3) or list(modules)[1:4]
        raise PlanError(
            f"The model has no module {start!r}. Did you mean {' or '.join(map(repr, close))}? "
            "loftnn.layers(model, X) lists the layers."
        )
    # A ModuleList is never called itself.
    called = [m for m in modules[start].modules() if m in graph.first_layers]
    if not called or graph.first_layers[called[0]] >= count:
        raise PlanError(
            f"The model never calls {start!r} as a layer, so no stage can start there. "
            "loftnn.layers(model, X) lists the layers."
        )
    if called[0] is modules[start]:
        return graph.first_layers[called[0]]
    return min(graph.first_layers[module] for module in called)


def translate_starts(graph: Graph, base: Graph, starts: Sequence[int]) -> list[int]:
    """Translates `starts` from the layers of `base` to those of another capture of the model."""
    stage_of = {key: bisect.bisect_right(starts, n) - 1 for n, key in enumerate(base.layer_keys())}
    stages = list(itertools.accumulate((stage_of.get(key, 0) for key in graph.layer_keys()), max))
    return [bisect.bisect_left(stages, stage) for stage in range(len(starts))]


def check_cuts(partition: Partition, shares: Sequence[Sequence[float]]) -> None:
    """Raises if a cut would change the result, and names the nearest layers where none would."""
    graph = partition.graph

    def refuse(cut: int, reason: str, unusable: set[int], remedy: str = "") -> PlanError:
        usable = sorted(set(range(1, len(graph.layers))) - unusable, key=lambda n: abs(n - cut))
        nearest = ", ".join(f"{n} ({graph.layer_name(n)})" for n in sorted(usable[:3]))
        instead = f"Cut at one of these layers: {nearest}" if usable else "Use one stage"
        name = graph.layer_name(min(cut, len(graph.layers) - 1))
        return PlanError(
            f"No stage can start at layer {cut} ({name}): {reason}. {instead}{remedy}."
        )

    for cut in partition.starts[1:]:
        if cut in graph.blocked_cuts:
            raise refuse(cut, graph.blocked_cuts[cut], set(graph.blocked_cuts))
    fractions = [[share / sum(stage) for share in stage] for stage in shares]
    for (source, target), nodes in partition.crossings.items():
        rigid = [node for node in nodes if graph.travel[node] is TransferMode.RIGID]
        if rigid and fractions[source] != fractions[target]:
            raise refuse(
                partition.starts[target],
                f"a value of shape {list(rigid[0].shape or ())} crosses from layer "
                f"{rigid[0].layer}, and it cannot be sliced by samples for other shares",
                set(graph.blocked_cuts) | graph.cuts_needing_equal_shares(),
                f", or give stages {source} and {target} the same number of ranks and shares",
            )
