import copy
import dataclasses

import models
import pytest
import tiny
import torch
from models import build
from ranks import on_ranks
from reference import assert_covered, assert_same_gradients, backward, check_training, plan_of, sgd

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
