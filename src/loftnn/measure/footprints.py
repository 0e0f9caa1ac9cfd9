"""The bytes of a model, block by block: weights, activations, and what crosses each cut."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from loftnn.cluster import Array
from loftnn.graph.flow import TransferMode
from loftnn.graph.linears import find_linears
from loftnn.graph.privacy import raw_layers
from loftnn.graph.sandbox import StandIns
from loftnn.graph.sizes import shapes_of
from loftnn.graph.trial import without_saving
from loftnn.measure.blocks import Blocks
from loftnn.planning.costs import BlockMemory, Crossing

_ROWS = (2, 3)  # two sizes tell what grows with the rows from what does not


def measure_footprints(blocks: Blocks) -> BlockMemory:
    """Measures each block's bytes. Its passes keep nothing, so it needs one block's memory."""
    state = blocks.state
    parameters, trainable, largest = np.zeros((3, len(blocks)))
    ties, users = [], defaultdict[str, list[int]](list)
    for block, names in enumerate(blocks.state_used):
        for name in names:
            users[name].append(block)
    for name in state.parameters:
        tensor = state[name]
        size = tensor.nbytes
        first, *later = users[name] or [0]
        parameters[first] += size
        trainable[first] += size * tensor.requires_grad
        for block in (first, *later):
            largest[block] = max(largest[block], size * tensor.requires_grad)
        if later:
            ties.append(Crossing(first, later, 0, size, tensor.requires_grad))
    stand_ins = StandIns(state, blocks.device)
    (few, _, _), (more, values, output_bytes) = (_measure(blocks, stand_ins, n) for n in _ROWS)
    per_row = (more - few).clip(0) / (_ROWS[1] - _ROWS[0])
    saved, working = np.stack([per_row, (more - per_row * _ROWS[1]).clip(0)], 1)
    layers = raw_layers(blocks.graph) if blocks.graph else [0]
    private = {bisect.bisect_right(blocks.starts, layer) - 1 for layer in layers}
    return BlockMemory(
        parameters,
        trainable,
        largest,
        saved,
        working,
        output_bytes / _ROWS[1],
        values,
        ties,
        blocks.recomputable(),
        *_linears(blocks),
        [block in private for block in range(len(blocks))],
    )


def _linears(blocks: Blocks) -> tuple[Array, Array]:
    """Each block's bytes of shardable parameters, and of those layers' values for each row."""
    parameters, values = np.zeros(len(blocks)), np.zeros((2, len(blocks)))
    if not (graph := blocks.graph):
        return parameters, values
    shapes, rows = shapes_of(blocks.sample.tensors), blocks.sample.rows
    for name, (bias, calls) in find_linears(graph).items():
        users = {bisect.bisect_right(blocks.starts, call.layer) - 1 for call in calls}
        sizes = [math.prod(node.shape or ()) for call in calls for node in (call.args[0], call)]
        if len(users) == 1 and all(map(graph.sizes.knows, sizes)):
            weight, block = blocks.state[name], users.pop()
            parameters[block] += sum(blocks.state[n].nbytes for n in (name, bias) if n)
            counts = np.reshape(graph.sizes.evaluate(tuple(sizes), shapes), (-1, 2))
            values[:, block] += counts.sum(0) * weight.element_size() / rows
    return parameters, values


def _measure(blocks: Blocks, stand_ins: StandIns, rows: int) -> tuple[Array, list[Crossing], int]:
    """Runs all blocks forward on that many rows, and counts bytes.

    Returns each block's saved and working bytes, the crossings, and the bytes of the outputs.
    """
    sizes, crossings = np.zeros((2, len(blocks))), []
    with stand_ins.installed(keep_frozen=True) as tensors:
        counted = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors.values()}

        def count(tensor: Tensor) -> None:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if (reference := StorageWeakRef(storage)) not in counted:
                    counted.add(reference)
                    sizes[0, block] += storage.nbytes()

        with without_saving(count):
            for block, received, produced in blocks.walk():
                if block in blocks.twins:
                    sizes[:, block] = sizes[:, blocks.twins[block]]
                else:
                    results, outputs, _ = blocks.forward(block, rows, received)()
                    produced.update(results)
                    before, after = _bytes(received.values()), _bytes([*results.values(), *outputs])
                    # The gradients on both sides, and one more tensor in between.
                    sizes[1, block] = before + after + max(before, after)
                for node, value in produced.items():
                    assert blocks.graph is not None
                    size, whole = _bytes([value]), blocks.graph.travel[node] is TransferMode.WHOLE
                    needs_gradient = isinstance(value, Tensor) and value.requires_grad
                    per_row, fixed = (0.0, size) if whole else (size / rows, 0)
                    users, rectified = blocks.users[node], node in blocks.graph.rectified
                    crossings.append(
                        Crossing(block, users, per_row, fixed, needs_gradient, rectified)
                    )
    return sizes, crossings, _bytes(outputs)


def _bytes(values: Iterable[Any]) -> int:
    return sum(x.numel() * x.element_size() for x in values if isinstance(x, Tensor))
