"""A stage whose forward pass forgets some activations, and computes them again in backward."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from loftnn.graph.deferred import choosing_once
from loftnn.graph.nodes import Kind, Node
from loftnn.graph.partition import Partition, StageCode
from loftnn.graph.state import ModelState


class RecomputingCode:
    """Replaces `cutting.code(stage)`. Each of `segments`, a run of layers, is one checkpoint."""

    def __init__(self, partition: Partition, stage: int, segments: Sequence[range]) -> None:
        graph = self._graph = partition.graph
        self._whole = partition.code(stage)
        self.inputs_read = self._whole.inputs_read
        first, end = [*partition.starts, len(graph.layers)][stage : stage + 2]
        edges = {edge for segment in segments for edge in (segment.start, segment.stop)}
        inner = sorted(n for n in edges if first < n < end and n not in graph.blocked_cuts)
        finer = Partition(
            graph,
            [*partition.starts[: stage + 1], *inner, *partition.starts[stage + 1 :]],
            partition.compiled,
        )
        self._parts = []
        for number, start in enumerate([first, *inner]):
            code = finer.code(stage + number)
            self._parts.append((code, code.repeatable and any(start in run for run in segments)))

    def __call__(
        self, inputs: Sequence[Tensor], received: dict[Node, Any], swap: Any = None
    ) -> tuple[dict[Node, Any], list[Any]]:
        values, outputs = dict(received), []
        for number, (code, recomputed) in enumerate(self._parts):
            given = [values[node] for node in code.received]
            if recomputed and torch.is_grad_enabled():
                produced, outputs = checkpoint(
                    self._run,
                    code,
                    swap and choosing_once(swap),
                    len(inputs),
                    *inputs,
                    *given,
                    use_reentrant=False,
                    context_fn=functools.partial(_buffer_contexts, self._graph.state, code),
                )
            else:
                produced, outputs = self._run(code, swap, len(inputs), *inputs, *given)
            later = (part.received for part, _ in self._parts[number + 1 :])
            needed = {*self._whole.sent, *itertools.chain.from_iterable(later)}
            values = {node: v for node, v in {**values, **produced}.items() if node in needed}
        return {node: values[node] for node in self._whole.sent}, outputs

    def _run(self, code: StageCode, swap: Any, count: int, *values: Any) -> Any:
        # A checkpoint needs its inputs unchanged, so what is written to later is a copy.
        written = self._graph.aliases.last_write
        inputs = list(values[:count])
        for node in code.sources:
            if node.kind is Kind.INPUT and written(node) is not None:
                inputs[node.target] = inputs[node.target].clone()
        received = {
            node: value.clone() if isinstance(value, Tensor) and code.writes_to(node) else value
            for node, value in zip(code.received, values[count:], strict=True)
        }
        return code(inputs, received, swap)


def _buffer_contexts(state: ModelState, code: StageCode) -> tuple[Any, Any]:
    """Contexts for a checkpoint, by which its second pass gets the buffers that the first had."""
    return contextlib.nullcontext(), _EarlierBuffers(state, code.written_state)


class _EarlierBuffers:
    def __init__(self, state: ModelState, names: set[str]) -> None:
        self._state, self._before = state, {name: state[name].clone() for name in names}

    def __enter__(self) -> None:
        self._real = {name: self._state[name] for name in self._before}
        for name, value in self._before.items():
            self._state.replace(name, value.clone())

    def __exit__(self, *_: Any) -> None:
        for name, value in self._real.items():
            self._state.replace(name, value)
