"""Ranks with samples of their own, and ranks without any."""

import copy
import itertools
from dataclasses import replace

import models
import pytest
import torch
from launching import CLUSTERS
from models import build
from ranks import on_ranks
from reference import (
    TOLERANCE,
    assert_covered,
    assert_same_gradients,
    backward,
    check_step,
    forward,
    owned,
    plan_of,
    sgd,
)
from tiers import slow
from torch import nn

import loftnn
from loftnn import Plan, Stage
from loftnn.errors import InputError, RankFailedError
from loftnn.net.link import Link
from loftnn.trees import map_tensors


def rows_of(task, rows):
    return map_tensors(lambda x: x[rows], (task.inputs, task.targets))


def local_trainer(task, sample, plan, optimizer=sgd, **options):
    return loftnn.Trainer(
        task.model,
        task.loss_fn,
        optimizer,
        sample=sample,
        plan=plan,
        data="local",
        device="cpu",
        **options,
    )


@pytest.mark.parametrize(
    ("maker", "plan"),
    [
        slow(models.gpt, plan_of(["blocks.1"], [[1, 1], [2, 1]], 3)),
        (models.unet, Plan([Stage(0, [0, 1])], 2)),
        slow(
            models.llama, Plan([Stage(0, [3, 1]), Stage("model.layers.1", [0, 2], shard=True)], 2)
        ),
    ],
    ids=["in place", "one stage", "inputs move"],
)
def test_the_union_of_changing_batches_trains_as_one_process(maker, plan):
    @on_ranks(4)
    def results(rank):
        task = build(maker, 12)
        twin = copy.deepcopy(task.model)
        trainer = local_trainer(task, rows_of(task, slice(3 + rank)) if rank < 2 else None, plan)
        if rank >= 2:
            trainer.follow()
        for counts in ([7, 5], [2, 3], [0, 4], [1, 0]):
            rows = torch.arange(sum(counts))
            twin.zero_grad()
            expected = backward(task, twin, *rows_of(task, rows))
            sgd(twin.parameters()).step()
            if rank < 2:
                own = rows_of(task, rows.split(counts)[rank])
                loss = trainer.step(*own) if counts != [0, 4] or rank else trainer.step(None)
                torch.testing.assert_close(loss, expected, **TOLERANCE)
        if rank < 2:
            torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()), **TOLERANCE)
            inputs, targets = rows_of(task, torch.arange(12).split([9, 3])[rank])
            whole = task.loss_fn(forward(twin, task.inputs), task.targets).item()
            torch.testing.assert_close(trainer.evaluate(inputs, targets), whole, **TOLERANCE)
            got, wanted = (
                getattr(x, "logits", x) for x in (trainer.predict(inputs), forward(twin, inputs))
            )
            torch.testing.assert_close(got, wanted.detach(), **TOLERANCE)
        assert trainer.steps == 4
        if not any(stage.shard for stage in plan.stages):
            return assert_same_gradients(owned(trainer), twin)

    if results[0]:
        assert_covered(results)


def test_followers_take_over_modes_freezing_and_rates_and_outlive_a_failed_step():
    @on_ranks(2)
    def _(rank):
        task = build(models.mlp, dropout=0.5)
        twin, loss_fn = copy.deepcopy(task.model), task.loss_fn
        task.loss_fn = lambda outputs, targets: (
            loss_fn(outputs, targets) if len(targets) != 3 else 1 / 0
        )
        trainer = local_trainer(
            task, None if rank else (task.inputs, task.targets), Plan([Stage(0, [1])])
        )
        if rank:
            with pytest.raises(InputError, match="calls follow"):
                trainer.step(task.inputs, task.targets)
            return trainer.follow()
        with pytest.raises(RankFailedError, match="Rank 1 failed with ZeroDivisionError"):
            trainer.step(*rows_of(task, slice(3)))
        with pytest.raises(InputError, match="cannot hold a set"):
            trainer.step((task.inputs, {1}), task.targets)
        for model in (twin, task.model):
            model.eval()[0].requires_grad_(False)
        trainer.optimizer.param_groups[0]["lr"] = 0.5
        with trainer.tracing() as trace:
            trainer.step(task.inputs, task.targets)
        assert {span.rank for span in trace.spans} == {0, 1}
        backward(task, twin)
        torch.optim.SGD(twin.parameters(), 0.5).step()
        torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()), **TOLERANCE)
        trainer.close()


def test_ranks_whose_samples_differ_in_shape_or_that_make_other_calls_are_told():
    @on_ranks(2)
    def _(rank):
        task = build(models.gpt)
        with local_trainer(task, (task.inputs, task.targets), Plan([Stage(0, [0, 1])])) as trainer:
            with pytest.raises(InputError, match=r"\[-1, 4\].*rank 0.*\[-1, 5\].*pad"):
                trainer.step(*(x[:, : 4 + rank] for x in (task.inputs, task.targets)))
            with pytest.raises(InputError, match="calls step, and rank 1 calls evaluate"):
                (trainer.evaluate if rank else trainer.step)(task.inputs, task.targets)
            with pytest.raises(InputError, match="follow.. is for a rank with"):
                trainer.follow()
            assert trainer.step(task.inputs, task.targets) > 0


class LateSkip(nn.Module):
    """A cut before `second` would send the inputs, as they are."""

    def __init__(self):
        super().__init__()
        self.flat, self.first, self.second = nn.Flatten(), nn.Linear(6, 6), nn.Linear(6, 64)
        widths = (64, *[768] * 5, 64, 10)  # enough work that a plan gains by sending it away
        self.rest = nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))

    def forward(self, x):
        x = self.flat(x)
        return self.rest(self.second(self.first(x) + x))


@pytest.mark.slow
def test_a_planned_run_sends_no_raw_input(tmp_path):
    devices = (CLUSTERS / "continuum.toml").read_text().replace("0.45", "0.001")
    (tmp_path / "cluster.toml").write_text(devices)

    @on_ranks(3)
    def leaks(rank):
        task, sent, send = (
            build(lambda rows: replace(models.mlp(rows), model=LateSkip())),
            [],
            Link._queue,
        )
        Link._queue = lambda link, stamp, data, *rest: (
            sent.append(data.numpy().tobytes()),
            send(link, stamp, data, *rest),
        )
        options = loftnn.PlanOptions(cluster=loftnn.Cluster.load(tmp_path / "cluster.toml"))
        found = []
        for plan in (options, plan_of([1], [[1, 1], [1]], 1)):
            own = rows_of(task, slice(rank, None, 2)) if rank < 2 else None
            with local_trainer(
                replace(task, model=copy.deepcopy(task.model)), own, plan
            ) as trainer:
                if own is None:
                    trainer.follow()
                else:
                    trainer.step(*own), trainer.evaluate(*own), trainer.predict(own[0])
                assert [sorted(s.ranks) for s in trainer.plan.stages[:2]] == [[0, 1], [2]]
            values = [value.numpy().tobytes() for value in task.inputs.flatten()]
            found.append(any(value in message for value in values for message in sent))
        return found

    assert leaks == [[False, True], [False, True], [False, False]]  # the second plan is the control


def weak_rank_with_data(folder):
    devices = '[[device]]\nname = "weak"\nspeed = 1e-4\n[[device]]\nname = "strong"\nspeed = 1e-2\n'
    (folder / "cluster.toml").write_text(devices)
    return loftnn.Cluster.load(folder / "cluster.toml")


@pytest.mark.slow
def test_a_hugging_face_model_is_cut_and_neither_its_text_nor_its_targets_travel(tmp_path):
    options = loftnn.PlanOptions(cluster=weak_rank_with_data(tmp_path))

    @on_ranks(2)
    def _(rank):
        task, sent, send = build(models.gpt2), [], Link._queue
        twin = copy.deepcopy(task.model)
        Link._queue = lambda link, stamp, data, *rest: (
            sent.append(data.numpy().tobytes()),
            send(link, stamp, data, *rest),
        )
        with local_trainer(task, None if rank else (task.inputs, task.targets), options) as trainer:
            assert [stage.ranks for stage in trainer.plan.stages] == [(0,), (1,), (0,)]
            if rank:
                return trainer.follow()
            check_step(task, trainer, twin)
        rows = [row.numpy().tobytes() for row in (*task.inputs["input_ids"], *task.targets)]
        assert sent and not any(row in message for row in rows for message in sent)


def test_a_plan_that_has_to_move_the_targets_comes_with_a_warning(tmp_path):
    options = loftnn.PlanOptions(cluster=weak_rank_with_data(tmp_path), parallelism="pipeline")

    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        with pytest.warns(UserWarning, match="the targets travel to rank 1"):
            local_trainer(task, None if rank else (task.inputs, task.targets), options).close()


def test_a_planners_plan_that_would_move_inputs_is_refused():
    @on_ranks(2)
    def _(rank):
        for cut, ranks, reason in [(4, [1, 0], "not on exactly rank 0"), (2, [0, 1], "layer 2")]:
            task = build(lambda rows: replace(models.mlp(rows), model=LateSkip()))
            plan = Plan([Stage(0, ranks[:1]), Stage(cut, ranks[1:])], predicted_step_seconds=1)
            with pytest.raises(loftnn.PlanError, match=f"would move inputs.*{reason}"):
                local_trainer(task, None if rank else (task.inputs, task.targets), plan)


def test_a_follower_outlives_a_call_that_had_failed_before_it_heard_of_it():
    @on_ranks(2)
    def _(rank):
        task = models.build(models.mlp)
        sample, plan = None if rank else (task.inputs, task.targets), plan_of([3], [[1], [1]], 1)
        trainer = loftnn.Trainer(
            task.model, task.loss_fn, sgd, sample=sample, plan=plan, data="local"
        )
        if rank:
            transport = trainer._engine.job.transport
            failures, call = transport.mailbox._failures, transport.calls
            transport.mailbox.wait(call + 3, 0, "the failure", lambda: call + 1 in failures)
            trainer.follow()
        else:
            with pytest.raises(loftnn.LoftError, match="scheduler"):
                trainer.step_scheduler()
            trainer.step(*sample)
        assert trainer.steps == 1
