"""One piece on its way through a stage: what it receives, sends on, and gets back."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import LoftError
from loftnn.graph.flow import TransferMode
from loftnn.graph.graph import Graph
from loftnn.graph.nodes import Node
from loftnn.graph.sizes import ROWS
from loftnn.runtime.cut_codec import Supports
from loftnn.runtime.loss_reduction import Reduced

Peer = tuple[int, int]  # a rank, and one of its stages


def _row_dim(node: Node) -> int:
    assert node.shape is not None
    return node.shape.index(ROWS)


@dataclass
class Piece:
    """One rank's rows of a microbatch. A peer gets gradients if something it sent needs one."""

    rows: range
    produced: dict[Node, Any] = field(default_factory=dict)
    reductions: dict[Node, Reduced] = field(default_factory=dict)  # of the scalars that cross
    outputs: Any = None  # while they wait for the gradient of a gathered loss
    roots: list[Tensor] = field(default_factory=list)
    root_gradients: list[Tensor] = field(default_factory=list)
    sent: dict[Peer, list[Tensor]] = field(default_factory=dict)
    received: dict[Peer, list[Tensor]] = field(default_factory=dict)
    supports: dict[Peer, Supports] = field(default_factory=dict)  # of those sent or received
    _parts: dict[Node, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def outgoing(
        self, graph: Graph, nodes: Sequence[Node], peer: Peer, rows: range, first: bool
    ) -> tuple[dict[Node, Any], list[bool]]:
        """The values for `peer`, which takes `rows`, and whether each needs a gradient.

        Only its first sender includes values that are the same for all pieces.
        """
        values = {}
        for node in nodes:
            value, travel = self.produced[node], graph.travel[node]
            if travel is TransferMode.ROWS and rows != self.rows:
                value = value.narrow(_row_dim(node), rows.start - self.rows.start, len(rows))
            if travel is not TransferMode.WHOLE or first:
                values[node] = value
        needs = [isinstance(value, Tensor) and value.requires_grad for value in values.values()]
        self.sent[peer] = list(itertools.compress(values.values(), needs))
        return values, needs

    def incoming(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        peer: Peer,
        rows: range,
        values: list[Any],
        needs: list[bool],
    ) -> None:
        first = rows.start == self.rows.start
        nodes = [node for node in nodes if graph.travel[node] is not TransferMode.WHOLE or first]
        if len(nodes) != len(values) or not all(map(_fits, nodes, values)):
            raise LoftError(
                f"Rank {peer[0]} sent other values over the cut than this rank expects, so the two "
                "captured the model differently. Use the same model code, settings and "
                "versions of torch on all ranks."
            )
        self.received[peer] = []
        for node, value, need in zip(nodes, values, needs, strict=True):
            if need:
                self.received[peer].append(value.requires_grad_())
            self._parts[node].append(value)

    def assemble(self, graph: Graph) -> dict[Node, Any]:
        """Each received value, joined over the ranks that sent parts of it."""
        values = {}
        while self._parts:
            node, parts = self._parts.popitem()
            value = torch.cat(parts, _row_dim(node)) if len(parts) > 1 else parts[0]
            if isinstance(value, Tensor):
                if value.dtype != node.dtype and not torch.is_autocast_enabled(value.device.type):
                    value = value.to(node.dtype)  # autocast is on for the sender's device alone
                if value.is_leaf and value.requires_grad and graph.aliases.last_write(node):
                    value = value.clone()  # autograd refuses writes to a leaf
            values[node] = value
        return values

    def add_gradients(self, peer: Peer, gradients: Sequence[Tensor | None]) -> None:
        for root, gradient in zip(self.sent.pop(peer), gradients, strict=True):
            if gradient is not None:
                self.roots.append(root)
                self.root_gradients.append(gradient)

    def backward(self) -> None:
        roots, gradients = self.roots, self.root_gradients
        self.roots, self.root_gradients, self.produced = [], [], {}
        if roots:
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, gradients)


def _fits(node: Node, value: Any) -> bool:
    if node.shape is None or not isinstance(value, Tensor):
        return node.shape is None and not isinstance(value, Tensor)
    return len(node.shape) == value.dim() and all(
        not size.is_number or size == actual
        for size, actual in zip(node.shape, value.shape, strict=True)
    )
