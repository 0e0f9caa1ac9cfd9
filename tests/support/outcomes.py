"""Training beside one process, to see that LoftNN is exact or else tells of the difference."""

import copy
import warnings

import torch
from reference import backward, sgd, trainer_for

import loftnn

EXACT = "exact"


def outcome(make, plan, steps=2, optimizer=sgd, tolerance=1e-9, **options):
    """`EXACT`, or what LoftNN has said before the first update. Anything else raises.

    `make` builds the task, alike each time. All ranks call this.
    """
    task, plain = make(), make()
    twin, stepper = plain.model, optimizer(list(plain.model.named_parameters()))
    losses, expected = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("error", loftnn.InexactWarning)
        try:
            with trainer_for(task, plan, optimizer, **options) as trainer:
                try:
                    losses.append(trainer.step(task.inputs, task.targets))
                except loftnn.InexactWarning as warning:
                    assert trainer.steps == 0
                    return str(warning)
                losses += [trainer.step(task.inputs, task.targets) for _ in range(steps - 1)]
                state = trainer.state_dict()
        except loftnn.PlanError as error:
            return str(error)
    before = copy.deepcopy(twin.state_dict())
    for _ in range(steps):
        stepper.zero_grad()
        expected.append(backward(plain, twin))
        stepper.step()
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)
    changes = {
        name: value.double() - before[name].double() for name, value in twin.state_dict().items()
    }
    parameters = dict(twin.named_parameters())
    largest = max(change.abs().max().item() for change in changes.values() if change.numel())
    assert largest > 0
    for name, value in twin.state_dict().items():
        rounding = 4 * torch.finfo(value.dtype).eps if name in parameters else tolerance
        torch.testing.assert_close(
            state[name],
            value,
            rtol=rounding,
            atol=tolerance * largest,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return EXACT


def explanation(make, plan=None, **options):
    """What the planner says after one step."""
    task = make()
    with trainer_for(task, plan, **options) as trainer:
        trainer.step(task.inputs, task.targets)
        return trainer.plan.explanation
