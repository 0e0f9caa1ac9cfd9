"""A model as a sequence of blocks that can run one at a time."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.nodes import Node
from loftnn.graph.partition import Partition
from loftnn.graph.state import ModelState
from loftnn.trees import tensors_in

Values = dict[Node, Any]


class Blocks:
    """A model cut at every possible place. A block is the layers from one cut to the next.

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
            self.starts = [n for n in range(len(graph.layers)) if n not in graph.blocked_cuts]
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

    def received(self, block: int) -> list[Node]:
        """The values that a block takes from earlier blocks."""
        return self._partition.code(block).received if self._partition else []

    def timing_key(self, block: int, live: Values) -> Hashable:
        """A key that is equal for two blocks which do the same work, and so take equally long."""
        if self._partition is None or block == len(self) - 1:  # the last one has the loss
            return block
        tracked = tuple(getattr(live[n], "requires_grad", False) for n in self.received(block))
        return self._partition.operations(block), tracked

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
