"""What makes a step quicker changes no result, and a trace shows where the time went."""

import copy
import json
import os
import time
from dataclasses import replace

import models
import pytest
import torch
from launching import CLUSTERS, LOFTNN, run
from models import Task, build
from ranks import on_ranks
from reference import assert_covered, check_training, plan_of, sgd, trainer_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_command_line import SHORT, in_ranks
from torch import nn

import loftnn
from loftnn.errors import InputError
from loftnn.host import usable_cores
from loftnn.planning.schedule import Op
from loftnn.tools.plot import plot_trace

LAN = loftnn.Cluster.load(CLUSTERS / "lan.toml")


@pytest.mark.parametrize(("maker", "cut"), [(models.unet, "middle"), (models.gpt, "blocks.1")])
def test_deferring_every_weight_gradient_in_channels_last_gives_the_same_gradients(maker, cut):
    @on_ranks(3)
    def results(rank):
        task = build(maker, 12)
        if maker is models.unet:
            task.loss_fn = lambda y, t: nn.functional.cross_entropy(
                y.view(len(y), 5, -1), t.flatten(1)
            )
        stages = [replace(stage, deferred=4) for stage in plan_of([cut], [[1], [1, 2]], 4).stages]
        return check_training(task, loftnn.Plan(stages, 4, channels_last=True))

    assert_covered(results)


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Tanh()
        self.prototypes = nn.Parameter(torch.randn(10, 8))

    def forward(self, x):
        hidden, weight = self.first(x), nn.functional.normalize(self.prototypes)
        return nn.functional.linear(self.second(hidden), weight)


def test_a_weight_that_an_earlier_stage_computed_gets_its_gradient_at_once():
    @on_ranks(2)
    def results(rank):
        task = build(lambda rows: replace(models.mlp(rows), model=Prototypes()))
        return check_training(task, plan_of([1], [[1], [1]], 2))

    assert_covered(results)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 3), nn.Linear(144, 10)

    def forward(self, x):
        return self.head(self.convolution(x).view(x.shape[0], -1))


def test_channels_last_is_planned_only_where_model_and_optimizer_allow_it():
    class Own(torch.optim.SGD):
        pass

    def planned(model, optimizer=None):
        sample = (torch.randn(4, 3, 8, 8), torch.zeros(4))
        return loftnn.make_plan(model, sample, LAN, optimizer=optimizer).channels_last

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    assert planned(model) and model[0].weight.is_contiguous()
    assert not planned(model, Own) and not planned(Viewing())
    task = build(lambda rows: Task(Viewing(), *models.images(rows, 8)))
    with pytest.raises(loftnn.PlanError, match="channels-last.*reshape"):
        trainer_for(task, loftnn.Plan([loftnn.Stage(0, [0])], channels_last=True))


def test_adam_is_fused_with_the_same_weights_and_the_model_comes_back_contiguous():
    task = build(models.unet)
    twin = copy.deepcopy(task.model)
    reference = torch.optim.AdamW(twin.parameters())
    plan = loftnn.Plan([loftnn.Stage(0, [0])], 2, channels_last=True)
    with trainer_for(task, plan, torch.optim.AdamW) as trainer:
        assert trainer.optimizer.param_groups[0]["fused"]
        assert not task.model.middle[0].weight.is_contiguous()
        for _ in range(3):
            saved = copy.deepcopy(reference.state_dict()["state"])  # its tensors are contiguous
            trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": saved})
            trainer.step(task.inputs, task.targets)
            reference.zero_grad()
            task.loss_fn(twin(task.inputs), task.targets).backward()
            reference.step()
        state = trainer.state_dict()
    torch.testing.assert_close(state, dict(twin.state_dict()), check_stride=True)
    assert all(parameter.is_contiguous() for parameter in task.model.parameters())
    with trainer_for(task, None, lambda named: torch.optim.AdamW(named, foreach=False)) as trainer:
        assert not trainer.optimizer.param_groups[0]["fused"]


def test_ranks_that_share_a_host_share_its_cores():
    @on_ranks(2)
    def threads(rank):
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(len(usable_cores()))
        loftnn.DataParallel(nn.Linear(1, 1), loftnn.ProcessConfiguration.from_env())
        return torch.get_num_threads()

    assert threads == [max(1, len(usable_cores()) // 2)] * 2


def test_a_trace_has_every_pass_and_message_of_all_ranks_on_one_clock(tmp_path):
    @on_ranks(3)
    def traces(rank):
        real = time.perf_counter
        time.perf_counter = lambda: real() + 1000 * rank
        task = build(models.mlp)
        with trainer_for(task, plan_of([2], [[1, 1], [1]], 2), sgd) as trainer:
            trainer.step(task.inputs, task.targets)
            with trainer.tracing() as trace:
                with pytest.raises(InputError, match="after that block"):
                    trace.save(tmp_path / "early.json")
                for _ in range(2):
                    trainer.step(task.inputs, task.targets)
        return trace

    trace = traces[0]
    assert traces[2].spans == trace.spans and len(trace.steps) == 2
    forwards = [span for span in trace.spans if span.instruction.op is Op.FORWARD]
    assert [span.rank for span in forwards] == [0] * 4 + [1] * 4 + [2] * 4
    assert all(-60 < span.start_seconds < trace.steps[-1][1] for span in forwards)
    crossing = [t for t in trace.transfers if t.sender == 0 and t.tag.startswith("microbatch")]
    assert len(crossing) == 4 and all(t.size_bytes > 2 * 8 * 8 for t in crossing)
    assert "Computing  Waiting" in trace.summary and "mean of 2" in trace.summary
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(trace.spans) + len(trace.transfers)
    assert {"forward 1", "reduce", "update", "gradient 0"} < {event["name"] for event in events}
    assert len(plot_trace(trace, tmp_path / "trace.png").axes) == 1


def test_train_writes_a_trace_its_picture_and_curves_for_tensorboard(tmp_path):
    options = ["--trace", tmp_path, "--tensorboard", tmp_path / "log", "--compression", "int8"]
    (status, output), _ = in_ranks(2, [*SHORT, "--parallelism", "pipeline", *options], tmp_path)
    assert status == 0 and "as the mean of 5. Predicted" in output and "int8" in output, output
    assert (tmp_path / "trace.png").exists() and (tmp_path / "trace.json").exists()
    curve = EventAccumulator(str(tmp_path / "log")).Reload().Scalars("loss")
    assert [point.step for point in curve] == list(range(1, 13))
    assert f"loss {curve[-1].value:.3f}" in output


def test_emulate_refuses_a_command_that_is_not_there():
    cluster = CLUSTERS / "lan.toml"
    assert "no program 'nothing'" in run(*LOFTNN, "emulate", cluster, "nothing", status=1).stderr


def test_emulate_names_an_option_that_is_not_its_own():
    lan = CLUSTERS / "lan.toml"
    for words in ([lan, "ls", "--all"], [lan, "--all", "--", "ls"], ["--all", lan, "--", "ls"]):
        errors = run(*LOFTNN, "emulate", *words, status=1).stderr
        assert "no option --all" in errors and "put -- before" in errors
