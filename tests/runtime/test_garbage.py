"""A batch leaves no reference cycles.

Even small ones lie between large freed tensors until a collection, so glibc cannot use those again
and the resident size grows with every step.
"""

import collections
import gc

import pytest
from ranks import on_ranks
from unbroken import CUTS, batch, new_trainer

from loftnn import Plan, Stage


def contrastive(outputs, _targets):
    return (outputs @ outputs.T).logsumexp(1).mean()


@pytest.mark.parametrize("options", [{}, {"compression": "int8", "loss_fn": contrastive}])
def test_steps_evaluations_and_predictions_leave_no_garbage(options):
    stages = [Stage(0, [0], deferred=2), Stage(CUTS[0], [1, 2]), Stage(CUTS[2], [0])]

    # Importing Lightning turns this on, and then each optimizer step of torch loads a library.
    @on_ranks(3, PYTORCH_NVML_BASED_CUDA_CHECK="0")
    def left(_rank):
        with new_trainer(Plan(stages, 2), **options) as trainer:
            for flags in (0, 0, gc.DEBUG_SAVEALL):
                gc.set_debug(flags)
                inputs, targets = batch(trainer.steps, rows=128)
                trainer.step(inputs, targets)
                trainer.evaluate(inputs, targets)
                trainer.predict(inputs)
                gc.collect()
            names = (getattr(x, "__qualname__", type(x).__name__) for x in gc.garbage)
            return collections.Counter(names)

    assert left == [{}] * 3
