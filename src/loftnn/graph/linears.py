"""The `Linear` layers of a graph whose output features can be split over ranks."""

from collections import Counter, defaultdict
from typing import Any

import torch

from loftnn.graph.graph import Graph
from loftnn.graph.nodes import Kind, Node, nodes_in

Linear = tuple[str | None, list[Node]]  # the name of its bias, and its calls


def find_linears(graph: Graph) -> dict[str, Linear]:
    """The shardable linear layers, by the name of the weight.

    A layer counts only if nothing but its own calls uses its weight or its bias.
    """
    parameters = set(graph.state.parameters) - graph.written_state

    def name_of(value: object) -> str | None:
        is_state = isinstance(value, Node) and value.kind is Kind.STATE
        return value.target if is_state and value.target in parameters else None  # type: ignore[attr-defined]

    calls: dict[tuple[str, str | None], list[Node]] = defaultdict(list)
    elsewhere = set(map(name_of, nodes_in(graph.outputs)))
    for node in (node for node in graph.nodes if node.kind is Kind.CALL):
        used = list(node.inputs())
        if node.target is torch.ops.aten.linear.default and not node.kwargs:
            padded: list[Any] = [*node.args, None]
            x, weight, bias = padded[:3]
            name = name_of(weight)
            if (
                name
                and len(weight.shape) == 2
                and (bias is None or (name_of(bias) and bias.shape == weight.shape[:1]))
            ):
                calls[name, name_of(bias)].append(node)
                used = [x]
        elsewhere |= {*map(name_of, used), *graph.state_of(node)}
    names = Counter(name for pair in calls for name in pair if name)
    return {
        weight: (bias, found)
        for (weight, bias), found in calls.items()
        if all(name not in elsewhere and names[name] == 1 for name in (weight, bias) if name)
    }
