"""Plain PyTorch in one process, and comparing against it."""

import copy

import torch
from torch import nn

import loftnn
from loftnn.net.packing import digest

ALGORITHMS = ["auto", "ring", "star", "backend"]
TOLERANCE = {"rtol": 1e-9, "atol": 1e-9}


def forward(model, inputs):
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def backward(task, model, inputs=None, targets=None):
    inputs = task.inputs if inputs is None else inputs
    loss = task.loss_fn(forward(model, inputs), task.targets if targets is None else targets)
    loss.backward()
    return loss.item()


def plan_of(starts, shares, microbatches, budget=1.0):
    """Ranks in order, with one list of shares for each stage."""
    ranks = iter(range(100))
    stages = [
        loftnn.Stage(start, [next(ranks) for _ in stage], stage, budget)
        for start, stage in zip([0, *starts], shares, strict=True)
    ]
    return loftnn.Plan(stages, microbatches)


def sgd(named):
    return torch.optim.SGD(named, lr=0.1)


def trainer_for(task, plan, optimizer=sgd, **options):
    options.setdefault("device", "cpu")
    sample = (task.inputs, task.targets)
    return loftnn.Trainer(task.model, task.loss_fn, optimizer, sample=sample, plan=plan, **options)


def first_rows(inputs, count):
    if isinstance(inputs, dict):
        return {name: value[:count] for name, value in inputs.items()}
    return tuple(x[:count] for x in inputs) if isinstance(inputs, tuple) else inputs[:count]


def wrapper_for(task, starts, shares, microbatches, **options):
    sample = first_rows(task.inputs, max(1, len(task.targets) // microbatches))
    config = loftnn.HybridPipelineConfiguration(
        "ecs", microbatches, sample, task.loss_fn, **options
    )
    net = loftnn.HybridPipelineParallel(task.model, loftnn.ProcessConfiguration.from_env(), config)
    prepare(net, starts, shares)
    return net


def prepare(net, starts, shares):
    stages = plan_of(starts, shares, 1).stages
    allocation = [dict(zip(stage.ranks, stage.shares, strict=True)) for stage in stages]
    net.prepare_schedule(starts, [stage.ranks[0] for stage in stages[1:]], allocation)


def assert_same_gradients(named, twin, **tolerance):
    """Returns a digest of each, by name, for `assert_covered`."""
    expected, digests = dict(twin.named_parameters()), {}
    for name, parameter in named:
        if name != "placeholder":
            got, wanted = parameter.grad, expected[name].grad
            assert (got is None) == (wanted is None), name
            digests[name] = None if got is None else digest(got.to_dense())
            if got is not None:
                torch.testing.assert_close(
                    got.to_dense().cpu(),
                    wanted.to_dense(),
                    **(tolerance or TOLERANCE),
                    msg=lambda text, name=name: f"{name}: {text}",
                )
    return digests, list(expected)


def assert_covered(results):
    """Every parameter was compared on some rank, and replicas agree to the bit."""
    merged = {}
    for digests, _ in results:
        for name, value in digests.items():
            assert merged.setdefault(name, value) == value, f"the replicas of {name} differ"
    assert sorted(merged) == sorted(results[0][1])


def owned(trainer):
    group = trainer.optimizer.param_groups[0]
    return list(zip(group["param_names"], group["params"], strict=True))


def check_step(task, trainer, twin, inputs=None, targets=None, **tolerance):
    """One step on both sides: the same loss, and the same gradients."""
    twin.zero_grad()
    expected = backward(task, twin, inputs, targets)
    loss = trainer.step(
        task.inputs if inputs is None else inputs, task.targets if targets is None else targets
    )
    torch.testing.assert_close(loss, expected, **(tolerance or TOLERANCE))
    result = assert_same_gradients(owned(trainer), twin, **tolerance)
    sgd(twin.parameters()).step()
    return result


def check_training(task, plan, steps=2, **options):
    twin = copy.deepcopy(task.model)
    with trainer_for(task, plan, **options) as trainer:
        return [check_step(task, trainer, twin) for _ in range(steps)][-1]


def normalise_in_pieces(twin, inputs, starts, shares, microbatches):
    """Makes each BatchNorm see the pieces that its stage sees. The shares must divide evenly."""
    for layer in loftnn.layers(twin, inputs):
        module = twin.get_submodule(layer.name)
        if isinstance(module, nn.BatchNorm2d):
            stage = shares[sum(start <= layer.number for start in starts)]
            unit = len(inputs) // microbatches // sum(stage)
            sizes = [share * unit for share in stage] * microbatches
            module.forward = lambda x, module=module, sizes=sizes: torch.cat(
                [nn.BatchNorm2d.forward(module, part) for part in x.split(sizes)]
            )
