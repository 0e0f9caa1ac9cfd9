"""What a graph would lose, and the cuts that would change the result."""

import copy
import random

import models
import pytest
import torch
import torchvision
from cutting import assert_every_cut_is_faithful, capture
from models import build
from oddities import (
    BODIES,
    WHOLE,
    Body,
    Three,
    plain,
)
from ranks import on_ranks
from reference import (
    assert_covered,
    check_step,
    check_training,
    plan_of,
    trainer_for,
)
from tiers import quick_only
from torch import nn

import loftnn
from loftnn.errors import CaptureError
from loftnn.graph.partition import Partition, check_cuts, resolve_starts


@pytest.mark.parametrize(("name", "count"), [("resnet18", 60), ("resnet50", 158)])
def test_resnets_have_the_stated_number_of_layers(name, count):
    model = torchvision.models.get_model(name)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    layers = loftnn.layers(model, torch.zeros(2, 3, 32, 32))
    assert [layer.number for layer in layers] == list(range(count))
    first = layers[0]
    assert (first.name, first.parameters, first.output_shapes) == (
        "conv1",
        9408,
        ((2, 64, 16, 16),),
    )
    assert first.output_bytes == 2 * 64 * 16 * 16 * 4
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    "maker", quick_only([models.gpt, models.llama, models.unet], models.REAL_MODELS)
)
def test_real_models_can_be_cut_at_every_layer(maker):
    task = build(maker)
    graph = assert_every_cut_is_faithful(task.model, task.inputs)
    assert not (graph.whole or graph.blocked_cuts or graph.cuts_needing_equal_shares())
    names = [layer.name for layer in loftnn.layers(task.model, task.inputs)]
    assert names == [graph.layer_name(number) for number in range(len(graph.layers))]


def with_a_generator():
    module = Body(lambda m, x: x * m.generator.random())
    module.generator = random.Random(0)
    return module


@pytest.mark.parametrize("name", WHOLE)
def test_a_submodule_that_a_graph_would_get_wrong_runs_whole(name):
    model = Three(plain, WHOLE[name]())
    graph = assert_every_cut_is_faithful(model)
    assert list(graph.whole) == [model.b]
    assert set(graph.blocked_cuts) == ({2} if isinstance(model.b, Body) else set())


def test_a_module_with_a_generator_of_its_own_runs_whole():
    model = Three(plain, with_a_generator())
    assert list(capture(model).whole) == [model.b]


def test_a_hook_can_use_a_parameter_of_another_stage():
    @on_ranks(2)
    def results(rank):
        def hooked():
            task = build(models.mlp)
            task.model[4].register_forward_hook(lambda m, i, out: out @ task.model[2].weight)
            return task

        task, twin = hooked(), hooked().model
        return check_step(task, trainer_for(task, plan_of([3], [[1], [1]], 2)), twin)

    assert_covered(results)


@pytest.mark.parametrize("name", BODIES)
def test_ordinary_code_at_the_top_level_can_be_cut(name):
    model = Three(BODIES[name])
    if name == "autocast":
        model.float()
    graph = assert_every_cut_is_faithful(model)
    assert set(graph.blocked_cuts) == ({1} if name == "a write through a view" else set())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 6), nn.LSTM(6, 6, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
        self.head = nn.utils.spectral_norm(nn.Linear(6, 50)).eval()

    def forward(self, ids):
        return self.head(self.encoder(self.lstm(self.embed(ids))[0]))


@pytest.mark.slow
def test_eager_modules_take_new_lengths_and_other_shares():
    @on_ranks(4)
    def results(rank):
        task, twin = build(models.gpt), None
        for _ in range(2):  # spectral_norm's modules cannot be copied
            torch.manual_seed(0)
            twin, task.model = task.model, Recurrent().double()
        trainer = trainer_for(task, plan_of([1, 2], [[1], [1, 2], [1]], 2))
        sizes = [(8, 8), (6, 5), (7, 9), (1, 4)]
        return [check_step(task, trainer, twin, *models.tokens(*size)) for size in sizes][-1]

    assert_covered(results)


def test_a_reversed_gradient_and_a_hook_give_the_eager_result_across_ranks():
    @on_ranks(4)
    def results(rank):
        task = build(models.mlp)
        task.model = Three(BODIES["a custom function"], WHOLE["a forward hook"]())
        return check_training(task, plan_of(["b", "c"], [[1], [1, 3], [1]], 2))

    assert_covered(results)


def test_batch_norm_without_momentum_keeps_its_running_average():
    assert_every_cut_is_faithful(Three(plain, nn.BatchNorm1d(6, momentum=None)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hugging_face_gradient_checkpointing_keeps_its_blocks_whole():
    task = build(models.llama)
    task.model.gradient_checkpointing_enable()
    graph = assert_every_cut_is_faithful(task.model, task.inputs)
    assert set(task.model.model.layers) <= set(graph.whole)
    assert len(graph.layers) - len(graph.blocked_cuts) >= 5


def test_a_branch_on_the_batch_size_goes_the_way_of_the_whole_batch():
    def body(model, x):
        h = model.b(model.a(x)[:, :, None].squeeze().reshape(-1, 6))
        h = h * 2 if x.shape[0] == 1 else h
        return model.c(h + 1 if x.shape[0] > 4 else h)

    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        task.model = Three(body)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([2], [[1], [1]], 8))
        for rows in (8, 1, 3, 5):
            check_step(task, trainer, twin, task.inputs[:rows], task.targets[:rows])


def test_attributes_and_hooks_that_change_after_wrapping_take_effect():
    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        task.model = Three(lambda m, x: m.c(m.b(m.a(x)) * m.scale + m.shift), nn.LeakyReLU())
        task.model.scale, task.model.shift = 1.0, torch.zeros(6)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([2], [[1], [1]], 2))
        for change in (
            lambda model: setattr(model, "scale", 2.0),
            lambda model: setattr(model, "shift", torch.ones(6)),
            lambda model: setattr(model.b, "negative_slope", 0.5),
            lambda model: model.c.register_forward_hook(lambda m, i, out: -out),
        ):
            change(task.model), change(twin)
            check_step(task, trainer, twin)


def branches(model, x):
    h = model.a(x)
    if h.sum() > 1e9:
        h = h * 2
    return model.c(model.b(h))


def test_a_top_level_that_cannot_be_captured_names_the_line_and_runs_in_one_stage():
    @on_ranks(2)
    def results(rank):
        def task():
            built = build(models.mlp)
            built.model = Three(branches)
            return built

        with pytest.raises(CaptureError, match=r"test_capture.py:\d+ \(`if h.sum\(\) > 1e9:`\)"):
            trainer_for(task(), plan_of([1], [[1], [1]], 2))
        with trainer_for(task(), None) as trainer:
            assert "No cuts: Three.forward cannot be captured" in trainer.plan.explanation
        check_training(task(), None)
        return check_training(task(), plan_of([], [[1, 2]], 2))

    assert_covered(results)


def test_a_fixed_batch_size_names_the_line():
    with pytest.raises(CaptureError, match=r"batch size into a Python number at .*test_capture.py"):
        capture(Three(lambda m, x: plain(m, x).view(int(x.shape[0]), -1)))


def stashes(module, x):
    module.extra = x.square().mean(1, keepdim=True)
    return x


def test_values_that_bypass_the_return_value_are_never_silently_lost():
    with pytest.raises(CaptureError):
        capture(Three(lambda m, x: plain(m, x) + getattr(m.b, "extra", 0), Body(stashes)))
    store = []
    model = Three(lambda m, x: plain(m, x) + store.pop().detach().sum(), None)
    model.b.register_forward_hook(lambda m, i, out: store.extend([out, out]))
    with pytest.raises(CaptureError):
        capture(model)


def folds(model, x):
    h = model.a(x[:, None].expand(-1, 3, -1).transpose(0, 1).reshape(-1, 6))
    return model.c(model.b(h).view(3, -1, 6).sum(0))


def test_a_folded_batch_crosses_only_between_equal_shares():
    @on_ranks(4)
    def results(rank):
        def task():
            built = build(models.mlp)
            built.model = Three(folds)
            return built

        with pytest.raises(loftnn.PlanError, match=r"\[3\*rows, 6\].*layers: 2 \(c\).*same"):
            trainer_for(task(), plan_of([1], [[1, 1], [3, 1]], 2))
        return check_training(task(), plan_of([1], [[3, 1], [6, 2]], 2))

    assert_covered(results)


@pytest.mark.parametrize(
    "crossing",
    [lambda h: h.mean(0), lambda h: h + torch.arange(h.shape[0])[:, None], lambda h: h @ h.T],
    ids=["a mean over rows", "row numbers", "rows by rows"],
)
def test_values_that_belong_to_their_piece_are_not_sliced_anew(crossing):
    def body(model, x):
        value = crossing(model.a(x))
        return model.c(model.b(x)) + value.sum()

    graph = capture(Three(body))
    assert graph.cuts_needing_equal_shares() == {1, 2}
    with pytest.raises(loftnn.PlanError, match="cannot be sliced"):
        check_cuts(Partition(graph, [0, 1]), [[1], [1, 1]])


def test_a_learned_value_without_rows_crosses_to_other_shares():
    def body(model, x):
        table = model.a(torch.ones(1, 6, dtype=x.dtype))
        return model.c(model.b(x) * table)

    @on_ranks(5)
    def results(rank):
        task = build(models.mlp, 12)
        task.model = Three(body)
        return check_training(task, plan_of([1], [[1, 2], [1, 1]], 2))

    assert_covered(results)


def test_layers_that_run_only_in_training_keep_their_stage():
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        task.model = Three(lambda m, x: m.c(m.b(m.a(x)) if m.training else m.a(x)))
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([1, 2], [[1]] * 3, 2))
        check_step(task, trainer, twin)
        torch.testing.assert_close(trainer.predict(task.inputs), twin.eval()(task.inputs))


def test_a_stage_starts_at_the_first_layer_of_a_named_module():
    task = build(models.unet)
    graph = capture(task.model, task.inputs)
    assert resolve_starts(graph, [0, "down.1", "middle.1", "up", "head"]) == [0, 4, 9, 11, 17]
