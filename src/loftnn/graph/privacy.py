"""How far into a graph its raw inputs reach, before a trainable layer has mixed them."""

from loftnn.graph.eager import EagerCall
from loftnn.graph.graph import Graph
from loftnn.graph.nodes import Kind, Node

# A learned scale or offset alone would still show the input.
_MIXING = (
    "linear",
    "conv",
    "addmm",
    "mm",
    "matmul",
    "bmm",
    "einsum",
    "embedding",
    "lstm",
    "gru",
    "rnn",
)


def last_raw_layer(graph: Graph) -> int:
    """The last layer that reads an input, or what was made of one without a trained matrix."""
    raw, last = set[Node](), 0
    for node in graph.nodes:
        if node.kind is Kind.INPUT or (
            not raw.isdisjoint(node.inputs()) and not _mixes(graph, node)
        ):
            raw.add(node)
            last = max(last, *graph.users.get(node, [0]))
    return last


def _mixes(graph: Graph, node: Node) -> bool:
    if isinstance(node.target, EagerCall):
        names = graph.state_of(node)
    elif getattr(node.target, "__name__", "").startswith(_MIXING):
        names = {used.target for used in node.inputs() if used.kind is Kind.STATE}
    else:
        return False
    return any(graph.state[name].requires_grad and graph.state[name].dim() > 1 for name in names)
