"""A captured model: its layers, its operations, and where it can be cut."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from loftnn.graph.aliasing import Aliases
from loftnn.graph.eager import EagerCall, SizesUnclear
from loftnn.graph.flow import FlowAnalysis, TransferMode
from loftnn.graph.nodes import Kind, Lowering, Node, nodes_in
from loftnn.graph.rectified import rectified_nodes
from loftnn.graph.sizes import ACROSS_ROWS, ROWS, Sizes
from loftnn.graph.state import ModelState
from loftnn.graph.tracing import TracedModel
from loftnn.graph.trial import Trial


class Graph:
    """A model's forward pass as a list of nodes, each in a numbered layer.

    `whole` has the modules that run eagerly, and `blocked_cuts` the layers at which no stage can
    start, each with the reason.
    """

    def __init__(
        self, state: ModelState, trace: TracedModel, trial: Trial, whole: dict[nn.Module, str]
    ) -> None:
        self.state, self.whole = state, whole
        self._untraceable = set(trial.untraceable)
        self.layers = trace.layers or [state.model]
        self.output_structure, self._output_leaves = trace.output_structure, trace.output_leaves
        self.first_layers = {v.callee: v.first_layer for v in reversed(trial.records)}

        batched, self.input_names = trial.batch.batched_tensors, trial.batch.names(state.model)
        inputs = trace.program.graph.find_nodes(op="placeholder")[-len(batched) :]
        self.sizes = Sizes([node.meta["val"] for node in inputs], batched)
        if not all(self.sizes.knows(size) for shape in self.sizes.input_shapes for size in shape):
            raise SizesUnclear
        lowered = Lowering(trace, self.sizes)
        self.aliases = Aliases(lowered.nodes, lowered.outputs)
        self.nodes, self.outputs = self.aliases.nodes, self.aliases.outputs
        self.rectified = rectified_nodes(self.nodes)
        self.written_state = trial.written_buffers | {
            node.target
            for node in self.nodes
            if node.kind is Kind.STATE and self.aliases.last_write(node) is not None
        }
        changing = {*state.parameters, *self.written_state}
        self.travel = FlowAnalysis(self.aliases, self.sizes, batched, changing).travel
        self._eager_state = {
            call: {*state.within(call.record.callee), *call.record.state_used}
            & state.first_name.keys()
            for call in trace.eager_calls
            if isinstance(call.record.callee, nn.Module)
        }
        self.users: dict[Node, set[int]] = defaultdict(set)  # the layers that read a node
        for node in self.nodes:
            if self.travel[node] is not TransferMode.LOCAL:
                for used in node.inputs():
                    self.users[used].add(node.layer)
        for node in nodes_in(self.outputs):
            self.users[node].add(len(self.layers) - 1)
        self.blocked_cuts = self._find_blocked_cuts()

    def layer_name(self, number: int) -> str:
        return self.state.module_names[self.layers[number]]

    def layer_keys(self) -> list[tuple[nn.Module, int]]:
        """For each layer, its module and which call of that module it is.

        Unlike its number, this identifies a layer in a capture that has more or fewer.
        """
        calls: Counter[nn.Module] = Counter()
        keys = []
        for module in self.layers:
            keys.append((module, calls[module]))
            calls[module] += 1
        return keys

    def state_of(self, node: Node) -> set[str]:
        """The names of the parameters and buffers that a node is, or that its eager module uses."""
        if node.kind is Kind.STATE:
            return {node.target} & self.state.first_name.keys()
        return self._eager_state.get(node.target, set()) if node.kind is Kind.CALL else set()

    def is_repeatable(self, node: Node) -> bool:
        """Whether running a node again changes only buffers: no hook, attribute or parameter."""
        if self.written_state.intersection(self.state_of(node), self.state.parameters):
            return False
        callee = node.target.record.callee if isinstance(node.target, EagerCall) else None
        return not isinstance(callee, nn.Module) or self._untraceable.isdisjoint(callee.modules())

    def build_output(self, computed: Sequence[Any]) -> Any:
        """Puts the last stage's results back into the structure that the model returns."""
        values = iter(computed)
        return self.output_structure.build(
            next(values) if leaf is Tensor else leaf for leaf in self._output_leaves
        )

    def output_row_dims(self) -> tuple[int | None, ...]:
        """For each leaf of the output, its dimension of samples; see `ModelOutline`."""
        computed, dims = iter(self.outputs), []
        for leaf in self._output_leaves:
            shape = getattr(next(computed), "shape", None) if leaf is Tensor else None
            growing = [n for n, size in enumerate(shape or ()) if size.has(ROWS)]
            ragged = [n for n, size in enumerate(shape or ()) if not self.sizes.knows(size)]
            dims.append(ACROSS_ROWS if growing[1:] else min([*growing, *ragged], default=None))
        return tuple(dims)

    def cuts_needing_equal_shares(self) -> set[int]:
        """The layers at which a stage can start only with the same shares as the stages before."""
        return {
            cut
            for node, users in self.users.items()
            if self.travel[node] is TransferMode.RIGID
            for cut in range(node.layer + 1, max(users) + 1)
        }

    def _find_blocked_cuts(self) -> dict[int, str]:
        blocked: dict[int, str] = {}
        live_views: Counter[tuple[Node, int]] = Counter()
        state_users: dict[str, set[int]] = defaultdict(set)
        for node in self.nodes:
            users = self.users.get(node, set())
            for name in self.state_of(node) & self.written_state:
                state_users[name] |= users if node.kind is Kind.STATE else {node.layer}
            last_write = self.aliases.last_write(node)
            if users and last_write is not None and node.kind is not Kind.STATE:
                for cut in range(node.layer + 1, min(max(users), last_write) + 1):
                    live_views[self.aliases.group(node), cut] += 1
            if isinstance(node.target, EagerCall):
                record = node.target.record
                for offset in range(1, record.end_layer - record.first_layer):
                    reason = self.whole.get(record.callee, "it is a custom autograd function")  # type: ignore
                    blocked[node.layer + offset] = f"{node.target.name} runs whole, as {reason}"
        for (_, cut), count in live_views.items():
            if count > 1:
                blocked.setdefault(cut, "two views of one tensor cross, and one is written later")
        for name, users in state_users.items():
            for cut in range(min(users, default=0) + 1, max(users, default=0) + 1):
                blocked.setdefault(cut, f"{name!r} changes in forward, and both sides use it")
        return blocked
