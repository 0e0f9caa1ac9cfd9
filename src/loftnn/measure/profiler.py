"""Timing a model block by block, on stand-in weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftnn.cluster import Array
from loftnn.graph.cutting import Cutting
from loftnn.graph.deferred import Deferred
from loftnn.graph.flow import Travel
from loftnn.graph.graph import Graph
from loftnn.graph.inputs import Batch
from loftnn.graph.nodes import Node
from loftnn.graph.sandbox import StandIns
from loftnn.graph.state import ModelState
from loftnn.measure.devices import clock
from loftnn.planning.costs import Crossing, Timings
from loftnn.trees import flatten

_BUDGET_SECONDS = 4.0
_ROW_FACTOR = 3
_REPEATS = 3  # the first warms up


class Profiler:
    """Without a graph, the whole model is one block."""

    def __init__(
        self, state: ModelState, graph: Graph | None, sample: Batch, device: torch.device
    ) -> None:
        self._state, self._sample, self._device = state, sample, device
        self._cutting, self.starts, self.rigid = None, [0], [False]
        self._used: Sequence[set[str]] = [set(state.parameters)]
        if graph is not None:
            self.starts = [n for n in range(len(graph.layers)) if n not in graph.blocked_cuts]
            self._cutting = Cutting(graph, self.starts)
            self._used = self._cutting.state_used
            rigid = graph.rigid_cuts()
            self.rigid = [start in rigid for start in self.starts]
        self._users: dict[Node, list[int]] = {}
        for (_, user), nodes in self._cutting.crossings.items() if self._cutting else ():
            for node in nodes:
                self._users.setdefault(node, []).append(user)
        self.values: list[Crossing] = []  # known after `time`

    def weights(self) -> tuple[list[int], list[int], list[Crossing]]:
        """For each block the bytes of its parameters and of the trainable ones, and the ties."""
        held, trainable, ties = [0] * len(self.starts), [0] * len(self.starts), []
        for name in self._state.parameters:
            tensor = self._state[name]
            size = tensor.numel() * tensor.element_size()
            users = [block for block, used in enumerate(self._used) if name in used]
            if users:
                held[users[0]] += size
                trainable[users[0]] += size * tensor.requires_grad
            if len(users) > 1:
                ties.append(Crossing(users[0], users[1:], 0, size, tensor.requires_grad))
        return held, trainable, ties

    def time(self, least_rows: int, most_rows: int) -> Timings:
        """At growing numbers of rows, for as long as that is quick."""
        frozen = [name for name in self._state.parameters if not self._state[name].requires_grad]
        rows, seconds = [least_rows], []
        with StandIns(self._state, self._device).installed() as tensors:
            for name in frozen:
                tensors[name].requires_grad_(False)
            spent = 0.0
            while True:
                seconds.append(self._time_blocks(rows[-1]))
                spent += _REPEATS * seconds[-1].sum()
                larger = min(most_rows, _ROW_FACTOR * rows[-1])
                expected = _REPEATS * seconds[-1].sum() * larger / rows[-1]
                if larger <= rows[-1] or (len(rows) > 1 and spent + expected > _BUDGET_SECONDS):
                    break
                rows.append(larger)
        return Timings(rows, np.stack(seconds), self._optimizer_seconds_per_byte())

    def _time_blocks(self, rows: int) -> Array:
        live: dict[Node, Any] = {}
        seconds = np.zeros((3, len(self.starts)))
        self.values = []
        for block in range(len(self.starts)):
            runs = [self._run_block(block, rows, live) for _ in range(_REPEATS)]
            seconds[:, block] = np.min([times for times, _ in runs[1:]], 0)
            for name in self._used[block]:
                self._state[name].grad = None
            live = {node: value for node, value in live.items() if max(self._users[node]) > block}
            for node, value in runs[-1][1].items():
                live[node] = value
                self.values.append(self._crossing(block, node, value, rows))
        return seconds

    def _crossing(self, block: int, node: Node, value: Any, rows: int) -> Crossing:
        assert self._cutting is not None
        if not isinstance(value, Tensor):
            return Crossing(block, self._users[node], 0, 8, False)
        whole = self._cutting.graph.travel[node] is Travel.WHOLE
        per_row, fixed = (0, value.nbytes) if whole else (value.nbytes / rows, 0)
        return Crossing(block, self._users[node], per_row, fixed, value.requires_grad)

    def _run_block(
        self, block: int, rows: int, live: dict[Node, Any]
    ) -> tuple[list[float], dict[Node, Any]]:
        deferred, device = Deferred(), self._device
        forward: Callable[[], tuple[dict[Node, Any], Any]]
        if self._cutting is None:
            batch = self._sample.resized(rows, device)
            forward = lambda: ({}, batch.feed(self._state.model))  # noqa: E731
        else:
            code = self._cutting.code(block)
            inputs = self._sample.resized(rows, device, code.inputs_read).tensors
            received = {node: _fresh(live[node]) for node in code.received}
            forward = lambda: code(inputs, received, deferred.swap)  # noqa: E731
        start = clock(device)
        produced, outputs = forward()
        # The caller's loss may count what it sees, so a softmax stands in for it.
        ends = [x.log_softmax(-1) for x in _differentiable(flatten(outputs)[0])]
        forward_end = clock(device)
        roots = [*ends, *_differentiable(produced.values())]
        gradients = [torch.full_like(root, 1 / math.sqrt(root.numel() or 1)) for root in roots]
        with torch.autocast(device.type, enabled=False):
            backward_start = clock(device)
            if roots:
                torch.autograd.backward(roots, gradients)
            inputs_end = clock(device)
            deferred.run()
        times = [forward_end - start, inputs_end - backward_start, clock(device) - inputs_end]
        return times, {node: _detached(value) for node, value in produced.items()}

    def _optimizer_seconds_per_byte(self) -> float:
        parameters = [
            torch.ones(1 << 18, device=self._device, requires_grad=True) for _ in range(8)
        ]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer, seconds = torch.optim.AdamW(parameters), []
        for _ in range(_REPEATS):
            start = clock(self._device)
            optimizer.step()
            seconds.append(clock(self._device) - start)
        return min(seconds) / sum(parameter.nbytes for parameter in parameters)


def _differentiable(values: Any) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def _detached(value: Any) -> Any:
    return (
        value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
    )


class _Source(torch.autograd.Function):
    """A tensor that needs a gradient and may be written to, and whose gradient costs nothing."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


def _fresh(value: Any) -> Any:
    return _Source.apply(value) if isinstance(value, Tensor) else value
