"""Imported once by the process that the test ranks are forked from, which saves each seconds."""

import models
import reference  # noqa: F401
import torch

from loftnn.graph.capture import CaptureCache
from loftnn.graph.inputs import Batch
from loftnn.graph.state import ModelState

for maker in (models.gpt2, models.llama):
    task = models.build(maker)
CaptureCache(ModelState(task.model), torch.device("cpu")).for_batch(Batch.of_inputs(task.inputs))
