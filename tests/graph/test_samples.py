"""Lists with one item for each sample are split with the samples."""

import copy

import models
import pytest
import torch
from models import Task, build
from outcomes import EXACT, outcome
from ranks import on_ranks
from reference import assert_same_gradients, backward, owned, plan_of, sgd, trainer_for
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import loftnn
from loftnn.errors import InputError
from loftnn.graph.inputs import Batch

LENGTHS = [5, 1, 3, 4, 2, 5, 3, 1, 4, 2, 5, 3]
HYBRID = plan_of([2], [[2, 1], [1]], 2)


def kinds():
    def loss_fn(out, targets):
        weights = torch.tensor([3.0 if kind == "rare" else 1.0 for kind in targets["kind"]])
        return (functional.cross_entropy(out, targets["y"], reduction="none") * weights).mean()

    task = build(models.mlp, 12)
    targets = {"y": task.targets, "kind": ["usual"] * 7 + ["rare"] * 5}
    return Task(task.model, task.inputs, targets, loss_fn)


def boxes():
    def loss_fn(out, targets):
        pairs = zip(out, targets, strict=True)
        errors = [(row[:4] - target["boxes"]).abs().sum() for row, target in pairs]
        return sum(errors) / sum(len(target["boxes"]) for target in targets)

    task = build(models.mlp, 12)
    targets = [{"boxes": torch.rand(n - 1, 4).double(), "name": f"{n}.png"} for n in LENGTHS]
    return Task(task.model, task.inputs, targets, loss_fn)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 6, batch_first=True)

    def forward(self, x, lengths):
        return self.lstm(rnn.pack_padded_sequence(x, lengths, True, False))[1][0][0]


class Pooling(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 10)
        self.reader = Recurrent() if packs else None

    def forward(self, x, lengths):
        h = self.b(self.a(x))
        if self.reader:
            return self.c(self.reader(h, lengths))
        mask = torch.arange(h.shape[1]) < torch.tensor(lengths)[:, None]
        return self.c((h * mask[..., None]).sum(1))


def lengths(packs=False):
    task = build(models.mlp, 12)
    return Task(Pooling(packs).double(), (torch.randn(12, 5, 6).double(), LENGTHS), task.targets)


def class_weights():
    """A list that only happens to be as long as the batch."""
    task = build(models.mlp, 10)
    loss_fn = lambda out, t: functional.cross_entropy(out, t[0], torch.tensor(t[1]).double())  # noqa: E731
    return Task(task.model, task.inputs, (task.targets, [1.0 + n for n in range(10)]), loss_fn)


class Scaled(nn.Sequential):
    def forward(self, x, scales):
        return super().forward(x * torch.tensor(scales).double())


def feature_scales():
    task = build(models.mlp, 6)
    return Task(Scaled(*task.model), (task.inputs, [0.5 * n for n in range(6)]), task.targets)


TASKS = [kinds, boxes, lengths, lambda: lengths(packs=True), class_weights, feature_scales]


def test_lists_among_the_inputs_and_the_targets_are_exact_across_a_cut():
    results = on_ranks(3)(lambda rank: [outcome(task, HYBRID) for task in TASKS])
    assert results == [[EXACT] * len(TASKS)] * 3


@pytest.mark.slow
def test_other_lengths_need_no_new_capture():
    @on_ranks(3)
    def _(rank):
        task, exports, export = lengths(), [], torch.export.export
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, HYBRID)
        torch.export.export = lambda *args, **kwargs: exports.append(1) or export(*args, **kwargs)
        inputs = task.inputs[0][:7], LENGTHS[::-1][:7]
        expected = backward(task, twin, inputs, task.targets[:7])
        assert trainer.step(inputs, task.targets[:7]) == pytest.approx(expected) and not exports


@pytest.mark.parametrize("make", [kinds, lengths])
def test_each_rank_brings_its_own_lists(make):
    @on_ranks(3)
    def _(rank):
        task, own = make(), [range(7), range(7, 12), None][rank]
        twin, whole = copy.deepcopy(task.model), Batch.of_inputs(task.inputs)
        parts = whole, Batch.of_targets(task.targets, whole)
        batch = own and tuple(part.piece(own, torch.device("cpu")).nest() for part in parts)
        trainer = loftnn.Trainer(
            task.model, task.loss_fn, sgd, sample=batch, plan=HYBRID, data="local"
        )
        expected = backward(task, twin)
        with trainer:
            assert (
                trainer.step(*batch) == pytest.approx(expected) if batch else not trainer.follow()
            )
        assert_same_gradients(owned(trainer), twin)


def test_ranks_compare_the_texts_among_their_targets():
    @on_ranks(3)
    def _(rank):
        task = kinds()
        task.targets["kind"][0] = f"rank {rank // 2}"
        with pytest.raises(InputError, match="differ in the targets"):
            trainer_for(task, HYBRID).step(task.inputs, task.targets)


class PerImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return [{"scores": self.conv(image).mean(1)} for image in images]


def test_a_list_of_images_is_split_and_a_list_of_results_is_joined():
    @on_ranks(3)
    def _(rank):
        def make():
            torch.manual_seed(0)
            images = [torch.rand(3, 2, n).double() for n in LENGTHS]

            def loss_fn(out, y):
                return (torch.stack([one["scores"].mean() for one in out]) - y).square().mean()

            return Task(PerImage().double(), images, torch.rand(12).double(), loss_fn)

        plan, task = plan_of([], [[1, 2, 1]], 2), make()
        assert outcome(make, plan) == EXACT
        torch.testing.assert_close(
            trainer_for(task, plan).predict(task.inputs), task.model(task.inputs)
        )


X, Y = torch.zeros(4, 3, 2), torch.zeros(4)


@pytest.mark.parametrize(
    ("inputs", "targets", "rows", "lists"),
    [
        ([X, X], Y, 4, 0),
        ([X, X], (Y, Y), 4, 0),
        ([X] * 4, Y, 4, 0),
        ((X, (2, 2, 2, 2)), Y, 4, 0),
        ((X, [1, 2, 3]), Y, 4, 0),
        ((X, [1, 2.5, 3, 4]), Y, 4, 1),
        ({"x": X, "names": ("a", "b", None, "d")}, Y, 4, 1),
        (list(X), Y, 4, 1),
        ((list(X[:3]), [{"boxes": torch.zeros(n, 4)} for n in (3, 1, 2)]), None, 3, 2),
        ([torch.zeros(n) for n in (2, 5)], None, 2, 1),
        (["one", "two", "three"], torch.zeros(3), 3, 1),
    ],
)
def test_lists_of_samples_are_told_from_other_lists(inputs, targets, rows, lists):
    batch = Batch.of_inputs(inputs, targets=targets)
    found = [leaf for leaf in batch.leaves if torch.is_tensor(leaf) and vars(leaf)]
    assert (batch.rows, len(found)) == (rows, lists)
    assert repr(batch.piece(range(rows), torch.device("cpu")).nest()) == repr(inputs)
