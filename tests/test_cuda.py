import copy
import dataclasses
import os
import signal

import models
import pytest
import tiny
import torch
import unbroken
from models import build
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_training,
    plan_of,
    sgd,
    trainer_for,
)

import loftnn
from loftnn.worker_utils import free_memory, initially_free_memory, total_memory

HYBRID = plan_of([9], [[3, 1], [1]], 2)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "devices", [["cuda:0"] * 3, ["cpu", "cuda:0", "cpu"], ["cpu", "cpu", "cuda"]]
)
@pytest.mark.parametrize("plan", [HYBRID, None], ids=["by hand", "planned"])
def test_gpus_and_cpus_train_together_over_gloo(devices, plan):
    assert_covered(
        on_ranks(3)(lambda rank: check_training(build(models.gpt), plan, device=devices[rank]))
    )


@pytest.mark.cuda(gpus=2)
@pytest.mark.parametrize("devices", [["cuda:0", "cuda:1", "cpu"], ["cpu", "cuda:0", "cuda:1"]])
def test_nccl_carries_sums_and_activations_between_gpus(devices):
    @on_ranks(3)
    def results(rank):
        process = dataclasses.replace(loftnn.ProcessConfiguration.from_env(), backend="nccl")
        return check_training(
            build(models.gpt), HYBRID, device=devices[rank], process_config=process
        )

    assert_covered(results)


@pytest.mark.cuda
def test_data_parallel_across_a_gpu_and_a_cpu():
    @on_ranks(2)
    def results(rank):
        task, device = build(models.gpt), ["cuda", "cpu"][rank]
        twin = copy.deepcopy(task.model)
        net = loftnn.DataParallel(task.model, loftnn.ProcessConfiguration.from_env(), device)
        task.loss_fn(net(task.inputs[rank::2]), task.targets[rank::2].to(device)).backward()
        backward(task, twin)
        assert 0 < free_memory(device) <= total_memory(device) >= initially_free_memory(device)
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(loftnn.LoftError, match=f"torch sees {torch.cuda.device_count()} GPUs"):
        free_memory("cuda:99")


@pytest.mark.cuda
def test_a_pretrained_model_loads_generates_and_saves_on_a_gpu(tmp_path):
    folder, (ids, targets) = tiny.save("llama", tmp_path / "in"), models.tokens(4)

    @on_ranks(2)
    def tokens(rank):
        trainer = loftnn.Trainer(
            tiny.on_meta(tiny.auto("llama"), tiny.CONFIGS["llama"]()),
            models.logits_loss,
            sgd,
            sample=(ids, targets),
            plan=plan_of([9], [[1], [1]], 2),
            weights=folder,
            device=["cuda", "cpu"][rank],
        )
        trainer.step(ids, targets)
        trainer.save_pretrained(tmp_path / "out")
        return trainer.generate(ids, 4).tolist()

    saved = tiny.auto("llama").from_pretrained(tmp_path / "out")
    assert tokens == [saved.generate(ids, max_new_tokens=4).tolist()] * 2


@pytest.mark.cuda
@pytest.mark.faults
def test_under_a_default_gpu_the_survivors_of_a_kill_go_on_and_save(tmp_path):
    @on_ranks(3, dying=[1])
    def _(rank):
        model, batches = unbroken.new_model(), list(map(unbroken.batch, range(6)))
        torch.set_default_device("cuda")
        options = {"sample": batches[0], "scheduler": unbroken.scheduler, "max_grad_norm": 0.5}
        options |= {"plan": unbroken.pipeline(3), "recovery": loftnn.Recovery(2)}
        with loftnn.Trainer(model, models.Task.loss_fn, unbroken.optimizer, **options) as trainer:
            for step, pair in enumerate(batches):
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                trainer.step(*pair)
            trainer.save(tmp_path)
            torch.set_default_device("cpu")
            unbroken.assert_unbroken(trainer)


@pytest.mark.cuda
def test_convolutions_get_channels_last_under_tf32_and_ranks_on_one_gpu_share_its_memory():
    @on_ranks(2)
    def _(rank):
        task = build(models.resnet18)
        task.model.float()
        task.inputs = task.inputs.float()
        trainer = trainer_for(task, None, device="cuda:0")
        assert trainer.plan.channels_last
        members = trainer._engine.planner.cost_model.cluster.members
        assert sum(member.memory_bytes for member in members) <= total_memory("cuda:0")


@pytest.mark.cuda(gpus=2)
def test_ranks_on_the_second_gpu_open_no_context_on_the_first():
    @on_ranks(3)
    def _(rank):
        check_training(build(models.gpt), HYBRID, device="cuda:1")
        assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.cuda(gpus=2)
def test_data_parallel_sums_on_nccl():
    @on_ranks(2)
    def _(rank):
        process = loftnn.ProcessConfiguration(rank, rank, 2, "nccl")
        net = loftnn.DataParallel(torch.nn.Linear(1, 1), process, "cuda")
        (net(torch.ones(1, 1)).sum() * rank).backward()
        assert net.module.bias.grad.item() == 0.5 and net._model.job.sums_on_nccl
