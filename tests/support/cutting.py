"""Capturing and cutting a model in one process."""

import copy
import random

import torch
from reference import assert_same_gradients, forward

from loftnn.graph.capture import CaptureCache
from loftnn.graph.inputs import Batch
from loftnn.graph.partition import Partition
from loftnn.graph.state import ModelState
from loftnn.trees import flatten

ROWS = torch.linspace(-1, 1, 48, dtype=torch.float64).view(8, 6).sin()


def capture(model, inputs=ROWS):
    return (
        CaptureCache(ModelState(model), torch.device("cpu"))
        .for_batch(Batch.of_inputs(inputs))
        .graph
    )


def run_cut(graph, starts, inputs):
    """The stages one after another, with every crossing value copied as a transfer does."""
    partition, values = Partition(graph, starts), {}
    tensors = Batch.of_inputs(inputs).tensors
    for stage in range(len(starts)):
        code = partition.code(stage)
        received = {
            n: values[n].clone() if torch.is_tensor(values[n]) else values[n] for n in code.received
        }
        sent, outputs = code([tensor.clone() for tensor in tensors], received)
        values.update(sent)
    return graph.build_output(outputs)


def assert_every_cut_is_faithful(model, inputs=ROWS):
    """Cut at all allowed layers at once, it gives the outputs and gradients of the model."""
    twin, graph = copy.deepcopy(model), capture(model, inputs)
    starts = [n for n in range(len(graph.layers)) if n not in graph.blocked_cuts]
    firsts = []
    for run in (
        lambda: run_cut(graph, starts, inputs),
        lambda: forward(twin, copy.deepcopy(inputs)),
    ):
        random.seed(1)
        torch.manual_seed(1)
        firsts.append(flatten(run())[0][0])
        firsts[-1].sin().sum().backward()
    torch.testing.assert_close(*firsts)
    assert_same_gradients(model.named_parameters(), twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return graph
