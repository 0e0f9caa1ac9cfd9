"""The interface that existing training scripts are written against."""

import copy
import subprocess
import sys
from datetime import timedelta

import models
import pytest
import torch
import torch.distributed as dist
from models import build
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_training,
    prepare,
    wrapper_for,
)
from tiers import slow
from torch import nn

import loftnn
from loftnn.configuration import LAUNCH_VARIABLES, HybridPipelinePlanningAlgorithm
from loftnn.errors import InputError
from loftnn.types import Device, Worker
from loftnn.worker_utils import free_memory, initially_free_memory, total_memory

from_env = loftnn.ProcessConfiguration.from_env


def pipeline(task, split_points, model=None):
    config = loftnn.PipelineConfiguration(
        split_points=split_points,
        num_microbatches=4,
        microbatch_sample=task.inputs.chunk(4)[0],
        loss_fn=task.loss_fn,
    )
    return loftnn.PipelineParallel(
        model or task.model, process_config=from_env(), pipeline_config=config, device=Device.cpu
    )


@pytest.mark.parametrize("split_points", [[4, "blocks.2"], slow(None), slow([0])])
def test_pipeline_parallel_with_given_and_with_balanced_cuts(split_points):
    @on_ranks(3)
    def results(rank):
        task, pieces = build(models.gpt), []
        twin, loss_fn = copy.deepcopy(task.model), task.loss_fn
        expected = backward(task, twin)
        task.loss_fn = lambda outputs, targets: pieces.append(1) or loss_fn(outputs, targets)
        net = pipeline(task, split_points)
        outputs, loss = net(task.inputs, task.targets)
        assert loss.shape == () and loss.item() == pytest.approx(expected, rel=1e-9)
        assert len(pieces) == (4 if rank == 2 else 0)
        torch.testing.assert_close(outputs, twin(task.inputs) if rank == 2 else None)
        assert list(net.parameters()) and any(p.is_meta for p in task.model.parameters())
        assert [p.shape for p in task.model.parameters()] == [p.shape for p in twin.parameters()]
        assert net.eval()(task.inputs)[1] is None
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


@pytest.mark.slow
def test_compute_plan_is_the_same_everywhere_and_uses_every_rank_in_order():
    @on_ranks(4)
    def results(rank):
        task = build(models.gpt, 16)
        twin = copy.deepcopy(task.model)
        config = loftnn.HybridPipelineConfiguration(
            HybridPipelinePlanningAlgorithm.ecs, 2, task.inputs[:8], task.loss_fn
        )
        net = loftnn.HybridPipelineParallel(task.model, from_env(), config, "cpu")
        with pytest.raises(loftnn.PlanError, match="batch_size_limits"):
            net.compute_plan(batch_size_limits=[1, 1, 1, 1])
        plan = net.compute_plan(use_ambp=False, batch_size_limits=[8, 1, 8, 8])
        net.prepare_schedule(*plan)
        net(task.inputs, task.targets)
        backward(task, twin)
        assert list(net.parameters())
        return plan, assert_same_gradients(net.named_parameters(), twin)

    plans, gradients = zip(*results, strict=True)
    assert_covered(gradients)
    assert all(plan == plans[0] for plan in plans)
    split_points, groups, allocated, budgets = plans[0]
    assert len(split_points) == len(groups) == len(allocated) - 1 and budgets == [1.0] * len(
        allocated
    )
    assert [worker.rank for stage in allocated for worker in stage] == [0, 1, 2, 3]
    assert all(sum(stage.values()) == 8 for stage in allocated)
    assert all(
        1 <= n <= worker.batch_size_limit for stage in allocated for worker, n in stage.items()
    )


def test_state_dicts_are_each_ranks_part_and_together_the_whole():
    @on_ranks(3)
    def parts(rank):
        task, other = build(models.tied), build(models.tied, seed=1).model
        net = wrapper_for(task, ["blocks.1"], [[1, 1], [1]], 2)
        assert not net.load_state_dict(other.state_dict()).missing_keys
        net.load_state_dict(net.state_dict())
        torch.testing.assert_close(net.full_state_dict(), other.state_dict(), rtol=0, atol=0)
        assert net(task.inputs, task.targets)[1].item() == pytest.approx(backward(task, other))
        with pytest.warns(UserWarning, match="lacks the weights"):
            task.model.state_dict()
        with pytest.raises(InputError, match="Missing: .'"):
            net.load_state_dict({})
        if rank == 1:
            net.load_state_dict(build(models.tied).model.state_dict())
        with pytest.raises(InputError, match="Ranks 0 and 1 hold one stage, but differ"):
            net(task.inputs, task.targets)
        return list(net.state_dict()), list(other.state_dict())

    assert parts[0] == parts[1] and "head.weight" in parts[0][0]
    assert sorted(parts[0][0] + parts[2][0]) == sorted(parts[0][1])


@pytest.mark.slow
def test_an_optimizer_built_before_wrapping_trains_and_a_new_plan_keeps_the_weights():
    @on_ranks(3)
    def _(rank):
        task = build(models.gpt)
        twin = copy.deepcopy(task.model)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (task.model, twin)]
        net = wrapper_for(task, [5], [[1], [1, 1]], 2)
        for starts, shares in ([[12], [[1, 2], [1]]], [[], [[1, 1, 1]]], [[2, 20], [[1]] * 3]):
            net(task.inputs, task.targets)
            backward(task, twin)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            prepare(net, starts, shares)
        torch.testing.assert_close(net.full_state_dict(), twin.state_dict())


def test_a_compiled_model_is_accepted_under_its_original_names():
    @on_ranks(2)
    def results(rank):
        task = build(models.mlp)
        twin = copy.deepcopy(task.model)
        net = pipeline(task, ["2"], torch.compile(task.model, backend="eager"))
        net(task.inputs, task.targets)
        backward(task, twin)
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


@pytest.mark.parametrize("started_by_script", [False, True])
def test_a_script_can_use_the_default_process_group(started_by_script):
    @on_ranks(2)
    def _(rank):
        if started_by_script:
            dist.init_process_group("gloo")
        for _ in range(2):
            net, total = pipeline(build(models.mlp), [2]), torch.ones(1)
            dist.all_reduce(total)
            assert total == 2
            net.cleanup()
            assert dist.is_initialized() == started_by_script


def test_data_parallel_averages_gradients_and_accumulates_without_syncing():
    @on_ranks(3)
    def results(rank):
        task = build(models.gpt, 12)
        twin, task.model = task.model, build(models.gpt, seed=rank).model
        net = loftnn.DataParallel(model=task.model, process_config=from_env(), device=Device.cpu)
        assert net.module is task.model
        halves = [(task.inputs[n::6], task.targets[n::6]) for n in (rank, rank + 3)]
        for to_none in (True, False):
            net.zero_grad(to_none)
            with net.no_sync():
                assert not net.require_backward_grad_sync
                (task.loss_fn(net(halves[0][0]), halves[0][1]) / 2).backward()
            (task.loss_fn(net(halves[1][0]), halves[1][1]) / 2).backward()
        backward(task, twin)
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        assert net.clip_grad_norm_(0.1).item() == pytest.approx(norm.item())
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_data_parallel_keeps_buffers_equal_and_draws_different_masks():
    @on_ranks(2)
    def results(rank):
        torch.manual_seed(0)
        net = loftnn.DataParallel(nn.Sequential(nn.BatchNorm1d(32), nn.Dropout()), from_env())
        generator = torch.get_rng_state()
        outputs = net(torch.arange(64.0).view(2, 32) + 10 * rank)
        outputs.sum().backward()
        assert torch.equal(generator, torch.get_rng_state())
        return net.state_dict(), outputs == 0

    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    assert results[0][0]["0.running_mean"][0].item() == pytest.approx(2.1)
    assert not torch.equal(results[0][1], results[1][1])


@pytest.fixture
def no_launcher(monkeypatch):
    for name in (*LAUNCH_VARIABLES, "TIMEOUT_SECONDS"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def test_a_world_of_one_needs_no_environment(no_launcher):
    assert not loftnn.is_available()
    assert from_env() == loftnn.ProcessConfiguration(rank=0, local_rank=0, world_size=1)
    assert from_env().timeout == timedelta(minutes=30)
    check_training(build(models.gpt), None)
    task = build(models.mlp)
    twin, net = copy.deepcopy(task.model), pipeline(task, [])
    net(task.inputs, task.targets)
    backward(task, twin)
    assert_covered([assert_same_gradients(net.named_parameters(), twin)])
    net.cleanup()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TIMEOUT_SECONDS": "soon"}, "TIMEOUT_SECONDS is 'soon'"),
        ({"TIMEOUT_SECONDS": "0"}, "above 0"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "lacks LOCAL_RANK, MASTER_ADDR, MASTER_PORT"),
        (dict.fromkeys(LAUNCH_VARIABLES, "2"), "rank is 2 and the world size is 2"),
        (dict.fromkeys(LAUNCH_VARIABLES, "x"), "RANK is 'x'"),
    ],
)
def test_a_bad_environment_is_named(no_launcher, variables, message):
    for name, value in variables.items():
        no_launcher.setenv(name, value)
    with pytest.raises(InputError, match=message):
        from_env()


def test_the_small_values_of_the_interface():
    assert Device("cpu") is Device.cpu == "cpu"
    assert {Worker(0, 1.0, 8): 4}[Worker(0, 1.0, 8, None)] == 4
    assert 0 < free_memory(Device.cpu) <= total_memory("cpu") >= initially_free_memory("cpu") > 0
    with pytest.raises(InputError, match="'cpu', 'cuda'"):
        free_memory("gpu")
    with pytest.raises(loftnn.PlanError, match="planner must be one of"):
        loftnn.HybridPipelineConfiguration("best", 4, None, print)


@pytest.mark.slow
def test_importing_loads_no_extra():
    code = (
        "import sys; from loftnn import *; print({'torchvision', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
