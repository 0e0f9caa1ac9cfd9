"""Models that pieces or cuts would change are exact under the planner, and told of under a plan."""

import copy
import functools
import pickle
import random
import re
import types
import warnings

import models
import numpy as np
import pytest
import torch
import torch.distributed as dist
from models import Task, build
from oddities import Body, Three, plain
from outcomes import EXACT, explanation, outcome
from ranks import on_ranks
from reference import plan_of, trainer_for, wrapper_for
from tiers import quick_only
from torch import nn
from torch.nn import functional

import loftnn
from loftnn.graph.capture import CaptureCache
from loftnn.graph.state import ModelState
from loftnn.planning.restrictions import Restrictions
from loftnn.runtime.diagnosis import Diagnosis
from loftnn.runtime.loss import Objective
from loftnn.runtime.work import GlobalBatch, split_sample

CPU = torch.device("cpu")
CUT, MICROBATCHES, REPLICAS = (
    plan_of([1, 2], [[1], [1], [1]], 1),
    plan_of([], [[1]], 3),
    plan_of([], [[3, 1, 2]], 1),
)


def task_of(middle=None, body=plain, loss_fn=functional.cross_entropy):
    task = build(models.mlp, 12)
    return Task(Three(body, middle and middle()), task.inputs, task.targets, loss_fn)


def in_body(function):
    return lambda: task_of(lambda: Body(function))


def restrictions_of(task):
    state = ModelState(task.model)
    batch = GlobalBatch(*split_sample((task.inputs, task.targets), CaptureCache(state, CPU)))
    return Diagnosis(state, CPU, Objective(task.loss_fn, None), batch).restrictions()


class Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.1 * ctx.saved_tensors[0] / len(gradient)


def counts_samples(module, x):
    module.seen += len(x)
    return x


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, 6))

    def forward(self, x):
        nearest = torch.cdist(x, self.codes).argmin(1)
        chosen, hot = self.codes[nearest], functional.one_hot(nearest, 4).to(x)
        self.codes.lerp_(hot.T @ x.detach() / hot.sum(0).clamp(min=1)[:, None], 0.1)
        return x + (chosen - x).detach()


def clips_its_gradient(_, x):
    x.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=0.01))
    return x + 0


def carries_a_state(module, x):
    if getattr(module, "carried", torch.empty(0)).shape == x.shape:
        x = x + module.carried
    module.carried = x.detach()
    return x


def differentiates(model, x):
    x = x.requires_grad_()
    potential = model.b(model.a(x).tanh()).tanh().sum()
    return model.c(torch.autograd.grad(potential, x, create_graph=True)[0])


def slope_in_the_loss():
    def loss_fn(outputs, y):
        out, x = outputs
        slope = torch.autograd.grad(out.tanh().sum(), x, create_graph=True)[0]
        return functional.cross_entropy(out, y) + slope.square().mean()

    return task_of(body=lambda m, x: (plain(m, x.requires_grad_()), x), loss_fn=loss_fn)


PENALTIES, CONTEXT = [], types.SimpleNamespace(total=0.0)


def appends(_, x):
    PENALTIES.append(x.square().mean())
    return x


def adds_the_list(out, y):
    loss = functional.cross_entropy(out, y) + sum(PENALTIES)
    PENALTIES.clear()
    return loss


def accumulates(_, x):
    CONTEXT.total = CONTEXT.total + x.square().mean()
    return x


def adds_the_total(out, y):
    loss, CONTEXT.total = functional.cross_entropy(out, y) + CONTEXT.total, 0.0
    return loss


def penalty_as_attribute():
    def keeps(module, x):
        module.penalty = x.square().mean()
        return x

    task = task_of(lambda: Body(keeps))
    task.loss_fn = lambda out, y: functional.cross_entropy(out, y) + task.model.b.penalty
    return task


def decay_in_the_loss():
    task = task_of()
    decay = lambda: sum(p.square().sum() for p in task.model.parameters())  # noqa: E731
    task.loss_fn = lambda out, y: functional.cross_entropy(out, y) + 0.01 * decay()
    return task


def own_loss_of(function):
    return lambda: task_of(body=lambda m, x: function(plain(m, x)), loss_fn=lambda loss, _: loss)


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.bags = kind, nn.EmbeddingBag(20, 6)
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 10)

    def forward(self, x, other):
        if self.kind == "bags":
            return self.c(self.b(self.a(self.bags(x, other))))
        h = self.a(x)
        if self.kind == "offsets":
            spans = zip(other[:-1].tolist(), other[1:].tolist(), strict=True)
            h = torch.cat([h[first:end].cumsum(0) for first, end in spans])
        elif self.kind == "edges":
            h = h.index_add(0, other[1], h[other[0]])
        elif self.kind == "table":
            h = (h @ other.T).softmax(1) @ other
        return self.c(self.b(h))


def packed(kind, other):
    def make():
        task = build(models.mlp, 12)
        x, y = task.inputs, task.targets
        if kind == "bags":
            x, y = torch.randint(20, (12,)), y[: len(other)]
        return Task(Packed(kind).double(), (x, other), y)

    return make


MIXES, PART = "Body 'b' mixes the samples", "On a part of the batch, Packed raises|Packed mixes"
BUFFER, GRADIENT = "'b' updates its buffer", "another gradient than the whole"
# What each plan says: a cut alone, microbatches, and replicas.
CASES = {
    "a mean over the batch": (in_body(lambda _, x: x - x.mean(0)), None, MIXES, MIXES),
    "a shuffle": (in_body(lambda _, x: x + x.roll(1, 0)), None, MIXES, MIXES),
    "a scale by the rows": (in_body(lambda _, x: x / x.shape[0]), None, MIXES, MIXES),
    "attention across rows": (in_body(lambda _, x: (x @ x.T).softmax(1) @ x), None, MIXES, MIXES),
    "mixing behind a zero": (
        in_body(lambda m, x: x + (m.inner.bias - m.inner.bias.detach()) * x.mean(0)),
        *(None, GRADIENT, GRADIENT),
    ),
    "a penalty in backward": (
        in_body(lambda _, x: Penalised.apply(x)),
        *(None, f"{GRADIENT}.*Body 'b' calls the autograd function Penalised", GRADIENT),
    ),
    "a hook on an activation": (in_body(clips_its_gradient), None, GRADIENT, GRADIENT),
    "spectral norm": (
        lambda: task_of(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))),
        *(None, "_SpectralNorm.*updates its buffer", EXACT),
    ),
    "a count of samples": (in_body(counts_samples), None, EXACT, BUFFER),
    "a codebook": (lambda: task_of(Codebook), None, "Codebook 'b'", "Codebook 'b'"),
    "a global list": (
        lambda: task_of(lambda: Body(appends), loss_fn=adds_the_list),
        *("loss_fn reaches into Body 'b'", EXACT, EXACT),
    ),
    "a global total": (
        lambda: task_of(lambda: Body(accumulates), loss_fn=adds_the_total),
        *("loss_fn reaches into Body 'b'", EXACT, EXACT),
    ),
    "an attribute": (penalty_as_attribute, "loss_fn reaches into Body 'b'", EXACT, EXACT),
    "weight decay in the loss": (decay_in_the_loss, "another stage would hold", EXACT, EXACT),
    "a gradient in forward": (
        lambda: task_of(body=differentiates),
        *(r"cannot be cut: it calls grad at .*test_split_check.py:\d+", EXACT, EXACT),
    ),
    "a gradient in the loss": (slope_in_the_loss, "cannot be cut", EXACT, EXACT),
    "RMSE in forward": (
        own_loss_of(lambda out: out.square().mean().sqrt()),
        *(None, "loss of Three is no mean or sum", "loss of Three"),
    ),
    "a contrastive loss in forward": (
        own_loss_of(lambda out: (out @ out.T).logsumexp(1).mean()),
        *(None, "Three.*loss_fn computes it", "Three"),
    ),
    "offsets": (packed("offsets", torch.tensor([0, 5, 7, 12])), None, PART, PART),
    "offsets of single rows": (packed("offsets", torch.tensor([*range(8), 12])), None, PART, PART),
    "edges": (packed("edges", torch.tensor([[0, 3, 11], [9, 2, 1]])), None, PART, PART),
    "a table of as many rows": (packed("table", torch.eye(12, 6).double()), None, PART, PART),
}

QUICK = ["a mean over the batch", "a penalty in backward", "a count of samples", "a global list"]


@pytest.mark.parametrize("name", quick_only(QUICK, CASES))
def test_what_a_split_would_change_is_told_of_and_the_planner_is_exact(name):
    expected = CASES[name][1:]

    @on_ranks(3)
    def results(rank):
        make = CASES[name][0]
        layers = len(loftnn.layers(make().model, make().inputs))
        cut = plan_of([layers - 1], [[1], [1]], 1)
        plans = [None, cut if expected[0] else None, MICROBATCHES, REPLICAS]
        found = {plan: outcome(make, plan) for plan in dict.fromkeys(plans)}
        assert not PENALTIES and CONTEXT.total == 0
        return [found[plan] for plan in plans]

    for found in results:
        for said, pattern in zip(found, [EXACT, *expected], strict=True):
            assert (
                re.search(pattern or EXACT, said, re.DOTALL) if pattern != EXACT else said == EXACT
            ), said


@pytest.mark.slow
def test_targets_without_rows_keep_the_batch_whole_or_are_refused():
    @on_ranks(2)
    def _(rank):
        make = packed("bags", torch.tensor([0, 5, 7]))
        assert outcome(make, None) == EXACT
        assert "No microbatches or replicas: The inputs have 12 rows" in explanation(make)
        with pytest.raises(loftnn.LoftError, match="no target tensor has"):
            outcome(make, MICROBATCHES)


def test_the_explanation_says_why_what_it_costs_and_what_would_allow_more():
    text = on_ranks(2)(lambda rank: explanation(CASES["RMSE in forward"][0]))[0]
    assert "No microbatches or replicas: The loss of Three" in text
    assert "exact if loss_fn computes it" in text and "If the batch could be split, a step" in text


def test_a_script_that_does_not_mind_the_warning_goes_on_and_hears_it_once():
    @on_ranks(2)
    def _(rank):
        task = CASES["a mean over the batch"][0]()
        net = wrapper_for(task, [1], [[1], [1]], 2)
        with pytest.warns(loftnn.InexactWarning, match=f"{MIXES}.*one microbatch") as heard:
            losses = [net(task.inputs, task.targets)[1] for _ in range(3)]
        assert len(heard) == 1 and losses[0] == losses[2]


def test_a_later_mode_and_accumulation_are_checked_too():
    @on_ranks(1)
    def _(rank):
        warnings.simplefilter("error", loftnn.InexactWarning)
        task = in_body(lambda m, x: x - x.mean(0) if m.training else x)()
        task.model.eval()
        trainer = trainer_for(task, None)
        for trains in (False, True):
            task.model.train(trains)
            trainer.accumulate(task.inputs, task.targets)
            if trains:
                with pytest.raises(loftnn.InexactWarning, match=f"{MIXES}.*no accumulation"):
                    trainer.step(task.inputs, task.targets)
            trainer.step(task.inputs, task.targets)


def test_a_sample_of_equal_rows_hides_nothing():
    task = in_body(lambda _, x: x - x.mean(0))()
    task.inputs = torch.zeros_like(task.inputs)
    assert MIXES in restrictions_of(task).microbatches


def test_a_state_that_starts_afresh_at_each_new_size_is_found():
    assert MIXES in restrictions_of(in_body(carries_a_state)()).microbatches


def test_padding_to_the_longest_sample_is_found_although_the_first_rows_are_as_long():
    task = task_of(body=lambda m, batch: plain(m, batch[0] / batch[1].max()))
    task.inputs = [task.inputs, torch.tensor([9] * 10 + [4, 2])]
    assert "mixes the samples" in restrictions_of(task).replicas


def test_a_weight_that_switches_mixing_on_is_checked_when_it_does():
    @on_ranks(1)
    def _(rank):
        task = task_of(body=lambda m, batch: plain(m, torch.lerp(batch[0].flip(0), *batch)))
        x, task.inputs = task.inputs, [task.inputs, 1.0]
        trainer = trainer_for(task, MICROBATCHES)
        trainer.step(task.inputs, task.targets)
        with pytest.warns(loftnn.InexactWarning, match="mixes the samples"):
            trainer.step([x, 0.6], task.targets)


def test_a_masked_mean_in_forward_is_exact():
    make = own_loss_of(lambda out: (out * (out > 0)).sum() / (out > 0).sum().clamp(min=1))
    assert on_ranks(3)(lambda rank: outcome(make, REPLICAS)) == [EXACT] * 3


def test_a_model_that_fails_on_single_rows_gets_none():
    make = in_body(lambda _, x: x.squeeze().softmax(1))
    assert on_ranks(1)(lambda rank: outcome(make, plan_of([], [[1]], 12))) == [EXACT]


def test_a_loss_term_from_an_earlier_stage_keeps_its_count():
    def body(model, inputs):
        x, y = inputs
        early = functional.cross_entropy(model.a(x), y)
        return early + functional.cross_entropy(model.c(model.b(x)), y)

    def make():
        task = task_of(body=body, loss_fn=lambda loss, _: loss)
        task.inputs = [task.inputs, task.targets.masked_fill(task.targets > 5, -100)]
        return task

    assert on_ranks(2)(lambda rank: outcome(make, plan_of([1], [[1], [1]], 3))) == [EXACT] * 2


def test_inputs_that_the_model_differentiates_by_may_require_a_gradient():
    def make():
        task = task_of(body=differentiates)
        task.inputs.requires_grad_()
        return task

    assert on_ranks(2)(lambda rank: outcome(make, None)) == [EXACT] * 2


def test_a_model_that_runs_only_on_its_own_weights_trains_on_one_device():
    def checks(module, x):
        assert module.inner.bias.sum() > 5 or module.inner.weight.sum() == 7
        return x

    def make():
        task = in_body(checks)()
        nn.init.constant_(task.model.b.inner.bias, 2)
        return task

    @on_ranks(2)
    def _(rank):
        assert outcome(make, None) == EXACT
        assert "On stand-in weights, Body 'b' raises AssertionError" in explanation(make)


def sums_over_ranks(_, x):
    total = x.detach().sum(0)
    dist.all_reduce(total)
    return x + total


@pytest.mark.slow
def test_a_collective_in_forward_is_told_of_and_never_hangs():
    @on_ranks(2)
    def _(rank):
        make, said = in_body(sums_over_ranks), r"Body 'b' calls torch.distributed \(allreduce\)"
        for plan in (None, plan_of([1], [[1], [1]], 2), plan_of([], [[1]], 1)):
            assert re.search(said, outcome(make, plan))
        task = make()
        with pytest.warns(loftnn.InexactWarning, match=said), trainer_for(task, None) as trainer:
            assert trainer.step(task.inputs, task.targets) > 0


HARMLESS = {
    "dropout": lambda: nn.Dropout(0.5),
    "attention's dropout": lambda: Body(
        lambda _, x: functional.scaled_dot_product_attention(*[x[:, :, None]] * 3, dropout_p=0.5)[
            ..., 0
        ]
    ),
    "an encoder layer": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 2)), nn.TransformerEncoderLayer(2, 1, 4, batch_first=True), nn.Flatten()
    ),
    "BatchNorm": lambda: nn.BatchNorm1d(6),
    "BatchNorm without statistics": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "noise": lambda: Body(lambda _, x: x + torch.randn_like(x) * torch.rand(len(x), 1).to(x)),
    "Gumbel noise": lambda: Body(lambda _, x: functional.gumbel_softmax(x)),
    "a draw from Python": lambda: Body(lambda _, x: x * random.random()),
    "noise from NumPy": lambda: Body(lambda _, x: x + torch.tensor(np.random.rand(*x.shape)).to(x)),
    "a kept attention map": lambda: Body(lambda m, x: setattr(m, "map", x.softmax(1)) or x),
    "a count of calls": lambda: Body(lambda m, x: setattr(m, "calls", m.calls + 1) or x),
    "a cast": lambda: Body(lambda _, x: x.bfloat16().to(x.dtype)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HARMLESS)
def test_the_check_raises_no_false_alarm_and_leaves_no_trace(name, dtype):
    task = task_of(HARMLESS[name])
    task.model.to(dtype)
    task.inputs = task.inputs.to(dtype)

    def everything():
        attributes = [sorted(vars(module)) for module in task.model.modules()]
        streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        return (
            copy.deepcopy(task.model.state_dict()),
            streams[0],
            pickle.dumps((attributes, streams[1:])),
        )

    before = everything()
    assert restrictions_of(task) == Restrictions()
    after = everything()
    torch.testing.assert_close(after[:2], before[:2], rtol=0, atol=0)
    assert after[2] == before[2] and all(p.grad is None for p in task.model.parameters())


def test_mixing_shows_through_noise_that_cannot_be_held_still():
    noisy = in_body(lambda _, x: x - x.mean(0) + torch.tensor(np.random.rand(*x.shape)))
    assert "mixes the samples" in restrictions_of(noisy()).replicas


@pytest.mark.slow
def test_a_plain_model_is_checked_once_and_again_when_its_code_changes(tmp_path):
    @on_ranks(1, LOFTNN_CACHE_DIR=str(tmp_path))
    def _(rank):
        runs, real = [], Diagnosis.restrictions
        Diagnosis.restrictions = lambda *args: runs.append(1) or real(*args)
        plan = loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage(1, [0])], 2)
        assert [outcome(task_of, plan) for _ in range(2)] == [EXACT] * 2 and len(runs) == 1
        other = functools.partial(task_of, body=lambda m, x: plain(m, x.roll(1, 0)))
        assert "Three mixes the samples" in outcome(other, plan)


@pytest.mark.slow
def test_the_explanation_gives_the_rows_that_batch_norm_sees():
    @on_ranks(2)
    def results(rank):
        make = functools.partial(task_of, lambda: nn.BatchNorm1d(6))
        whole = loftnn.PlanOptions(parallelism="none", num_microbatches=1)
        assert outcome(make, whole) == EXACT and "BatchNorm" not in explanation(make, whole)
        return explanation(make, loftnn.PlanOptions(parallelism="pipeline", num_microbatches=3))

    assert "BatchNorm sees 4 of the 12 rows at a time" in results[0]
    assert "PlanOptions(parallelism='none', num_microbatches=1)" in results[0]


def test_outputs_that_are_all_nan_on_stand_ins_pass_for_nothing():
    task = in_body(lambda m, x: x @ m.inner.weight.sqrt())()
    assert "all outputs of the model are NaN" in restrictions_of(task).unchecked
