"""Training under a memory limit."""

import copy
import gc
import os
import time

import models
import psutil
import pytest
import torch
from models import build
from ranks import on_ranks
from reference import check_step, plan_of, trainer_for
from torch import nn

import loftnn
from loftnn import process_memory
from loftnn.comm.call import Call
from loftnn.process_memory import held_bytes, resident_bytes


@pytest.mark.slow
def test_a_memory_limit_leads_to_recomputation_or_to_a_refusal():
    @on_ranks(1)
    def _(rank):
        layers = [nn.Linear(6, 256), *(nn.Tanh() for _ in range(60)), nn.Linear(256, 10)]
        task = models.Task(nn.Sequential(*layers), torch.randn(8192, 6), torch.randint(10, (8192,)))
        twin, limit = copy.deepcopy(task.model), held_bytes(torch.device("cpu")) + (400 << 20)
        with pytest.raises(loftnn.PlanError, match=r"No plan fits.*\nAllow recomputation"):
            trainer_for(task, loftnn.PlanOptions("ecs", 1, limit, use_ambp=False))
        trainer = trainer_for(task, loftnn.PlanOptions("ecs", 1, f"{limit >> 20} MiB"))
        assert trainer.plan.stages[0].budget < 1 and trainer.plan.predicted_peak_bytes[0] <= limit
        check_step(task, trainer, twin, rtol=1e-4, atol=1e-6)


def test_a_rank_that_is_over_its_limit_under_a_hand_written_plan_says_so():
    @on_ranks(1, LOFTNN_MEMORY_LIMIT="10 MiB")
    def _(rank):
        with pytest.warns(UserWarning, match="over its limit of 10 MiB"):
            trainer_for(build(models.mlp), plan_of([], [[1]], 1))


def mapped_task(path):
    """Its weights lie unread in a file, as those of `from_pretrained` do."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(8)))
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return models.Task(model, torch.ones(4, 1500), torch.arange(4))


@pytest.mark.slow
def test_weights_in_a_mapped_file_count_only_once_read_and_a_stage_lets_the_file_go(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(8))).state_dict(), path)

    @on_ranks(2)
    def _(rank):
        task = mapped_task(path)
        size = sum(weight.nbytes for weight in task.model.parameters())
        assert resident_bytes(list(task.model.parameters())) < size / 4
        twin = copy.deepcopy(task.model)
        assert resident_bytes(list(twin.parameters())) == size
        assert resident_bytes(list(task.model.parameters())) == pytest.approx(size, rel=0.01)
        trainer = trainer_for(task, plan_of([4], [[1], [1]], 2))
        gc.collect()
        assert str(path) not in [found.path for found in psutil.Process().memory_maps()]
        check_step(task, trainer, twin, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("starts", [[2], [2, 4]], ids=["two stages", "a returning plan"])
def test_a_large_evaluation_with_a_slow_last_stage_stays_within_the_limit(starts):
    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        widths, cpu = [(4, 4096), (4096, 16), (16, 2)], torch.device("cpu")
        layers = [part for pair in widths for part in (torch.nn.Linear(*pair), torch.nn.Tanh())]
        model, inputs, targets = (
            torch.nn.Sequential(*layers),
            torch.randn(24000, 4),
            torch.randn(24000, 2),
        )
        with torch.no_grad():
            expected = torch.cat([model(rows) for rows in inputs.split(500)])
        limit = process_memory.held_bytes(cpu) + (200 << 20)  # half of what crosses the cut
        os.environ["LOFTNN_MEMORY_LIMIT"] = str(limit)
        stages = [loftnn.Stage(start, [n % 2]) for n, start in enumerate([0, *starts])]
        sample, loss_fn = (inputs[:1000], targets[:1000]), torch.nn.functional.mse_loss
        trainer = loftnn.Trainer(
            model, loss_fn, torch.optim.SGD, sample=sample, plan=loftnn.Plan(stages, 2)
        )
        receive = Call.receive
        Call.receive = lambda *arguments: (time.sleep(0.02 * rank), receive(*arguments))[1]
        assert trainer.evaluate(inputs, targets) == pytest.approx(
            loss_fn(expected, targets).item(), rel=1e-5
        )
        torch.testing.assert_close(trainer.predict(inputs), expected)
        assert process_memory.peak_bytes(cpu) < limit
