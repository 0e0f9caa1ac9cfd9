"""Listing a model's layers, for choosing cuts by hand."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from loftnn.graph.inputs import Batch
from loftnn.graph.quantized import exposed
from loftnn.graph.sandbox import StandIns
from loftnn.graph.state import ModelState
from loftnn.graph.trial import TensorInfo, run_trial


@dataclass(frozen=True)
class Layer:
    """One layer of a model, as `loftnn.layers` lists it.

    `parameters` counts elements. The output's shapes and bytes are for the batch given to `layers`.
    """

    number: int
    name: str
    parameters: int
    output_shapes: tuple[tuple[int, ...], ...]
    output_bytes: int


def layers(model: nn.Module, inputs: Any) -> list[Layer]:
    """The model's layers in the order in which they run. The model stays as it was."""
    with exposed(model):
        return _layers(ModelState(model), Batch.of_inputs(inputs))


def _layers(state: ModelState, batch: Batch) -> list[Layer]:
    found = []
    trial = run_trial(StandIns(state, batch.tensors[0].device), batch, batch.rows)
    for number, record in enumerate(trial.layers):
        outputs = [entry for entry in record.outputs if isinstance(entry, TensorInfo)]
        name, shapes = state.module_names[record.module], tuple(entry.shape for entry in outputs)
        parameters = sum(parameter.numel() for parameter in record.module.parameters())
        size = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in outputs)
        found.append(Layer(number, name, parameters, shapes, size))
    return found
