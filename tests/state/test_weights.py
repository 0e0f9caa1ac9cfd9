"""Models that are built on meta."""

import models
import pytest
import torch
from models import build
from ranks import on_ranks
from reference import assert_covered, check_step, plan_of, trainer_for
from safetensors.torch import load_file, save_file, save_model
from tiers import slow
from torch import nn

import loftnn
from loftnn.errors import InputError


def on_meta(maker):
    task = build(maker)
    real = task.model
    with torch.device("meta"):
        task.model = maker(8).model.double()
    return task, real


@pytest.mark.parametrize("maker", [models.gpt, slow(models.llama)])
def test_a_model_on_meta_gets_its_stage_from_safetensors(maker, tmp_path):
    save_model(build(maker).model, tmp_path / "model.safetensors")  # a tied tensor is there once

    @on_ranks(3)
    def results(rank):
        task, twin = on_meta(maker)
        path = tmp_path if rank else str(tmp_path / "model.safetensors")
        trainer = trainer_for(task, plan_of([14], [[1, 1], [1]], 2), weights=path)
        assert any(parameter.is_meta for parameter in task.model.parameters())
        torch.testing.assert_close(trainer.state_dict(), twin.state_dict(), rtol=0, atol=0)
        return check_step(task, trainer, twin, rtol=1e-6, atol=1e-8)

    assert_covered(results)


def test_a_module_that_is_used_twice_loads_and_saves_under_both_names(tmp_path):
    task = build(models.mlp)
    task.model[4] = task.model[2]
    save_model(task.model, tmp_path / "model.safetensors")
    expected = {name: value.clone() for name, value in task.model.state_dict().items()}
    for weight in task.model.parameters():
        weight.data.zero_()
    with trainer_for(task, None, weights=tmp_path) as trainer:
        trainer.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected)


def reset(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def with_norm(rows):
    task = models.mlp(rows)
    task.model.insert(1, nn.BatchNorm1d(8))
    return task


def test_an_initialiser_gives_the_same_weights_under_every_plan():
    @on_ranks(3)
    def _(rank):
        states = []
        for plan in (plan_of([], [[1]], 1), plan_of([3], [[1], [1, 1]], 2), None):
            task, _ = on_meta(with_norm)
            generator = torch.get_rng_state()
            with trainer_for(task, plan, weights=reset) as trainer:
                assert torch.equal(generator, torch.get_rng_state())
                states.append(trainer.state_dict())
                trainer.step(task.inputs, task.targets)
        torch.testing.assert_close(states[1:], [states[0]] * 2, rtol=0, atol=0)
        assert (states[0]["1.running_var"] == 1).all()
        assert not torch.equal(states[0]["3.weight"], states[0]["5.weight"])


def test_weights_that_do_not_fit_are_an_error_on_every_rank(tmp_path):
    state = build(models.mlp).model.state_dict()
    save_file({**state, "4.bias": torch.ones(9)}, tmp_path / "misshapen")
    save_file(
        {name: value for name, value in state.items() if name != "4.bias"}, tmp_path / "short"
    )
    (tmp_path / "torn").write_bytes((tmp_path / "short").read_bytes()[:-9])

    @on_ranks(2)
    def _(rank):
        for weights, message in [
            (None, "'0.weight' has no data.*weights="),
            (tmp_path / "misshapen", r"'4.bias' is \[9\]"),
            (tmp_path / "short", "lacks 1 of the model's tensors, such as '4.bias'"),
            (tmp_path / "torn", "Cannot read .*torn"),
            (
                lambda m: reset(m) if getattr(m, "out_features", 0) != 10 else None,
                "'6.weight' no value",
            ),
        ]:
            with pytest.raises(InputError, match=message):
                trainer_for(on_meta(models.mlp)[0], plan_of([3], [[1], [1]], 2), weights=weights)


def test_an_initialiser_leaves_real_tensors_alone_and_must_set_every_other():
    def initialise(module):
        if isinstance(module, nn.Sequential):
            for linear in (module[0], module[2], module[4]):
                nn.init.normal_(linear.weight.data)
                nn.init.zeros_(linear.bias)

    def partly_real():
        task = build(models.mlp)
        task.model[:3].to("meta")
        return task

    @on_ranks(2)
    def _(rank):
        states = []
        for plan in (plan_of([], [[1]], 1), plan_of([2], [[1], [1]], 1)):
            with trainer_for(partly_real(), plan, weights=initialise) as trainer:
                states.append(trainer.state_dict())
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert torch.equal(states[0]["4.weight"], build(models.mlp).model[4].weight)
        task = partly_real()
        task.model.register_buffer("mask", torch.ones(3, dtype=torch.bool, device="meta"))
        with pytest.raises(loftnn.LoftError, match="gives 'mask' no value"):
            trainer_for(task, plan, weights=initialise)
