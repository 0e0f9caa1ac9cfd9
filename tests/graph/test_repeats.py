"""Tracing a repeated block once, and keeping a graph across lengths and modes."""

import copy
import types
from unittest import mock

import models
import pytest
import torch
from cutting import ROWS, assert_every_cut_is_faithful, run_cut
from models import build
from reference import forward
from torch import nn

from loftnn.graph.capture import CaptureCache
from loftnn.graph.inputs import Batch
from loftnn.graph.repeats import Repeater
from loftnn.graph.state import ModelState
from loftnn.measure.blocks import MOST_BLOCKS, Blocks

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, scale=1.0, activation=torch.tanh, layer_idx=None):
        super().__init__()
        self.up, self.down = nn.Linear(6, 9), nn.Linear(9, 6)
        self.scale, self.activation, self.layer_idx = scale, activation, layer_idx

    def forward(self, x, notes):
        return x + self.scale * self.down(self.activation(self.up(x)))


class ScaledByDepth(Block):
    def forward(self, x, notes):
        return super().forward(x, notes) / (1 + self.layer_idx)


class Noting(Block):
    def forward(self, x, notes):
        notes.extra = notes.extra + x.sin()
        return super().forward(x, notes)


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList(blocks)

    def forward(self, x):
        x = self.first(x)
        notes = types.SimpleNamespace(extra=x)
        for block in self.blocks:
            x = block(x, notes)
        return x + notes.extra


def partly_frozen():
    blocks = [Block() for _ in range(4)]
    blocks[2].requires_grad_(False)
    return blocks


def partly_tied():
    blocks = [Block() for _ in range(4)]
    blocks[3].up.weight = blocks[1].up.weight
    return blocks


@pytest.fixture
def exports():
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as export:
        yield export


@pytest.mark.parametrize(
    ("blocks", "repeats"),
    [
        (lambda: [Block(layer_idx=n) for n in range(4)], 3),
        (lambda: [Block()] * 4, 3),
        (lambda: [Block(scale=n % 2 + 1.0) for n in range(4)], 2),
        (lambda: [Block(activation=f) for f in (torch.tanh, torch.sin, torch.tanh, torch.cos)], 1),
        (lambda: [ScaledByDepth(layer_idx=n) for n in range(4)], 0),
        (lambda: [Noting() for _ in range(4)], 0),
        (partly_frozen, None),
        (partly_tied, None),
    ],
    ids=["alike", "shared", "numbers", "functions", "depth", "side channel", "frozen", "tied"],
)
def test_only_blocks_that_do_the_same_are_traced_once_and_all_can_be_cut_inside(blocks, repeats):
    torch.manual_seed(0)
    with mock.patch.object(Repeater, "_repeat", autospec=True, side_effect=Repeater._repeat) as spy:
        graph = assert_every_cut_is_faithful(Stack(blocks()).double())
    assert repeats in (None, spy.call_count)
    assert len(graph.layers) == 9 and not (graph.whole or graph.blocked_cuts)


def test_layers_keep_their_numbers_and_names_in_a_block_that_was_not_traced():
    graph = assert_every_cut_is_faithful(Stack([Block() for _ in range(3)]).double())
    names = [f"blocks.{n}.{part}" for n in range(3) for part in ("up", "down")]
    assert list(map(graph.layer_name, range(7))) == ["first", *names]


def test_one_trace_serves_every_length_and_a_mode_that_takes_the_same_steps(exports):
    task = build(models.llama)
    cache, twin = CaptureCache(ModelState(task.model), CPU), copy.deepcopy(task.model)
    for length, training in [(8, True), (8, False), (5, True), (13, True), (2, True)]:
        ids = models.tokens(4, length)[0]
        mask = (torch.arange(length) < torch.randint(1, length + 1, (4, 1))).long()
        inputs = {"input_ids": ids, "attention_mask": mask}
        task.model.train(training)
        graph = cache.for_batch(Batch.of_inputs(inputs)).graph
        expected = forward(twin.train(training), inputs).logits
        torch.testing.assert_close(run_cut(graph, [0, 7, 20], inputs).logits, expected)
    assert exports.call_count == 1


def test_evaluation_does_not_take_over_a_graph_with_dropout(exports):
    task = build(models.mlp, dropout=0.5)
    cache, batch = CaptureCache(ModelState(task.model), CPU), Batch.of_inputs(task.inputs)
    cache.for_batch(batch)
    expected = task.model.eval()(task.inputs)
    torch.testing.assert_close(run_cut(cache.for_batch(batch).graph, [0], task.inputs), expected)
    assert exports.call_count == 2


def test_a_deep_model_is_measured_in_few_blocks_that_start_at_its_thin_cuts():
    state = ModelState(Stack([Block() for _ in range(MOST_BLOCKS - 10)]).double())
    batch = Batch.of_inputs(ROWS)
    graph = CaptureCache(state, CPU).for_batch(batch).graph
    blocks = Blocks(state, graph, batch, CPU)
    assert MOST_BLOCKS // 2 < len(blocks) <= MOST_BLOCKS < len(graph.layers)
    assert all(graph.layer_name(start).endswith(".up") for start in blocks.starts[1:])
    assert len(blocks) - len(blocks.twins) < 10
