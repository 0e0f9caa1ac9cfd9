"""Where a graph reads its raw inputs, before a trainable layer has mixed them."""

from torch import Tensor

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
# These tell the lengths and the order of a text, but not its words.
_MAY_TRAVEL = ("attention_mask", "position_ids")


def raw_layers(graph: Graph) -> list[int]:
    """The layers that read an input, or what was made of one without a trained matrix.

    What has passed a frozen matrix stays raw until it meets something that has passed a trained
    one, as a pretrained model's hidden state does at its first adapter.
    """
    raw, frozen, mixed, layers = set[Node](), set[Node](), set[Node](), {0}
    for node in graph.nodes:
        inputs, matrices = list(node.inputs()), _matrices(graph, node)
        if node.kind is Kind.INPUT:
            if graph.input_names[node.target] not in _MAY_TRAVEL:
                raw.add(node)
        elif any(matrix.requires_grad for matrix in matrices):
            if any(used in raw or used in frozen or used in mixed for used in inputs):
                mixed.add(node)
        elif not raw.isdisjoint(inputs):
            (frozen if matrices else raw).add(node)
        elif not mixed.isdisjoint(inputs):
            mixed.add(node)
        elif not frozen.isdisjoint(inputs):
            frozen.add(node)
        if node in raw or node in frozen:
            layers.update(graph.users.get(node, ()))
    return sorted(layers)


def _matrices(graph: Graph, node: Node) -> list[Tensor]:
    """The weight matrices with which a node mixes its input."""
    names = set()
    if isinstance(node.target, EagerCall):
        names = graph.state_of(node)
    elif getattr(node.target, "__name__", "").startswith(_MIXING):
        names = {used.target for used in node.inputs() if used.kind is Kind.STATE}
    return [graph.state[name] for name in names if graph.state[name].dim() > 1]
