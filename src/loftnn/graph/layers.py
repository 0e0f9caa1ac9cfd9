"""Listing a model's layers, for choosing cuts by hand."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loftnn.graph.inputs import Batch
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
    state, batch = ModelState(model), Batch.of_inputs(inputs)
    found = []
    trial = run_trial(StandIns(state, batch.tensors[0].device), batch, batch.rows)
    for number, record in enumerate(trial.layers):
        outputs = [entry for entry in record.outputs if isinstance(entry, TensorInfo)]
        found.append(
            Layer(
                number,
                state.module_names[record.module],
                sum(parameter.numel() for parameter in record.module.parameters()),
                tuple(entry.shape for entry in outputs),
                sum(torch.Size(entry.shape).numel() * entry.dtype.itemsize for entry in outputs),
            )
        )
    return found
