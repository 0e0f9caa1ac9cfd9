"""Small inputs on which pipeline systems go wrong. The right value is one process's."""

import copy
import dataclasses
import functools
import math
import warnings
from typing import NamedTuple

import models
import pytest
import torch
from models import Task, build
from ranks import on_ranks
from reference import (
    TOLERANCE,
    assert_covered,
    assert_same_gradients,
    backward,
    check_step,
    check_training,
    owned,
    plan_of,
    sgd,
    trainer_for,
    wrapper_for,
)
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import loftnn
from loftnn.errors import InputError


def test_a_tied_embedding_has_one_summed_gradient_and_its_copies_never_differ():
    @on_ranks(3)
    def results(rank):
        task = build(models.gpt)
        twin, used = copy.deepcopy(task.model), []
        net = wrapper_for(task, [12], [[1], [1, 1]], 2)
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
        for step in range(3):
            optimizer.zero_grad()
            net(task.inputs, task.targets)
            used.append(task.model.head.weight.detach().clone())
            if step == 0:
                backward(task, twin)
                gradients = assert_same_gradients(net.named_parameters(), twin)
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()
        return gradients, torch.stack(used)

    assert_covered([gradients for gradients, _ in results])
    assert all(torch.equal(used, results[0][1]) for _, used in results)
    assert not torch.equal(*results[0][1][:2])


def test_the_number_of_microbatches_does_not_change_the_gradient():
    @on_ranks(3)
    def results(rank):
        plans = [plan_of([2, 5], [[1], [1], [1]], count) for count in (1, 2, 3, 8)]
        return [check_training(build(models.mlp), plan) for plan in plans]

    for plan in zip(*results, strict=True):
        assert_covered(plan)


def test_two_calls_before_one_step_add_their_gradients():
    @on_ranks(3)
    def results(rank):
        task = build(models.tied)
        twin, net = copy.deepcopy(task.model), wrapper_for(task, ["blocks.1"], [[1, 1], [1]], 2)
        for rows in (slice(0, 8), slice(2, 7)):
            net(task.inputs[rows], task.targets[rows])
            backward(task, twin, task.inputs[rows], task.targets[rows])
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_unequal_shares_feed_other_unequal_shares():
    plan = plan_of([3], [[3, 1, 2], [1, 5]], 2)
    assert_covered(on_ranks(5)(lambda rank: check_training(build(models.mlp, 24), plan)))


@pytest.mark.slow
def test_batches_of_other_sizes_use_each_row_once_and_are_not_captured_again_and_again():
    @on_ranks(3)
    def _(rank):
        task, exports, export = build(models.gpt, 24), [], torch.export.export
        torch.export.export = lambda *args, **kwargs: exports.append(1) or export(*args, **kwargs)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([9], [[2, 1], [1]], 4))
        for rows, length in [(24, 8), (5, 8), (1, 8), (24, 11), (2, 5), (7, 16), (1, 8), (24, 3)]:
            check_step(task, trainer, twin, *models.tokens(rows, length))
        assert len(exports) == 2  # the first, and one for a single row


def test_a_short_last_batch_leaves_batch_norm_pieces_that_it_can_use():
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp, 24)
        task.model.insert(1, nn.BatchNorm1d(8).double())
        trainer = trainer_for(task, plan_of([3], [[1, 1], [1]], 4))
        assert math.isfinite(trainer.step(task.inputs[:5], task.targets[:5]))
        state = trainer.state_dict()
        assert state["1.num_batches_tracked"] == 2 and state["1.running_var"].isfinite().all()
        with pytest.raises(loftnn.LoftError, match="more than 1 value per channel"):
            trainer.step(task.inputs[:1], task.targets[:1])


CLASS_WEIGHTS = torch.arange(1.0, 51.0, dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "loss_weight"),
    [
        (nn.CrossEntropyLoss(), None),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), None),
        (nn.CrossEntropyLoss(reduction="sum"), None),
        (lambda o, y: 0.5 * functional.cross_entropy(o, y) / 4, None),
        (lambda o, y: functional.nll_loss(o.log_softmax(1), y), None),
        (
            lambda o, y: functional.cross_entropy(o, y, reduction="sum") / (y >= 0).sum(),
            lambda y: (y >= 0).sum(),
        ),
        (
            lambda o, y: (
                functional.cross_entropy(o, y).mean() + 0.3 * functional.cross_entropy(2 * o, y)
            ),
            None,
        ),
        (lambda o, y: (o[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum(), None),
        (lambda o, y: o[:, 0][y >= 0].square().mean(), None),
        (lambda o, y: functional.mse_loss(o, 0 * o, reduction="sum") + 0.5 * o.sin().sum(), None),
        (lambda o, y: functional.cross_entropy(o, y, reduction="sum").div_(len(y)), None),
        (lambda o, y: functional.cross_entropy(o, y, reduction="sum") / 3, None),
    ],
    ids=[
        "ignored",
        "class weights",
        "sum",
        "scaled function",
        "nll",
        "loss_weight",
        "two heads",
        "mask",
        "selection",
        "two sums",
        "in place",
        "by the whole batch",
    ],
)
def test_the_loss_is_the_mean_over_the_targets_that_count(loss, loss_weight):
    @on_ranks(3)
    def results(rank):
        task = build(models.tied, 3)
        task.targets[0, 1:] = task.targets[1, 7:] = task.targets[2] = -100
        task.loss_fn = lambda logits, targets: loss(logits.transpose(1, 2), targets)
        return check_training(
            task, plan_of(["blocks.1"], [[1], [1, 1]], 2), loss_weight=loss_weight
        )

    assert_covered(results)


@pytest.mark.parametrize(("starts", "shares"), [([9], [[1], [1, 1]]), ([], [[1, 1, 1]])])
@pytest.mark.slow
def test_a_loss_that_the_model_computes_is_weighed_too(starts, shares):
    @on_ranks(3)
    def results(rank):
        task = build(models.gpt2, 6)
        task.targets[0, 2:] = task.targets[1, 7:] = task.targets[2] = -100
        task.inputs["labels"], task.loss_fn = task.targets, lambda outputs, _: outputs.loss
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of(starts, shares, 2))
        return check_step(task, trainer, twin, rtol=1e-5, atol=1e-6)  # its loss is float32

    assert_covered(results)


def test_parameters_of_the_loss_get_their_gradient_or_are_refused():
    @on_ranks(2)
    def _(rank):
        def task_and_temperature():
            task, heat = build(models.mlp), nn.Parameter(torch.ones((), dtype=torch.float64))
            task.targets[:3] = -100
            task.loss_fn = lambda outputs, targets: functional.cross_entropy(
                outputs * heat, targets
            )
            return task, heat

        (task, heat), (plain, expected) = task_and_temperature(), task_and_temperature()
        trainer_for(task, plan_of([2], [[1], [1]], 2)).step(task.inputs, task.targets)
        backward(plain, plain.model)
        torch.testing.assert_close(heat.grad, expected.grad if rank else None)
        with pytest.raises(InputError, match="Move them into the model"):
            trainer_for(plain, plan_of([], [[1, 1]], 1)).step(plain.inputs, plain.targets)


def test_replicas_that_would_drift_are_an_error():
    @on_ranks(2)
    def _(rank):
        task = build(models.gpt)
        task.model.tokens.max_norm = 0.01
        with pytest.raises(InputError, match="parameters that forward writes to"):
            trainer_for(task, plan_of([], [[1, 1]], 1)).step(task.inputs, task.targets)


class Placed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.place = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return super().forward(x) + self.place.unsqueeze(0)


def test_a_deferred_gradient_is_not_changed_by_the_next_microbatch():
    @on_ranks(2)
    def results(rank):
        task = build(models.mlp, 2)
        task.model[4] = Placed().double()
        return check_training(task, plan_of([2], [[1], [1]], 2))

    assert_covered(results)


class Shift(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.amount = slope, nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        return x + self.slope * self.amount


def test_clipping_uses_the_norm_over_all_stages():
    @on_ranks(3)
    def results(rank):
        def task():
            rows = torch.zeros(4, 1, dtype=torch.float64)
            return Task(nn.Sequential(Shift(3), Shift(4)), rows, rows, lambda out, _: out.mean())

        first, second = task(), task()
        net = wrapper_for(first, [1], [[1, 1], [1]], 2)
        net(first.inputs, first.targets)
        assert net.clip_grad_norm_(1.0).item() == pytest.approx(5)
        trainer = trainer_for(second, plan_of([1], [[1, 1], [1]], 2), max_grad_norm=1.0)
        trainer.step(second.inputs, second.targets)
        return [next(net.parameters()).grad.item(), owned(trainer)[0][1].grad.item()]

    assert results == [pytest.approx([share / 5] * 2) for share in (3, 3, 4)]


def test_evaluation_repeats_exactly_and_dropout_differs_between_replicas_and_steps():
    @on_ranks(3)
    def results(rank):
        task = build(models.mlp, dropout=0.5)
        inputs = task.inputs[:1].expand(8, -1)
        net = wrapper_for(task, [2], [[1], [1, 1]], 2)
        net.eval()
        first, second = net(inputs, task.targets), net(inputs, task.targets)
        assert first[1] == second[1] and not first[1].requires_grad
        assert all(parameter.grad is None for parameter in net.parameters())
        net.train()
        return [net(inputs, task.targets)[0] for _ in range(2)]

    assert results[0] == [None, None]
    pieces = [piece for steps in results[1:] for outputs in steps for piece in outputs.split(2)]
    assert len({tuple(piece.flatten().tolist()) for piece in pieces}) == 8


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(6, dtype=torch.float64) + index, index % 10


def test_loaders_that_are_seeded_alike_stay_aligned_with_dropout_on_one_stage():
    @on_ranks(2)
    def _(rank):
        task, loader = build(models.mlp, dropout=0.5), DataLoader(Noisy(), 8, shuffle=True)
        torch.manual_seed(1)
        expected = [batch for _ in range(3) for batch in loader]
        torch.manual_seed(1)
        trainer, seen = trainer_for(task, loftnn.PlanOptions(parallelism="pipeline")), []
        for _ in range(3):
            for batch in loader:
                trainer.step(*batch)
                seen.append(batch)
            trainer.evaluate(*batch)
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)


def test_different_targets_are_an_error_on_every_rank_and_leave_no_trace():
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([2], [[1], [1, 1]], 2))
        with pytest.raises(InputError, match="Ranks 0 and 2 differ in the targets.*same batch"):
            trainer.step(task.inputs, task.targets.roll(int(rank == 2)))
        with pytest.raises(
            InputError, match=r"inputs' shape: \[8, 6\] on rank 0, \[4, 6\] on rank 1"
        ):
            trainer.step(*(x[: 4 if rank == 1 else 8] for x in (task.inputs, task.targets)))
        with pytest.raises(InputError, match="same calls in the same order"):
            trainer.state_dict() if rank == 1 else trainer.step(task.inputs, task.targets)
        check_step(task, trainer, twin)
        with pytest.warns(UserWarning, match="different inputs"):
            trainer.step(task.inputs + rank, task.targets)


def test_replicas_have_one_set_of_batch_norm_statistics():
    @on_ranks(3)
    def results(rank):
        model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.Linear(1, 2)).double()
        inputs = torch.tensor([[-1.0], [1], [9], [11]] * 2, dtype=torch.float64)
        task = Task(model, inputs, torch.arange(8) % 2)
        trainer = trainer_for(task, plan_of([1], [[1, 1], [1]], 2))
        trainer.step(task.inputs, task.targets)
        state, outputs = trainer.state_dict(), trainer.predict(inputs[:1].expand(8, 1))
        assert state["0.num_batches_tracked"] == 2  # one update for each piece
        assert state["0.running_mean"].item() == (0 + 7.5) / 2
        assert (outputs == outputs[0]).all()
        return model[0].running_mean.item()

    assert results[0] == results[1]


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 10)
        self.table = nn.Embedding(6, 6)

    def forward(self, x, nothing=None, factor=2):
        h = self.first(x)
        index, positive, coarse, turned = h.argmax(1), h > 0, h.detach().bfloat16(), h.T
        rows, width = h.shape
        left, right = h.chunk(2, 1)
        h = self.second(h)
        h = h * positive + self.table(index) + coarse + turned.T * factor
        h = h.reshape(rows, width) + torch.cat([right, left], 1) + (0 if nothing is None else 1)
        return self.third(h) + x[:, :1] + left.sum(1, keepdim=True)


@pytest.mark.parametrize("starts", [[1, 2], [1, 3]])
def test_values_of_every_kind_cross_a_cut(starts):
    @on_ranks(4)
    def results(rank):
        task = build(models.mlp)
        task.model, task.inputs = Assorted().double(), (task.inputs, None, 3)
        return check_training(task, plan_of(starts, [[1], [1, 3], [1]], 2))

    assert_covered(results)


@pytest.mark.slow
def test_bfloat16_autocast_gives_what_one_process_gets_on_the_same_pieces():
    @on_ranks(2)
    def results(rank):
        task = build(models.gpt)
        task.model.float()
        twin, net = copy.deepcopy(task.model), wrapper_for(task, [5], [[1], [1]], 1)
        with torch.autocast("cpu", torch.bfloat16):
            outputs, loss = net(task.inputs, task.targets)
            expected = task.loss_fn(twin(task.inputs), task.targets)
        expected.backward()
        assert loss == expected and (rank == 0 or outputs.dtype == torch.bfloat16)
        return assert_same_gradients(net.named_parameters(), twin, rtol=1e-4, atol=1e-6)

    assert_covered(results)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass
class Report:
    time_major: torch.Tensor
    label: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 10)

    def forward(self, *, features, scale):
        hidden = self.first(features * scale)
        logits = self.second(hidden)
        return {"pair": Pair(logits, hidden), "more": [Report(hidden.T, "x"), None]}


@pytest.mark.parametrize(("starts", "shares"), [([1], [[1], [1, 1]]), ([], [[1, 1]])])
def test_keyword_inputs_and_nested_outputs_are_as_the_model_has_them(starts, shares):
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        inputs = {"features": task.inputs, "scale": torch.full((1, 6), 2.0, dtype=torch.float64)}
        loss_fn = lambda out, y: functional.cross_entropy(out["pair"].left, y["class"])  # noqa: E731
        task = Task(Nested().double(), inputs, {"class": task.targets}, loss_fn)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of(starts, shares, 2))
        check_step(task, trainer, twin)
        outputs, expected = trainer.predict(inputs), twin(**inputs)
        assert type(outputs["pair"]) is Pair and outputs["more"][1] is None
        assert type(outputs["more"][0]) is Report and outputs["more"][0].label == "x"
        torch.testing.assert_close(outputs["pair"], expected["pair"])
        torch.testing.assert_close(outputs["more"][0].time_major, expected["more"][0].time_major)


@pytest.mark.parametrize("frozen", [0, 2, 6])
def test_frozen_stages_stages_without_parameters_and_unused_parameters(frozen):
    @on_ranks(5)
    def results(rank):
        task, passes, real = build(models.mlp), [], torch.autograd.backward
        task.model[4].unused = nn.Parameter(torch.ones(3))
        task.model[frozen].requires_grad_(False)
        twin = copy.deepcopy(task.model)
        trainer = trainer_for(task, plan_of([1, 2, 5], [[1], [1], [1, 1], [1]], 2))
        result = check_step(task, trainer, twin)
        torch.autograd.backward = lambda *args: passes.append(1) or real(*args)
        trainer.step(task.inputs, task.targets)
        assert len(passes) == (0 if frozen == 0 and rank < 2 else 2)
        return result

    assert_covered(results)


def test_a_parameter_that_is_unfrozen_later_starts_to_train():
    @on_ranks(3)
    def results(rank):
        task = build(models.tied)
        task.model.tokens.requires_grad_(False)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([2], [[1, 1], [1]], 2))
        check_step(task, trainer, twin)
        for model in (task.model, twin):
            model.requires_grad_()
        return check_step(task, trainer, twin)

    assert_covered(results)


def test_ranks_that_start_from_different_seeds_get_the_weights_of_rank_0():
    @on_ranks(3)
    def results(rank):
        task = build(models.tied)
        twin, task.model = task.model, build(models.tied, seed=rank).model
        return check_step(task, trainer_for(task, plan_of(["blocks.1"], [[1, 1], [1]], 2)), twin)

    assert_covered(results)


def test_different_models_are_an_error_that_names_the_first_difference():
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        if rank == 2:
            task.model[2] = nn.Linear(8, 9).double()
        message = r"'2.weight': float64\[8, 8\] on rank 0, float64\[9, 8\] on rank 2"
        with pytest.raises(InputError, match=message):
            trainer_for(task, plan_of([], [[1, 1, 1]], 1))


def test_optimizer_and_scheduler_follow_one_process():
    @on_ranks(4)
    def _(rank):
        task = build(models.tied)
        adam = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
        decay = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=2)
        twin = copy.deepcopy(task.model)
        optimizer = adam(twin.parameters())
        scheduler = decay(optimizer)
        stages = [loftnn.Stage(0, [3]), loftnn.Stage("blocks.1", [2, 1], [0.7, 0.3])]  # not rank 0
        trainer = trainer_for(
            task, loftnn.Plan(stages, 2), adam, scheduler=decay, max_grad_norm=0.1
        )
        for _ in range(4):
            optimizer.zero_grad()
            assert trainer.step(task.inputs, task.targets) == pytest.approx(backward(task, twin))
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
        assert trainer.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
        torch.testing.assert_close(trainer.state_dict(), twin.state_dict(), **TOLERANCE)


def test_sparse_gradients_and_channels_last_weights_survive_replication():
    @on_ranks(3)
    def results(rank):
        torch.manual_seed(0)
        layers = (
            nn.Embedding(50, 4, sparse=True),
            nn.Conv2d(2, 3, 2),
            nn.Conv2d(3, 3, 2),
            nn.Flatten(),
        )
        model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
        task = Task(model, torch.randint(50, (8, 2, 3)), torch.randint(6, (8,)))
        twin = copy.deepcopy(model)
        trainer = trainer_for(task, plan_of([2], [[1, 1], [1]], 2), sgd)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, about sparse tensors
            result = check_step(task, trainer, twin)
        for name, parameter in owned(trainer):
            grad = parameter.grad
            assert grad.is_sparse if name == "0.weight" else grad.stride() == parameter.stride()
        return result

    assert_covered(results)
