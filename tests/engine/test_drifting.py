"""Scripts that change the model, optimizers that need all of it, and replicas that differ."""

import copy
import functools
import math
import warnings

import models
import pytest
import torch
from models import Task, build
from outcomes import EXACT, outcome
from ranks import on_ranks
from reference import backward, check_step, plan_of, sgd, trainer_for, wrapper_for
from torch import nn
from torch.nn import functional

import loftnn
from loftnn.errors import InputError

PIPELINE, REPLICAS, HYBRID = (
    plan_of([3], [[1], [1]], 2),
    plan_of([], [[1, 1]], 1),
    plan_of([3], [[1], [1, 1]], 2),
)
SHARDED = loftnn.Plan([loftnn.Stage(0, [0, 1], shard=True)])
mlp = functools.partial(build, models.mlp)

CHANGES = {
    "6.bias": lambda model: model.__setitem__(6, nn.Linear(8, 10).double()),
    "7.weight": lambda model: model.append(nn.Linear(10, 10, bias=False)),
    "0.weight": lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 6))),
    "scale": lambda model: model.register_parameter("scale", nn.Parameter(torch.ones(1))),
}


def test_a_parameter_that_comes_after_the_start_is_refused_and_never_lost():
    @on_ranks(2)
    def _(rank):
        for name, change in CHANGES.items():
            task = mlp()
            with trainer_for(task, PIPELINE) as trainer:
                trainer.step(task.inputs, task.targets)
                change(task.model)
                for call in (lambda: trainer.step(task.inputs, task.targets), trainer.state_dict):  # noqa: B023
                    with pytest.raises(InputError, match=f"replaced or removed '{name}'.*first"):
                        call()
        task = mlp()
        net = wrapper_for(task, [3], [[1], [1]], 2)
        CHANGES["6.bias"](task.model)
        with pytest.raises(InputError, match="'6.bias'"):
            net(task.inputs, task.targets)


def test_a_new_module_without_parameters_and_writes_to_the_weights_are_followed():
    @on_ranks(2)
    def _(rank):
        task = mlp()
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, PIPELINE)
        check_step(task, trainer, twin)
        for model in (task.model, twin):
            model[1] = nn.Sigmoid()
            for parameter in model.parameters():
                parameter.data.clamp_(-0.2, 0.2)
        check_step(task, trainer, twin)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_new_module_is_checked_and_planned_for():
    @on_ranks(2)
    def _(rank):
        task, options = mlp(), loftnn.PlanOptions(parallelism="pipeline")
        twin, trainer = copy.deepcopy(task.model), trainer_for(task, options)
        for middle in (nn.Tanh(), nn.Sequential(nn.Tanh(), Centring())):
            task.model[1] = twin[1] = middle
            check_step(task, trainer, twin)
        assert trainer.plan.num_microbatches == 1


def test_a_follower_may_start_in_another_mode():
    @on_ranks(2)
    def _(rank):
        task = mlp()
        task.model.train(rank == 0)
        batch, expected = (task.inputs, task.targets), backward(task, copy.deepcopy(task.model))
        options = {"sample": None if rank else batch, "data": "local"}
        with loftnn.Trainer(task.model, task.loss_fn, sgd, **options) as trainer:
            assert not trainer.follow() if rank else trainer.step(*batch) == pytest.approx(expected)


READS = [
    lambda teacher, student: teacher.mul_(0.9).add_(student, alpha=0.1),
    lambda teacher, student: teacher.data.lerp_(student.data, 0.1),
    lambda teacher, student: teacher.copy_(0.9 * teacher + 0.1 * student.detach()),
    lambda teacher, student: teacher.__iadd__(0.1 * student.clone()),
    lambda teacher, student: torch._foreach_lerp_([teacher], [student], 0.1),
    lambda _, student: student.norm().item(),
    lambda _, student: student.cpu(),
]


def test_reading_the_weights_of_another_stage_is_refused():
    @on_ranks(2)
    def _(rank):
        task = mlp()
        teacher, _ = copy.deepcopy(task.model), trainer_for(task, PIPELINE)
        here, there = [0, 6][rank], [6, 0][rank]
        for read in READS:
            with torch.no_grad():
                read(teacher[here].weight, task.model[here].weight)
                with pytest.raises(
                    InputError, match=f"'{there}.weight', which another stage holds"
                ):
                    read(teacher[there].weight, task.model[there].weight)
        with pytest.warns(UserWarning, match="lacks the weights"):
            assert copy.deepcopy(task.model.state_dict())[f"{there}.bias"].is_meta
        assert copy.deepcopy(task.model)[there].weight.shape == teacher[there].weight.shape


def test_a_write_that_a_rank_without_data_would_miss_is_refused():
    @on_ranks(2)
    def _(rank):
        task = mlp()
        sample = None if rank else (task.inputs, task.targets)
        options = {"sample": sample, "plan": PIPELINE, "data": "local"}
        with loftnn.Trainer(task.model, task.loss_fn, sgd, **options) as trainer:
            if rank:
                return trainer.follow()
            with pytest.raises(InputError, match="writes to '6.weight', which a rank without data"):
                task.model[6].weight.data.clamp_(-0.1, 0.1)
            with pytest.raises(InputError, match="writes to '6.bias'"):
                nn.init.normal_(task.model[6].bias)
            task.model[5] = nn.Tanh()
            with pytest.raises(InputError, match="the ranks without data cannot follow"):
                trainer.step(*sample)


def test_a_discriminator_inside_the_generators_loss_gets_the_way_that_works():
    @on_ranks(2)
    def _(rank):
        critic = Task(
            nn.Sequential(nn.Linear(10, 4), nn.Linear(4, 1)).double(),
            *[torch.ones(8, 10).double()] * 2,
        )
        generator = mlp()
        generator.loss_fn = lambda fakes, _: -critic.model(fakes).mean()
        first = trainer_for(critic, plan_of([1], [[1], [1]], 2))
        refusal = pytest.raises(InputError, match="both parts of one module: see examples/gan.py")
        with first, trainer_for(generator, PIPELINE) as second, refusal:
            second.step(generator.inputs, generator.targets)


@pytest.mark.parametrize("overflowing", [0, 6])
def test_all_stages_skip_a_step_in_which_one_overflows(overflowing):
    @on_ranks(2)
    def _(rank):
        task, scaler, spoils = mlp(), torch.amp.GradScaler("cpu", init_scale=64.0), [True]
        task.model.float()
        task.inputs, twin = task.inputs.float(), copy.deepcopy(task.model)
        task.model[overflowing].bias.register_hook(lambda g: g * math.inf if spoils[0] else g)
        task.loss_fn = lambda out, y: scaler.scale(functional.cross_entropy(out, y))
        net = wrapper_for(task, [3], [[1], [1]], 2)
        optimizer, expected = sgd(net.parameters()), dict(twin.named_parameters())
        for spoils[0] in (True, False):
            optimizer.zero_grad()
            net(task.inputs, task.targets)
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 32
            if not spoils[0]:
                functional.cross_entropy(twin(task.inputs), task.targets).backward()
                sgd(twin.parameters()).step()
            for name, parameter in net.named_parameters():
                torch.testing.assert_close(parameter, expected[name])


def test_hooks_on_parameters_see_the_whole_gradient_once():
    def make():
        task = build(models.tied)
        task.targets[:3, 2:] = -100
        task.model.tokens.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        task.model.blocks[1].weight.register_post_accumulate_grad_hook(
            lambda p: p.grad.sign_() is None or None
        )
        return task

    @on_ranks(3)
    def _(rank):
        plan = plan_of(["blocks.1"], [[1], [1, 1]], 2)
        assert outcome(make, plan) == EXACT
        task, plain = make(), make()
        trainer = trainer_for(task, plan)
        trainer.step(task.inputs, task.targets), backward(plain, plain.model)
        norm = nn.utils.get_total_norm([p.grad for p in plain.model.parameters()])
        assert trainer.grad_norm == pytest.approx(norm.item())


class Normalised(torch.optim.SGD):
    def step(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, 0.01)
        super().step()


def muon(named):
    return torch.optim.Muon([pair for pair in named if pair[1].dim() == 2], lr=0.02)


@pytest.mark.slow
def test_an_optimizer_that_needs_whole_matrices_or_all_parameters_is_exact_or_told_of():
    @on_ranks(2)
    def _(rank):
        normalised = functools.partial(Normalised, lr=0.1)
        for optimizer, name in ((muon, "Muon"), (torch.optim.Adafactor, "Adafactor")):
            assert f"{name} needs whole matrices" in outcome(mlp, SHARDED, optimizer=optimizer)
            assert (
                outcome(mlp, plan_of([3], [[1], [1]], 1), optimizer=optimizer, tolerance=1e-6)
                == EXACT
            )
        assert outcome(mlp, SHARDED, optimizer=torch.optim.AdamW, tolerance=1e-6) == EXACT
        said = outcome(mlp, PIPELINE, optimizer=normalised)
        assert "Normalised updates each parameter by the gradients of all" in said
        assert [outcome(mlp, plan, optimizer=normalised) for plan in (REPLICAS, None)] == [
            EXACT
        ] * 2
        with pytest.raises(InputError, match="LBFGS runs the batch several times.*a wrapper"):
            trainer_for(mlp(), None, torch.optim.LBFGS)


def test_l_bfgs_in_an_own_loop_is_exact_on_replicas_and_told_of_on_a_pipeline():
    @on_ranks(2)
    def _(rank):
        warnings.simplefilter("error", loftnn.InexactWarning)

        def search(parameters, run):
            optimizer = torch.optim.LBFGS(parameters, max_iter=4)
            optimizer.step(lambda: optimizer.zero_grad() or run())

        task, other = mlp(), mlp()
        twin, net = copy.deepcopy(task.model), wrapper_for(task, [], [[1, 1]], 2)
        search(net.parameters(), lambda: net(task.inputs, task.targets)[1])
        search(twin.parameters(), lambda: backward(task, twin))
        torch.testing.assert_close(net.full_state_dict(), twin.state_dict())
        cut = wrapper_for(other, [3], [[1], [1]], 2)
        with pytest.raises(loftnn.InexactWarning, match="LBFGS searches along a direction in all"):
            search(cut.parameters(), lambda: cut(other.inputs, other.targets)[1])


@pytest.mark.slow
def test_replicas_whose_optimizer_or_loss_differ_get_an_error_that_names_it():
    @on_ranks(3)
    def _(rank):
        odd, optim = rank == 2, torch.optim
        cases = {
            r"lr of the optimizer's group 0: 0.1 on rank 1, 0.2 on rank 2": {
                "optimizer": lambda named: optim.SGD(named, lr=0.2 if odd else 0.1)
            },
            "the optimizer: Adam on rank 1, AdamW on rank 2": {
                "optimizer": optim.AdamW if odd else optim.Adam
            },
            "betas": {"optimizer": lambda named: optim.Adam(named, betas=(0.9, 0.9 + odd / 20))},
            "max_grad_norm: 1.0 on rank 1, 2.0 on rank 2": {"max_grad_norm": 1.0 + odd},
        }
        for message, options in cases.items():
            task = mlp()
            with trainer_for(task, HYBRID, **options) as trainer:
                with pytest.raises(InputError, match=f"Ranks 1 and 2 hold one stage.*{message}"):
                    trainer.step(task.inputs, task.targets)
                assert trainer.steps == 0
        for loss_fn in (
            nn.CrossEntropyLoss(label_smoothing=0.1 * odd),
            nn.CrossEntropyLoss(torch.arange(10).double() * odd + 1),
            lambda out, y: (2 + odd) * functional.cross_entropy(out, y),
            functional.nll_loss if odd else functional.cross_entropy,
        ):
            task = mlp()
            task.loss_fn = loss_fn
            with trainer_for(task, HYBRID) as trainer:
                for _ in range(2):
                    with pytest.raises(InputError, match="Ranks 1 and 2 .* differ in loss_fn"):
                        trainer.step(task.inputs, task.targets)


def test_a_rate_that_one_replica_changes_later_is_noticed_in_an_own_loop_too():
    @on_ranks(2)
    def _(rank):
        task = mlp()
        net = wrapper_for(task, [], [[1, 1]], 1)
        optimizer = sgd(net.parameters())
        net(task.inputs, task.targets)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 1 + rank
        with pytest.raises(InputError, match="lr of the optimizer's group 0: 0.1 on rank 0, 0.2"):
            net(task.inputs, task.targets)


@pytest.mark.parametrize("gap", [1e-12, 0.5])
def test_replicas_that_round_differently_are_brought_level(gap):
    @on_ranks(2)
    def results(rank):
        task = mlp()
        trainer, weight = trainer_for(task, REPLICAS), task.model[0].weight
        for _ in range(100):
            trainer.step(task.inputs, task.targets)
        weight.data += gap * rank
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            trainer.step(task.inputs, task.targets)
        return weight.detach(), [str(warning.message) for warning in heard]

    assert torch.equal(results[0][0], results[1][0])
    for _, heard in results:
        assert ["'0.weight' differed by more than rounding" in x for x in heard] == [True] * (
            gap > 0.1
        )


@pytest.mark.slow
def test_a_split_point_out_of_range_is_a_plan_error_every_time():
    for _ in range(50):

        @on_ranks(3)
        def _(rank):
            task = mlp()
            config = loftnn.PipelineConfiguration(
                split_points=[2, 99],
                num_microbatches=2,
                microbatch_sample=task.inputs,
                loss_fn=task.loss_fn,
            )
            with pytest.raises(loftnn.PlanError, match="There is no layer 99"):
                loftnn.PipelineParallel(task.model, loftnn.ProcessConfiguration.from_env(), config)
