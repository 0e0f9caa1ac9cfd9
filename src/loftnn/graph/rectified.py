"""Finding the values whose zeros come from a ReLU, which erases any gradient at those places."""

from collections.abc import Sequence

import torch

from loftnn.graph.aliasing import after_write
from loftnn.graph.nodes import Node

_aten = torch.ops.aten
_RELUS = {_aten.relu.default, _aten.relu_.default}
# Each value that these give is one of their input's, and its gradient goes to that one alone.
_SELECTING = {
    *(getattr(_aten, f"max_pool{dims}d").default for dims in (1, 2, 3)),
    *(getattr(_aten, name).default for name in ("view", "reshape", "permute", "contiguous")),
    _aten.flatten.using_ints,
    _aten.transpose.int,
}


def rectified_nodes(nodes: Sequence[Node]) -> set[Node]:
    """The results of ReLUs, and what is only picked from those.

    After a write a value has a new node, which is among them only if a ReLU has written all of it.
    """
    found = set[Node]()
    for node in nodes:
        if node.target is after_write:
            written, write = node.args
            is_found = _is_relu(write) and write.args[0] is written
        else:
            is_found = _is_relu(node) or (node.target in _SELECTING and node.args[0] in found)
        if is_found:
            found.add(node)
    return found


def _is_relu(node: Node) -> bool:
    """One that writes in place while autograd is off lets every gradient pass."""
    return node.target in _RELUS and all(region[0] is not torch.no_grad for region in node.regions)
