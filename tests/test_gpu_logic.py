"""What LoftNN decides about GPUs, tried on a CPU. test_cuda.py has the same on real ones."""

import queue
from types import SimpleNamespace

import models
import pytest
import torch
import unbroken
from ranks import on_ranks
from reference import plan_of, trainer_for
from torch.overrides import TorchFunctionMode
from unbroken import batch, new_trainer

import loftnn
from loftnn import accelerator
from loftnn.comm.job import Job
from loftnn.graph.inputs import Batch
from loftnn.graph.layout import allows_channels_last
from loftnn.graph.state import ModelState
from loftnn.strategies import HorovodStrategy


def test_a_gpu_is_told_by_its_uuid_and_a_jetson_s_memory_is_the_host_s(monkeypatch):
    gpus = [SimpleNamespace(is_integrated=n == 2, uuid=f"GPU-{n}") for n in range(3)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5, 7))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2)
    devices = [torch.device("cuda", n) for n in range(3)]
    assert list(map(accelerator.memory_name, devices)) == ["GPU-0", "GPU-1", "cpu"]
    assert accelerator.free_and_total_bytes(devices[0]) == (6, 7)
    host = accelerator.free_and_total_bytes(torch.device("cpu"))
    assert accelerator.free_and_total_bytes(devices[2]) == pytest.approx(host, rel=0.2)


@pytest.mark.parametrize("plan", [None, plan_of([3], [[1, 1], [1]], 2)], ids=["planned", "by hand"])
def test_host_buffers_stay_on_the_host_under_another_default_device(plan, tmp_path):
    @on_ranks(3)
    def _(rank):
        model, batches = unbroken.new_model(), list(map(batch, range(3)))
        unbroken.batch = batches.__getitem__
        torch.set_default_device("meta")
        with new_trainer(plan, model, recovery=loftnn.Recovery(1)) as trainer:
            losses = unbroken.train(trainer, 3)
            trainer.save(tmp_path), trainer.load(tmp_path), trainer.predict(batches[0][0])
            torch.set_default_device("cpu")
            unbroken.assert_unbroken(trainer, losses)


def test_the_channels_last_trial_runs_without_tf32():
    model, seen, cudnn = torch.nn.Conv2d(3, 4, 3), queue.SimpleQueue(), torch.backends.cudnn
    model.register_forward_hook(lambda *_: seen.put(cudnn.allow_tf32))
    sample = Batch.of_inputs(torch.ones(4, 3, 5, 5))
    assert allows_channels_last(ModelState(model), sample, torch.device("cpu"))
    assert seen.get_nowait() is False and cudnn.allow_tf32


def test_ranks_of_which_only_one_has_nccl_choose_the_same_sum():
    @on_ranks(2)
    def _(rank):
        accelerator.uses_nccl = lambda backend, _: backend == "nccl"
        process = loftnn.ProcessConfiguration(rank, rank, 2, ["nccl", "gloo"][rank])
        loftnn.planning.network.Network.suits_backend = lambda *_: False
        net = loftnn.DataParallel(torch.nn.Linear(1, 1), process, "cpu")
        (net(torch.ones(1, 1)).sum() * rank).backward()
        assert net.module.bias.grad.item() == 0.5


def test_a_job_with_recovery_starts_no_nccl_group():
    @on_ranks(2)
    def _(rank):
        accelerator.uses_nccl, Job.recovers = lambda *_: True, True
        job = Job(loftnn.ProcessConfiguration(rank, rank, 2, "nccl"), torch.device("cpu"))
        assert not job.sums_on_nccl and torch.distributed.get_backend() == "gloo"


def test_a_horovod_without_cuda_stays_on_the_cpu():
    @on_ranks(1)
    def _(_):
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        strategy = HorovodStrategy()
        strategy._horovod = SimpleNamespace(cuda_built=lambda: False)
        strategy._check = strategy._start = lambda: None
        strategy.init()
        assert strategy.device() == "cpu"


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("item", "tolist", "equal", "__bool__")
        return func(*args, **(kwargs or {}))


def test_the_waits_of_a_step_do_not_grow_with_its_buffers_buckets_or_microbatches():
    @on_ranks(2)
    def _(rank):
        def waits(layers, microbatches):
            model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
            for layer in model:
                layer.register_buffer("table", torch.ones(3))
            task = models.Task(
                model, rows := torch.arange(64.0).view(16, 4) / 64, rows, torch.nn.MSELoss()
            )
            with trainer_for(task, plan_of([], [[1, 1]], microbatches)) as trainer:
                trainer.step(task.inputs, task.targets)
                with Waits() as mode:
                    trainer.step(task.inputs, task.targets)
            return mode.count

        loftnn.comm.reducer.BUCKET_BYTES = 64
        assert waits(2, 2) == waits(8, 8)
