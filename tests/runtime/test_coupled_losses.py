"""Losses that couple samples are exact, and ordinary ones keep running once for each piece."""

import copy
import functools
import itertools
import warnings

import models
import numpy as np
import pytest
import torch
from models import build
from oddities import Three
from outcomes import EXACT, explanation, outcome
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_step,
    owned,
    plan_of,
    trainer_for,
    wrapper_for,
)
from torch import nn
from torch.nn import functional

import loftnn

ROWS = 12


def contrastive(out, _):
    left, right = (functional.normalize(half) for half in out.chunk(2, 1))
    return functional.cross_entropy(5 * left @ right.T, torch.arange(len(out)))


def dice(out, y):
    p, hot = out.softmax(1), functional.one_hot(y, 10)
    return 1 - (2 * (p * hot).sum() + 1) / (p.sum() + hot.sum() + p.square().sum())


def dpo(out, y):
    chosen, rejected = out.log_softmax(1).gather(1, y[:, None]).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def ranking(out, y):
    better = (y[:, None] > y[None]).double()
    return (better * functional.softplus(out[None, :, 0] - out[:, None, 0])).mean()


def balanced(out, y):
    weights = 1 / torch.bincount(y, minlength=10).double().clamp(min=1)
    return (functional.cross_entropy(out, y, reduction="none") * weights[y]).mean()


def two_counts(out, y):
    return functional.cross_entropy(out, y.masked_fill(y < 4, -100)) + out.square().mean()


def supervised_contrast(out, y):
    same = (y[:, None] == y[None]) & ~torch.eye(len(out), dtype=torch.bool)
    return -((out @ out.T).log_softmax(1) * same).sum(1).mean()


def normalised_weights(out, y):
    counts = np.bincount(y.numpy(), minlength=10) + 1.0
    weights = torch.from_numpy(counts / counts.sum())[y]
    return (functional.cross_entropy(out, y, reduction="none") * weights).mean()


COUPLED = {
    "weights from NumPy": normalised_weights,
    "contrastive": contrastive,
    "Dice": dice,
    "RMSE": lambda out, y: functional.mse_loss(out[:, 0], y.double()).sqrt(),
    "ranking": ranking,
    "DPO": dpo,
    "two counts": two_counts,
    "two masks": lambda out, y: out[y > 1].square().mean() + out[:, :2].abs().mean(),
    "stacked means": lambda out, y: torch.stack([out.abs().mean(), out[y > 1].mean()]).mean(),
    "hardest half": lambda out, y: (
        functional.cross_entropy(out, y, reduction="none").topk(max(1, len(y) // 2))[0].mean()
    ),
    "variance": lambda out, _: functional.relu(1 - out.std(0)).mean(),
    "centred": lambda out, y: ((out[:, 0] - out[:, 0].mean()) * y).mean(),
    "pooled": lambda out, _: out.mean(0).square().sum(),
    "a weight from the batch": lambda out, y: out.square().mean() * y.double().mean().item(),
    "a rare label": lambda out, y: out.square().mean() * (1 + (y == y.max()).sum().item()),
    "class counts": balanced,
    "a mean times the rows": lambda out, y: functional.cross_entropy(out, y) * len(y),
    "an unknown divisor": lambda out, _: out.square().sum() / 7,
    "a fixed batch size": lambda out, _: out.view(ROWS // 2, 2, 10).prod(1).mean(),
    "a broadcast": lambda out, y: (out[:, :1] - y).square().mean(),
    "neighbours": lambda out, _: (out - out.roll(1, 0)).square().mean(),
    "a sum and a mean": lambda out, y: functional.cross_entropy(out, y) + out.square().sum(),
}
HYBRID = plan_of([3], [[1], [1, 2]], 2)


def with_loss(loss_fn, rows=ROWS, **options):
    task = build(models.mlp, rows, **options)
    task.loss_fn = loss_fn
    return task


@pytest.mark.slow
@pytest.mark.long
def test_each_kind_of_coupled_loss_is_exact_under_a_hybrid_plan():
    @on_ranks(3)
    def results(rank):
        return {n: outcome(functools.partial(with_loss, f), HYBRID) for n, f in COUPLED.items()}

    assert results == [dict.fromkeys(COUPLED, EXACT)] * 3


PLANS = {
    "one microbatch": plan_of([], [[3, 1, 2]], 1),
    "single rows": plan_of([], [[1]], ROWS),
    "all in flight": loftnn.Plan(
        [loftnn.Stage(0, [2], in_flight=3), loftnn.Stage(2, [1, 0], in_flight=3)], 3
    ),
    "returning": loftnn.Plan(
        [loftnn.Stage(0, [0, 1]), loftnn.Stage(2, [2]), loftnn.Stage(5, [1, 0], [2, 1])], 3
    ),
    "recomputing": plan_of([3], [[1, 1], [1]], 3, budget=0.0),
    "sharded": loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage(2, [1, 2], shard=True)], 2),
    "the planner's": None,
}


@pytest.mark.slow
def test_a_coupled_loss_is_exact_under_each_kind_of_plan():
    @on_ranks(3)
    def results(rank):
        tasks = [functools.partial(with_loss, COUPLED[name]) for name in ("DPO", "two masks")]
        return {name: [outcome(task, plan) for task in tasks] for name, plan in PLANS.items()}

    assert results == [{name: [EXACT] * 2 for name in PLANS}] * 3


def over(numerator, guard):
    return lambda out, y: (
        numerator(out.square().sum(1), y > 6).sum() / guard((y > 6).double().sum())
    )


NUMERATORS = [lambda errors, mask: errors * mask, lambda errors, _: errors]
GUARDS = [
    lambda count: count.clamp(min=1),
    lambda count: torch.clamp_min(0.3 * count, 1.0),
    lambda count: count + 1,
    lambda count: 1e-4 + count,
    lambda count: count.add_(0.5),
    lambda count: count,
    lambda count: max(count, 1),
    lambda count: (count + 1) * 2,
    lambda count: count.clamp(1, 2),
]


@pytest.mark.parametrize("microbatches", [2, 6])
def test_a_guarded_count_is_that_of_the_whole_batch_even_if_a_piece_has_none(microbatches):
    def task(loss_fn):
        built = with_loss(loss_fn)
        built.targets = built.targets.sort()[0]
        return built

    @on_ranks(2)
    def _(rank):
        for numerator, guard in itertools.product(NUMERATORS, GUARDS):
            make = functools.partial(task, over(numerator, guard))
            assert outcome(make, plan_of([], [[1, 1]], microbatches)) == EXACT


def test_an_evaluation_of_dice_is_that_of_the_whole_batch():
    @on_ranks(1)
    def _(rank):
        task = with_loss(dice)
        got = trainer_for(task, plan_of([], [[1]], 3)).evaluate(task.inputs, task.targets)
        assert got == pytest.approx(backward(task, task.model), rel=1e-9)


def test_targets_that_number_the_rows_of_the_batch_are_exact():
    def task():
        built = with_loss(lambda out, y: functional.cross_entropy(out[:, :5] @ out[:, 5:].T, y))
        built.targets = torch.arange(ROWS)
        return built

    assert on_ranks(3)(lambda rank: outcome(task, HYBRID)) == [EXACT] * 3


def test_a_loss_whose_first_step_agrees_by_symmetry_is_still_gathered():
    def task():
        built = with_loss(dpo)
        nn.init.zeros_(built.model[-1].weight), nn.init.zeros_(built.model[-1].bias)
        return built

    assert on_ranks(3)(lambda rank: outcome(task, HYBRID, steps=3)) == [EXACT] * 3


def test_counts_that_part_only_in_a_later_batch_are_noticed_then():
    @on_ranks(3)
    def results(rank):
        task = with_loss(two_counts)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, HYBRID)
        check_step(task, trainer, twin, targets=task.targets.clamp(min=4))
        return check_step(task, trainer, twin)

    assert_covered(results)


class Centred(nn.Module):
    """As DINO's loss does, it keeps a moving average of the outputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(10, dtype=torch.float64))

    def forward(self, out, y):
        loss = functional.cross_entropy(out - self.centre, y)
        self.centre.lerp_(out.detach().mean(0), 0.5)
        return loss


def test_a_loss_with_a_state_sees_each_batch_once():
    @on_ranks(2)
    def _(rank):
        for plan in (plan_of([], [[1]], 3), plan_of([], [[1, 1]], 1)):
            assert outcome(lambda: with_loss(Centred()), plan, steps=3) == EXACT


def hardest_positive(out, y):
    distances = torch.cdist(out, out.detach()) * (y[:, None] == y)
    return functional.cross_entropy(out, y) + distances.amax(1).mean()


@pytest.mark.parametrize("loss_fn", [supervised_contrast, hardest_positive])
def test_a_loss_over_pairs_is_gathered_although_a_few_rows_have_no_pair(loss_fn):
    def task():
        built = with_loss(loss_fn, rows=16)
        built.targets = torch.arange(16) % 8
        return built

    assert on_ranks(1)(lambda rank: outcome(task, plan_of([], [[1]], 2))) == [EXACT]


def test_a_coupled_term_whose_weight_starts_at_zero_is_noticed_when_it_counts():
    @on_ranks(1)
    def _(rank):
        weight = [0.0]

        def loss_fn(out, y):
            others = out[torch.arange(len(out)).flip(0)]
            return (
                functional.cross_entropy(out, y)
                + weight[0] * (others * torch.linspace(0, 1, len(out))[:, None]).mean()
            )

        task = with_loss(loss_fn)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, plan_of([], [[1]], 2))
        for weight[0] in (0.0, 0.5):
            check_step(task, trainer, twin)


def test_a_number_from_the_data_is_noticed_between_accumulated_batches():
    @on_ranks(1)
    def _(rank):
        task = with_loss(lambda out, y: functional.cross_entropy(out, y) / (1 + y.max().item()))
        task.targets = task.targets.sort()[0]
        expected, trainer = backward(task, copy.deepcopy(task.model)), trainer_for(task, None)
        trainer.accumulate(task.inputs[:6], task.targets[:6])
        assert trainer.step(task.inputs[6:], task.targets[6:]) == pytest.approx(expected)


def test_accumulated_batches_with_other_constants_are_told_of():
    @on_ranks(1)
    def _(rank):
        task = with_loss(lambda out, targets: targets[1] * dice(out, targets[0]))
        trainer = trainer_for(task, plan_of([], [[1]], 1))
        trainer.accumulate(task.inputs, (task.targets, 0.3))
        with pytest.warns(loftnn.InexactWarning, match="batches cannot be joined"):
            trainer.step(task.inputs, (task.targets, 0.6))


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.rand(x.shape, generator=self.generator, dtype=x.dtype)


def test_a_generator_of_the_models_own_draws_the_same_in_both_passes():
    def task():
        built = with_loss(COUPLED["RMSE"])
        built.model.insert(1, Noise())
        return built

    assert on_ranks(1)(lambda rank: outcome(task, plan_of([], [[1]], 2))) == [EXACT]


def test_a_model_that_differentiates_may_have_a_coupled_loss():
    def forces(model, x):
        energy = model.b(model.a(x.requires_grad_()).tanh()).sum()
        return model.c(torch.autograd.grad(energy, x, create_graph=True)[0])

    def task():
        built = with_loss(COUPLED["RMSE"])
        built.model = Three(forces)
        return built

    assert on_ranks(1)(lambda rank: outcome(task, plan_of([], [[1]], 2))) == [EXACT]


def test_a_loss_that_calls_torch_distributed_is_told_of_and_never_hangs():
    def logging(out, y):
        loss = COUPLED["RMSE"](out, y)
        torch.distributed.all_reduce(loss.detach().clone())
        return loss

    @on_ranks(2)
    def _(rank):
        task = functools.partial(with_loss, logging)
        assert "couples samples and calls torch.distributed" in outcome(
            task, plan_of([], [[1, 1]], 1)
        )
        built = task()
        with pytest.raises(loftnn.LoftError, match="not every rank computes it"):
            trainer_for(built, plan_of([3], [[1], [1]], 1)).step(built.inputs, built.targets)


def test_both_passes_draw_the_same_masks_and_update_batch_norm_once():
    @on_ranks(2)
    def _(rank):
        found = []
        for in_flight in (1, 3):
            task = with_loss(contrastive, dropout=0.5)
            task.model.insert(1, nn.BatchNorm1d(8).double())
            stages = [loftnn.Stage(s, [n], in_flight=in_flight) for n, s in enumerate((0, 3))]
            with trainer_for(task, loftnn.Plan(stages, 3)) as trainer:
                found.append([trainer.step(task.inputs, task.targets), trainer.state_dict()])
        torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)
        assert found[0][1]["1.num_batches_tracked"] == 3


def test_accumulated_batches_and_evaluation_share_one_coupled_loss():
    @on_ranks(3)
    def results(rank):
        task = with_loss(contrastive)
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, HYBRID)
        expected = backward(task, twin)
        assert trainer.evaluate(task.inputs, task.targets) == pytest.approx(expected, rel=1e-9)
        for rows in (slice(0, 1), slice(1, 8)):
            trainer.accumulate(task.inputs[rows], task.targets[rows])
        assert trainer.step(task.inputs[8:], task.targets[8:]) == pytest.approx(expected, rel=1e-9)
        return assert_same_gradients(owned(trainer), twin)

    assert_covered(results)


def test_the_wrappers_gather_too_and_add_to_earlier_gradients():
    @on_ranks(3)
    def results(rank):
        task = with_loss(dice)
        twin, net = copy.deepcopy(task.model), wrapper_for(task, [3], [[1], [1, 1]], 2)
        for _ in range(2):
            outputs, loss = net(task.inputs, task.targets)
            assert loss.item() == pytest.approx(backward(task, twin), rel=1e-9)
        assert rank == 0 or len(outputs) == ROWS // 2
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_the_models_own_losses_enter_a_coupled_one_by_their_counts():
    def body(model, inputs):
        x, y = inputs
        out = model.c(model.b(model.a(x)))
        return out, functional.cross_entropy(out, y), out.square().sum()

    def task():
        built = with_loss(lambda out, y: contrastive(out[0], y) + out[1].sqrt() + 0.1 * out[2])
        built.model = Three(body)
        built.inputs = [built.inputs, built.targets.masked_fill(built.targets < 4, -100)]
        return built

    assert on_ranks(3)(lambda rank: outcome(task, plan_of([1], [[1], [1, 2]], 2))) == [EXACT] * 3


@pytest.mark.parametrize("with_targets", [False, True])
def test_local_outputs_are_gathered_and_local_targets_never_travel_for_that(with_targets):
    @on_ranks(2)
    def _(rank):
        task = with_loss(dpo if with_targets else lambda out, _: (out[1:] * out[:-1]).mean())
        twin, own = copy.deepcopy(task.model), slice(0, 8) if rank == 0 else slice(8, None)
        batch = task.inputs[own], task.targets[own] if with_targets else None
        sgd = functools.partial(torch.optim.SGD, lr=0.1)
        plan = plan_of([], [[1, 1]], 2)
        trainer = loftnn.Trainer(
            task.model, task.loss_fn, sgd, sample=batch, plan=plan, data="local"
        )
        if with_targets:
            with pytest.warns(loftnn.InexactWarning, match="the targets stay on their ranks"):
                trainer.step(*batch)
        else:
            assert trainer.step(*batch) == pytest.approx(backward(task, twin), rel=1e-9)
            assert_same_gradients(owned(trainer), twin)


ORDINARY = {
    "cross-entropy": functional.cross_entropy,
    "reshaped": lambda out, y: functional.cross_entropy(out.view(-1, 10).float(), y.reshape(-1)),
    "focal": lambda out, y: (
        (lambda ce: (1 - (-ce).exp()) ** 2 * ce)(functional.cross_entropy(out, y, reduction="none"))
    ).mean(),
    "gathered": lambda out, y: -out.log_softmax(-1).gather(1, y.unsqueeze(1)).squeeze(1).mean(),
    "masked": lambda out, y: (out.square().sum(1) * (y > 2)).sum() / (y > 2).sum().clamp(min=1),
    "cosine": lambda out, _: 1 - functional.cosine_similarity(out[:, :5], out[:, 5:]).mean(),
    "distillation": lambda out, _: functional.kl_div(
        out.log_softmax(1), (0.5 * out.detach()).softmax(1), reduction="batchmean"
    ),
}


class Counting:
    """Its attributes are those of a class that LoftNN would not restore."""

    def __init__(self, loss_fn):
        self.loss_fn, self.rows = loss_fn, bytearray()

    def __call__(self, out, y):
        self.rows.append(len(y))
        (out.argmax(1) == y).sum().item()
        return self.loss_fn(out, y)


def test_an_ordinary_loss_runs_once_for_each_piece():
    @on_ranks(2)
    def results(rank):
        warnings.simplefilter("error", loftnn.InexactWarning)
        rows = {}
        for name, loss_fn in ORDINARY.items():
            task = with_loss(Counting(loss_fn), rows=18)
            with trainer_for(task, plan_of([], [[4, 5]], 2)) as trainer:
                trainer.step(task.inputs, task.targets)
            rows[name] = list(task.loss_fn.rows)
        return rows

    assert results == [{name: [count] * 2 for name in ORDINARY} for count in (4, 5)]


def test_an_unknown_operation_is_tried_once_and_then_keeps_the_ordinary_path():
    @on_ranks(1)
    def _(rank):
        task = with_loss(Counting(lambda out, y: -out.log_softmax(1)[range(len(y)), y].mean()))
        trainer = trainer_for(task, plan_of([], [[1]], 2))
        trainer.step(task.inputs, task.targets)
        assert len(task.loss_fn.rows) > 2
        task.loss_fn.rows.clear()
        trainer.step(task.inputs, task.targets)
        assert list(task.loss_fn.rows) == [6, 6]


@pytest.mark.slow
def test_the_planner_hears_of_a_coupled_loss_and_explains_it():
    @on_ranks(2)
    def results(rank):
        options = loftnn.PlanOptions(num_microbatches=2, parallelism="pipeline")
        return explanation(functools.partial(with_loss, contrastive), options)

    assert all("it is computed once, on the outputs of the whole batch" in text for text in results)
