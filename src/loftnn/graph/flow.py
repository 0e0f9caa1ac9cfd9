"""How each value of a graph can get from one stage to another."""

from collections.abc import Sequence
from enum import Enum, auto

import torch

from loftnn.graph.aliasing import Aliases
from loftnn.graph.nodes import Kind, Node
from loftnn.graph.sizes import ROWS, Sizes


class TransferMode(Enum):
    """How a value gets to a later stage, whose ranks may share the samples differently."""

    LOCAL = auto()  # each stage has it, or computes it from its own sizes and buffers
    ROWS = auto()  # one dimension is the samples, so it can be sliced anew for the next stage
    WHOLE = auto()  # the same for every piece, so any rank's copy will do
    RIGID = auto()  # it belongs to one piece, so both stages need the same pieces


_LOOKUPS = ("index", "index_select", "gather", "embedding", "index_put", "index_put_")
_SIZE_ARITHMETIC = ("_operator", "math", "builtins")


def _operation(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _read_for_values(node: Node) -> list[Node]:
    """The inputs whose contents matter, and not only their shape or dtype."""
    name, inputs = _operation(node), list(node.inputs())
    if name.startswith("new_") or name.endswith("_like"):
        return inputs[1:]
    return inputs[:1] if name.endswith("_as") else inputs


def _is_pure(node: Node) -> bool:
    target = node.target
    if tags := getattr(target, "tags", None):
        return target.namespace == "aten" and torch.Tag.nondeterministic_seeded not in tags
    return (
        getattr(target, "namespace", None) == "aten"
        or getattr(target, "__module__", None) in _SIZE_ARITHMETIC
        or _operation(node).startswith("sym_")
    )


class FlowAnalysis:
    """Finds each node's `TransferMode`.

    `batched` tells which inputs have a row for each sample, and `changing` names the state that
    differs from step to step.
    """

    def __init__(
        self, aliases: Aliases, sizes: Sizes, batched: Sequence[bool], changing: set[str]
    ) -> None:
        self.travel: dict[Node, TransferMode] = {}
        fixed: set[Node] = set()  # follows from sizes and constants
        per_piece: set[Node] = set()  # differs between pieces
        numbered: set[Node] = set()  # holds row numbers, which start anew in each piece
        for node in aliases.nodes:
            if node.kind is not Kind.CALL:
                self.travel[node] = TransferMode.LOCAL
                if (node.kind is Kind.INPUT and batched[node.target]) or (
                    node.kind is Kind.SIZE and node.target.has(ROWS)
                ):
                    per_piece.add(node)
                changes = node.kind is Kind.STATE and node.target in changing
                if node.kind is not Kind.INPUT and not changes and aliases.last_write(node) is None:
                    fixed.add(node)
                continue
            read, name, shape = _read_for_values(node), _operation(node), node.shape or ()
            with_rows = [size for size in shape if size.has(ROWS)]
            ragged = not all(map(sizes.knows, shape))
            if with_rows or not per_piece.isdisjoint(read):
                per_piece.add(node)
            sources = read[:1] if name in _LOOKUPS else read
            if (name == "arange" and with_rows) or not numbered.isdisjoint(sources):
                numbered.add(node)

            if (
                fixed.issuperset(node.inputs())
                and _is_pure(node)
                and aliases.last_write(node) is None
            ):
                fixed.add(node)
                self.travel[node] = TransferMode.LOCAL
            elif node not in per_piece:
                self.travel[node] = TransferMode.WHOLE
            elif with_rows == [ROWS] and not ragged and node not in numbered:
                self.travel[node] = TransferMode.ROWS
            else:
                self.travel[node] = TransferMode.RIGID
