"""Checks of values, LayerDrop, and methods that run as written."""

import functools
import random
import warnings

import models
import numpy as np
import pytest
import torch
import transformers
from models import Task, build
from oddities import Three, plain
from outcomes import EXACT, outcome
from ranks import on_ranks
from reference import plan_of, trainer_for
from torch import nn

import loftnn
from loftnn.errors import CaptureError, InputError
from loftnn.graph.capture import CaptureCache
from loftnn.graph.inputs import Batch
from loftnn.graph.partition import Partition
from loftnn.graph.state import ModelState

ROWS = torch.randn(4, 6, dtype=torch.float64)


def graph_of(model):
    return (
        CaptureCache(ModelState(model), torch.device("cpu")).for_batch(Batch.of_inputs(ROWS)).graph
    )


def checks_its_input(model, x):
    if x.abs().max() > 100:
        raise ValueError(f"{x.abs().max()} is too large")
    h = model.b(model.a(x))
    assert h.isfinite().all()
    return model.c(h)


def test_a_check_of_values_allows_a_cut_and_still_refuses_a_bad_batch():
    def make():
        task = build(models.mlp)
        return Task(Three(checks_its_input), task.inputs, task.targets)

    @on_ranks(2)
    def _(rank):
        plan, task = plan_of([1], [[1], [1]], 2), make()
        assert outcome(make, plan) == EXACT
        with pytest.raises(InputError, match=r"own check at .*\(`if x.abs\(\).max\(\) > 100:`\)"):
            trainer_for(task, plan).step(1000 * task.inputs, task.targets)


def test_a_branch_that_raises_only_with_a_second_condition_is_no_check():
    def body(model, x):
        if x.sum() > 1e9 and x.min() < 0:
            raise ValueError
        return plain(model, x)

    with pytest.raises(CaptureError, match="depends on a tensor's values"):
        graph_of(Three(body))


class Dropping(nn.Module):
    def __init__(self, rate, otherwise=lambda x: x):
        super().__init__()
        self.rate, self.otherwise = rate, otherwise
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4))
        self.double()

    def forward(self, x):
        for block in self.blocks:
            x = self.otherwise(x) if torch.rand([]) < self.rate else block(x)
        return x


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_graph_drops_the_layers_that_the_model_drops(rate):
    model, results = Dropping(rate), set()
    graph = graph_of(model)
    assert len(graph.layers) == 8 and not graph.blocked_cuts
    for seed in range(12):
        torch.manual_seed(seed)
        (ours,) = Partition(graph, [0]).code(0)([ROWS], {})[1]
        torch.manual_seed(seed)
        assert torch.equal(ours, model(ROWS))
        results.add(ours.sum().item())
    assert len(results) > 4 if rate else len(results) == 1


def test_a_random_branch_that_does_more_than_skip_is_not_taken_for_layer_drop():
    with pytest.raises(CaptureError, match="branches at random"):
        graph_of(Dropping(0.5, otherwise=lambda x: 2 * x))


class Masking(nn.Module):
    """As SpecAugment does, it hides values at random, in a method of its own."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.filler = draw, nn.Parameter(torch.ones(()))
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 10)

    def mask(self, h):
        h[torch.tensor(self.draw(tuple(h.shape)))] = self.filler
        return h

    def forward(self, x):
        return self.c(self.b(self.mask(self.a(x))))


def first_column(shape):
    random.random()
    return np.broadcast_to(np.arange(shape[1]) == 0, shape).copy()


def test_a_method_that_cannot_be_traced_runs_as_written_and_the_rest_is_cut():
    def make():
        task = build(models.mlp)
        return Task(Masking(first_column).double(), task.inputs, task.targets)

    plan = plan_of(["b", "c"], [[1], [1], [1]], 2)
    assert on_ranks(3)(lambda rank: outcome(make, plan)) == [EXACT] * 3
    assert not graph_of(make().model).blocked_cuts and not isinstance(Masking.mask, property)


@pytest.mark.hub
@pytest.mark.long
def test_wav2vec2_as_it_comes_is_cut_between_its_blocks():
    @on_ranks(2)
    def results(rank):
        warnings.simplefilter("error", loftnn.InexactWarning)
        torch.manual_seed(0)
        model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h").train()
        assert model.config.layerdrop and model.config.mask_time_prob
        inputs = {"input_values": torch.randn(4, 8000), "labels": torch.randint(1, 32, (4, 5))}
        task = Task(model, inputs, None, lambda outputs, _: outputs.loss)
        plan = plan_of(["wav2vec2.encoder.layers.6"], [[1], [1]], 2)
        optimizer = functools.partial(torch.optim.SGD, lr=1e-7)
        with trainer_for(task, plan, optimizer) as trainer:
            loss = trainer.step(inputs)
            with pytest.raises(InputError, match=r"modeling_wav2vec2.py:\d+ \(`if labels is not"):
                trainer.step(inputs | {"labels": inputs["labels"] + 40})
        return loss

    assert results[0] == results[1] > 0
