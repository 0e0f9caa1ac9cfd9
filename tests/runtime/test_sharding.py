"""Sharded stages, against one process."""

import copy

import models
import pytest
import torch
from models import Task, build
from ranks import on_ranks
from reference import TOLERANCE, backward, owned, sgd, trainer_for
from safetensors.torch import save_file
from tiers import slow
from torch import nn

import loftnn
from loftnn import Plan, Stage


def check(task, plan, steps=2, twin=None, tolerance=TOLERANCE, **options):
    """With SGD and clipping, equal weights mean equal gradients. Gives this rank's shapes."""
    twin = twin or copy.deepcopy(task.model)
    with trainer_for(task, plan, max_grad_norm=0.1, **options) as trainer:
        for _ in range(steps):
            twin.zero_grad()
            expected = backward(task, twin)
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            sgd(twin.parameters()).step()
            torch.testing.assert_close(
                trainer.step(task.inputs, task.targets), expected, **tolerance
            )
        torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()), **tolerance)
        if isinstance(task.inputs, torch.Tensor):
            outputs = twin.eval()(task.inputs).detach()
            torch.testing.assert_close(trainer.predict(task.inputs), outputs, **tolerance)
        shapes = [parameter.shape for parameter in task.model.parameters()]
        assert shapes == [parameter.shape for parameter in twin.parameters()]
        return {name: list(parameter.shape) for name, parameter in owned(trainer)}


@pytest.mark.parametrize(("features", "widths"), [(3, [2, 1]), (5, [2, 1, 1, 1]), (2, [1, 1, 0])])
def test_weight_bias_and_input_gradients_match_for_any_number_of_features(features, widths):
    def maker(rows):
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, features))
        return Task(model, torch.randn(rows, 4).double(), torch.randint(features, (rows,)))

    @on_ranks(len(widths))
    def shapes(rank):
        return check(build(maker), Plan([Stage(0, range(len(widths)), shard=True)], 2))

    assert [found["1.weight"] for found in shapes] == [[width, 4] for width in widths]
    assert [found["1.bias"] for found in shapes] == [[width] for width in widths]
    assert ["0.weight" in found for found in shapes] == [True] + [False] * (len(widths) - 1)


@pytest.mark.parametrize(
    ("maker", "cuts"), [slow(models.gpt, "blocks"), slow(models.llama, "model.layers")]
)
def test_a_sharded_stage_between_replicas_with_recomputation_and_unequal_shares(maker, cuts):
    @on_ranks(5)
    def _(rank):
        middle = Stage(f"{cuts}.1", [4, 2], [1, 3], budget=0.3, shard=True)
        check(build(maker), Plan([Stage(0, [0, 1]), middle, Stage(f"{cuts}.2", [3])], 2))


@pytest.mark.slow
def test_frozen_tied_and_autocast_layers_and_other_seeds():
    @on_ranks(2)
    def _(rank):
        plan, twin = Plan([Stage(0, [1, 0], shard=True)], 2), build(models.gpt).model
        task = build(models.gpt)
        task.model = build(models.gpt, seed=rank).model
        for model in (twin, task.model):
            model.blocks[0].requires_grad_(False)
        shapes = check(task, plan, twin=twin)
        assert ("tokens.weight" in shapes) == (rank == 1)  # tied to the head, so it stays whole
        task = build(models.mlp)
        task.model, task.inputs = task.model.float(), task.inputs.float()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            check(task, plan, tolerance={"rtol": 0.02, "atol": 0.01})
        with pytest.raises(loftnn.PlanError, match="no Linear that can be split"):
            trainer_for(build(models.unet), plan)


def test_a_model_on_meta_gets_only_its_slices(tmp_path):
    save_file(build(models.mlp).model.state_dict(), tmp_path / "weights.safetensors")

    def initialise(module):
        getattr(module, "reset_parameters", list)()

    @on_ranks(2)
    def _(rank):
        plan, states = Plan([Stage(0, [0, 1], [1, 2], shard=True)]), []
        task = build(models.mlp)
        twin, task.model = task.model, copy.deepcopy(task.model).to("meta")
        check(task, plan, twin=twin, weights=tmp_path / "weights.safetensors")
        for other in (plan, Plan([Stage(0, [0]), Stage(2, [1])])):
            task = build(models.mlp)
            task.model.to("meta")
            with trainer_for(task, other, weights=initialise) as trainer:
                states.append(trainer.state_dict())
        torch.testing.assert_close(*states, rtol=0, atol=0)
