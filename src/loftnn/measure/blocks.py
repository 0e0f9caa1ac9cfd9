"""A model as a sequence of blocks that can run one at a time."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.flow import TransferMode
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.nodes import Node
from loftnn.graph.partition import Partition
from loftnn.graph.sizes import shapes_of
from loftnn.graph.state import ModelState
from loftnn.trees import tensors_in

Values = dict[Node, Any]

MOST_BLOCKS = 160  # more would slow down measuring and planning, and gain next to nothing
_MEASURED = 3  # of the blocks that are alike


class Blocks:
    """A model cut wherever a planner may cut it. A block is the layers from one cut to the next.

    Without a graph the whole model is one block. `loss` is a loss function and its targets. A
    caller's function may count what it sees, so it can be left out, and a softmax stands in for it.
    """

    def __init__(
        self,
        state: ModelState,
        graph: Graph | None,
        sample: Batch,
        device: torch.device,
        loss: tuple[Callable[[Any, Any], Tensor], Batch] | None = None,
    ) -> None:
        self.state, self.graph, self.sample = state, graph, sample
        self.device, self.loss = device, loss
        self.starts, self.rigid, self.layer_names = [0], [False], ["the model"]
        self.state_used: Sequence[set[str]] = [set(state.parameters)]
        self.users: dict[Node, list[int]] = {}
        self._partition = None
        if graph is not None:
            self.layer_names = list(map(graph.layer_name, range(len(graph.layers))))
            self.starts = _starts(graph, sample)
            rigid = graph.cuts_needing_equal_shares()
            self.rigid = [start in rigid for start in self.starts]
            self._partition = Partition(graph, self.starts)
            self.state_used = self._partition.state_used
            for (_, user), nodes in self._partition.crossings.items():
                for node in nodes:
                    self.users.setdefault(node, []).append(user)

    def __len__(self) -> int:
        return len(self.starts)

    def recomputable(self) -> list[bool]:
        """For each block, whether it may run a second time in backward."""
        partition = self._partition
        return [partition is not None and partition.code(n).repeatable for n in range(len(self))]

    def weight_bytes(self) -> Array:
        """Each block's bytes of parameters, and of those that train, less its lookups' tables."""
        tables = [set[str]() for _ in self.starts]
        for node in self.graph.nodes if self.graph else ():
            if self.graph and node.target is torch.ops.aten.embedding.default:
                block = bisect.bisect_right(self.starts, node.layer) - 1
                tables[block] |= self.graph.state_of(node.args[0])
        sizes, parameters = np.zeros((2, len(self))), set(self.state.parameters)
        for block, used in enumerate(self.state_used):
            for weight in map(self.state.__getitem__, parameters & used - tables[block]):
                sizes[:, block] += weight.nbytes, weight.nbytes * weight.requires_grad
        return sizes

    def received(self, block: int) -> list[Node]:
        """The values that a block takes from earlier blocks."""
        return self._partition.code(block).received if self._partition else []

    @functools.cached_property
    def alike(self) -> list[list[int]]:
        """The blocks in groups that do the same work, and so take the same time and memory."""
        if (partition := self._partition) is None:
            return [[0]]
        graph, tracked = partition.graph, set[Node]()
        for node in graph.nodes:
            trains = any(self.state[name].requires_grad for name in graph.state_of(node))
            if trains or not tracked.isdisjoint(node.inputs()):
                tracked.add(node)
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for block in range(len(self) - 1):
            code = partition.code(block)
            ends = [*code.received, *code.sent]
            forms = tuple((n.shape, n.dtype, n in tracked) for n in ends)
            known = all(n.shape is not None and all(map(graph.sizes.knows, n.shape)) for n in ends)
            groups[(partition.operations(block), forms) if known else block].append(block)
        return [*groups.values(), [len(self) - 1]]  # the last one has the loss

    @functools.cached_property
    def twins(self) -> dict[int, int]:
        """For each block that need not be measured, an earlier one that stands for it."""
        return {block: group[_MEASURED - 1] for group in self.alike for block in group[_MEASURED:]}

    def walk(self) -> Iterator[tuple[int, Values, Values]]:
        """Yields each block with what it receives, and a dict for the caller to put its results in.

        For one of the `twins`, that dict is filled already, and the caller need not run the block.
        """
        live, kept = Values(), {block: list[Any]() for block in self.twins.values()}
        for block in range(len(self)):
            sent, produced = self._partition.code(block).sent if self._partition else [], Values()
            if block in self.twins:
                produced.update(zip(sent, kept[self.twins[block]], strict=True))
            yield block, {node: live[node] for node in self.received(block)}, produced
            if block in kept:
                kept[block] = [produced[node] for node in sent]
            live = {**self.still_needed(live, block), **produced}

    def still_needed(self, live: Values, block: int) -> Values:
        """The values in `live` that some block after this one reads."""
        return {node: value for node, value in live.items() if max(self.users[node]) > block}

    def forward(
        self, block: int, rows: int, received: Values, swap: Any = None
    ) -> Callable[[], tuple[Values, list[Tensor], list[Tensor]]]:
        """Prepares a block's inputs, and returns a function that runs only its forward pass.

        That function returns the values for later blocks, the model's outputs, and the losses. The
        last two are empty before the last block.
        """
        code = self._partition.code(block) if self._partition else None
        batch = self.sample.resized(rows, self.device, code.inputs_read if code else None)
        targets = self.loss[1].resized(rows, self.device).nest() if self.loss else None

        def run() -> tuple[Values, list[Tensor], list[Tensor]]:
            produced: Values = {}
            if code is None:
                output = batch.call_model(self.state.model)
            else:
                produced, computed = code(batch.tensors, received, swap)
                if block < len(self) - 1:
                    return produced, [], []
                output = code.graph.build_output(computed)
            outputs = tensors_in(output)
            if self.loss:
                return produced, outputs, [self.loss[0](output, targets)]
            return produced, outputs, [x.log_softmax(-1) for x in outputs if x.requires_grad]

        return run


def _starts(graph: Graph, sample: Batch) -> list[int]:
    """The layers at which a block starts. Of too many, it keeps those with no thinner cut nearby.

    In a repeated block those are the same in each repeat.
    """
    starts = np.array([n for n in range(len(graph.layers)) if n not in graph.blocked_cuts])
    if len(starts) <= MOST_BLOCKS:
        return list(map(int, starts))
    crossing = [n for n in graph.users if graph.travel[n] is not TransferMode.LOCAL]
    counts = [math.prod(n.shape or ()) for n in crossing]
    distinct = tuple({n for n in counts if not isinstance(n, int) and graph.sizes.knows(n)})
    values = dict(
        zip(distinct, graph.sizes.evaluate(distinct, shapes_of(sample.tensors)), strict=True)
    )
    changes = np.zeros(len(graph.layers) + 1, dtype=np.int64)
    for node, count in zip(crossing, counts, strict=True):
        size = values.get(count, 1) * (node.dtype.itemsize if node.dtype else 0)
        changes[node.layer + 1] += size
        changes[max(graph.users[node]) + 1] -= size
    sizes = nearby = changes.cumsum()[starts[1:]]
    for _ in range(2 * len(starts) // MOST_BLOCKS + 2):
        padded = np.pad(nearby, 1, "edge")
        nearby = np.minimum(nearby, np.minimum(padded[:-2], padded[2:]))
        if len(kept := starts[1:][sizes == nearby]) < MOST_BLOCKS:
            break
    stride = math.ceil(len(kept) / (MOST_BLOCKS - 1))
    return [0, *map(int, kept[::-stride][::-1])]


def detached(value: Any) -> Any:
    """A block's result without its history. It still needs a gradient if it did."""
    return (
        value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
    )


class _WritableInput(torch.autograd.Function):
    """Copies a tensor into one that needs a gradient and may be written to. Backward is free."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


def writable(value: Any) -> Any:
    """A copy of a value for a block to run on."""
    return _WritableInput.apply(value) if isinstance(value, Tensor) else value
