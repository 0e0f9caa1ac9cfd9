"""Tracking in-place writes and the views that see them, since a cut turns views into copies."""

import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

from loftnn.graph.eager import EagerCall
from loftnn.graph.nodes import Kind, Node, map_nodes, nodes_in


def after_write(value: Any, _write: Any) -> Any:
    """Returns `value`. As a node, it names a tensor after an in-place write to it.

    The new name belongs to the stage that wrote, so that is the stage which sends it on.
    """
    return value


class Aliases:
    """Groups the nodes that may share memory, and renames values after each write to them.

    `nodes` and `outputs` are the graph with those renamings.
    """

    def __init__(self, nodes: list[Node], outputs: list[Any]) -> None:
        self._parent: dict[Node, Node] = {}
        writes = {node: self._join_with_arguments(node) for node in nodes if node.kind is Kind.CALL}
        self._last_write = {
            self.group(target): node.layer for node, targets in writes.items() for target in targets
        }
        last_use = {used: place for place, node in enumerate(nodes) for used in node.inputs()}
        last_use.update(dict.fromkeys(nodes_in(outputs), len(nodes)))
        members: dict[Node, list[Node]] = defaultdict(list)
        newest: dict[Node, Node] = {}
        self.nodes: list[Node] = []

        def current(value: Any) -> Any:
            return map_nodes(lambda node: newest.get(node, node), value)

        for place, node in enumerate(nodes):
            node.args, node.kwargs = current(node.args), current(node.kwargs)
            self.nodes.append(node)
            for group in dict.fromkeys(map(self.group, writes.get(node, ()))):
                members[group] = [m for m in members[group] if last_use.get(m, 0) > place]
                for member in members[group]:
                    args = [current(member), node]
                    newest[member] = replace(
                        member, kind=Kind.CALL, target=after_write, args=args, kwargs={}
                    )
                    newest[member].layer = node.layer
                    self._parent[newest[member]] = group
                    self.nodes.append(newest[member])
            if node.shape is not None and node.kind is not Kind.STATE:
                members[self.group(node)].append(node)
        self.outputs: list[Any] = current(outputs)

    def group(self, node: Node) -> Node:
        """The one node that represents all those which may share memory with `node`."""
        while node in self._parent:
            node = self._parent[node]
        return node

    def last_write(self, node: Node) -> int | None:
        """The last layer that writes to the node's memory, or None if no layer does."""
        return self._last_write.get(self.group(node))

    def _join_with_arguments(self, node: Node) -> list[Node]:
        """Groups a call with the arguments that it may alias, and returns those it writes to."""
        shared, written = [], []
        if isinstance(node.target, EagerCall):
            shared = [node.args[0][index] for index in node.target.record.aliased]
            written = [node.args[0][index] for index in node.target.record.written]
        elif node.target is operator.getitem and node.args[0] in self._parent:
            shared = [node.args[0]]
        elif schema := getattr(node.target, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            for argument in schema.arguments:
                if argument.alias_info is not None:
                    found = list(nodes_in({**given, **node.kwargs}.get(argument.name)))
                    shared += found
                    written += found if argument.alias_info.is_write else []
        if node.shares_storage:  # such as dropout in evaluation, whose schema does not tell
            shared += list(node.inputs())[:1]
        for other in shared:
            if self.group(other) is not self.group(node):
                self._parent[self.group(node)] = self.group(other)
        return written
