"""When one rank fails, every rank learns which and why."""

import os
import signal
import threading
import time

import models
import pytest
import torch
import torch.distributed as dist
from models import build
from ranks import barrier, on_ranks
from reference import (
    plan_of,
    trainer_for,
    wrapper_for,
)
from tiers import slow

import loftnn
from loftnn.comm.mailbox import Mailbox
from loftnn.errors import RankFailedError
from loftnn.net.link import Link


def test_a_loss_that_raises_on_one_rank_fails_the_step_everywhere_without_a_trace():
    @on_ranks(4)
    def results(rank):
        def run(failing):
            task, calls = build(models.mlp, 16, dropout=0.3), []
            task.model.insert(1, torch.nn.BatchNorm1d(8).double())
            loss_fn = task.loss_fn

            def flaky(outputs, targets):
                calls.append(1)
                if failing and rank == 3 and len(calls) == 4:
                    raise KeyError("no such label")
                return loss_fn(outputs, targets)

            task.loss_fn = flaky
            net = wrapper_for(task, [3, 5], [[1], [1], [1, 1]], 2)
            net(task.inputs, task.targets)
            if failing:
                expected = KeyError if rank == 3 else RankFailedError
                text = "no such label" if rank == 3 else "Rank 3 failed with KeyError: 'no such"
                with pytest.raises(expected, match=text):
                    net(task.inputs, task.targets)
            net(task.inputs, task.targets)
            return net.state_dict(), [parameter.grad for parameter in net.parameters()]

        torch.testing.assert_close(run(failing=True), run(failing=False), rtol=0, atol=0)


@pytest.mark.parametrize("victim", [slow(0), 1, slow(3)])
@pytest.mark.faults
def test_a_rank_killed_in_mid_transfer_ends_the_others_and_is_named(carrier, victim):
    @on_ranks(4, dying=[victim])
    def ends(rank):
        layers = [torch.nn.Linear(6, 6), *(torch.nn.Tanh() for _ in range(3))]
        inputs = torch.randn(4, 250_000, 6)  # a piece is more than a link takes at once
        task = models.Task(
            torch.nn.Sequential(*layers), inputs, inputs[:, 0], lambda o, _: o.mean()
        )
        trainer = trainer_for(task, plan_of([1, 2, 3], [[1]] * 4, 2))
        barrier(trainer)  # so that none is still building
        if rank == victim:
            take = Link._take

            def die_after_a_frame(*args):
                take(*args)
                os.kill(os.getpid(), signal.SIGKILL)

            Link._take = die_after_a_frame
        with pytest.raises(loftnn.PeerLostError, match=f"Rank {victim} died"):
            trainer.step(task.inputs, task.targets)
        with pytest.raises(loftnn.PeerLostError, match=f"Rank {victim} died"):
            trainer.step(task.inputs, task.targets)


@pytest.mark.faults
def test_a_forked_worker_does_not_hide_the_death_of_its_rank(carrier, tmp_path):
    @on_ranks(2, dying=[1], TIMEOUT_SECONDS="30")
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([], [[1, 1]], 1))
        if rank == 1 and not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        if rank == 1:
            (tmp_path / "pid").write_text(str(worker))
            trainer.evaluate(task.inputs, task.targets)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            with pytest.raises(loftnn.PeerLostError, match="Rank 1 died"):
                for _ in range(2):  # it may die before its last word of the first has left
                    trainer.evaluate(task.inputs, task.targets)
        finally:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


@pytest.mark.faults
def test_ctrl_c_on_one_rank_ends_the_others(carrier):
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            task.model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGINT))
        trainer = trainer_for(task, plan_of([2, 4], [[1]] * 3, 2))
        expected = KeyboardInterrupt if rank == 0 else loftnn.PeerLostError
        with pytest.raises(expected, match="Rank 0 was interrupted" if rank else None):
            trainer.step(task.inputs, task.targets)


def test_a_rank_whose_backward_raises_exits_while_a_sum_is_under_way():
    @on_ranks(2, TIMEOUT_SECONDS="600")
    def _(rank):
        model = torch.nn.Sequential(torch.nn.Linear(2, 1100), torch.nn.Linear(1100, 1100))
        net = loftnn.DataParallel(model, loftnn.ProcessConfiguration.from_env(), all_reduce="ring")
        net(torch.ones(2)).sum().backward()
        if rank == 1:
            model[0].weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                net(torch.ones(2)).sum().backward()
        else:
            with pytest.raises(RuntimeError, match="peer"):
                dist.barrier()


@pytest.mark.parametrize("late_seconds", [0, 0.5])
def test_after_a_backward_pass_that_fails_in_mid_sum_the_next_one_is_right(late_seconds):
    @on_ranks(2)
    def _(rank):
        model = torch.nn.Sequential(torch.nn.Linear(2, 1100), torch.nn.Linear(1100, 1100))
        net = loftnn.DataParallel(model, loftnn.ProcessConfiguration.from_env())
        net(torch.ones(1, 2)).sum().backward()
        hook = model[0].weight.register_hook(lambda _: 1 / (1 - rank) and None)
        time.sleep(late_seconds * (1 - rank))  # rank 0 hears of the failure before its own sum
        with pytest.raises(ZeroDivisionError if rank else loftnn.LoftError):
            net(torch.ones(1, 2)).sum().backward()
        hook.remove()
        net.zero_grad()
        (net(torch.ones(1, 2)).sum() * rank).backward()
        assert model[1].bias.grad.tolist() == [0.5] * 1100


def test_samples_whose_gradients_one_rank_dropped_do_not_count():
    @on_ranks(2)
    def _(rank):
        net = loftnn.DataParallel(torch.nn.Linear(1, 1), loftnn.ProcessConfiguration.from_env())
        with net.no_sync():
            net(torch.ones(1 + 4 * rank, 1)).mean().backward()
        net.zero_grad()
        (net(torch.ones(1, 1)).mean() * rank).backward()
        assert net.module.bias.grad.item() == 0.5


@pytest.mark.faults
def test_a_rank_that_leaves_early_is_named(carrier):
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([2, 4], [[1]] * 3, 2))
        trainer.step(task.inputs, task.targets)
        if rank != 1:
            with pytest.raises(loftnn.PeerLostError, match="Rank 1 left while rank . still needed"):
                trainer.step(task.inputs, task.targets)


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.faults
def test_a_rank_that_never_arrives_is_named(carrier, absent):
    @on_ranks(3, absent=[absent], TIMEOUT_SECONDS="2")
    def _(rank):
        with pytest.raises(loftnn.PeerLostError, match=f"Rank {absent} (of 3 )?did not arrive"):
            trainer_for(build(models.mlp), None)


@pytest.mark.faults
def test_without_recovery_a_silent_rank_is_named_at_the_timeout(carrier, tmp_path):
    @on_ranks(2, dying=[1], TIMEOUT_SECONDS="4")
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([], [[1, 1]], 1))
        (tmp_path / str(rank)).write_text(str(os.getpid()))
        with pytest.raises(loftnn.PeerLostError, match="Rank 1 has been silent to rank 0 for 4 s"):
            barrier(trainer)  # rank 1 may stop before its last message of a call has left
            if rank:
                os.kill(os.getpid(), signal.SIGSTOP)
            trainer.step(task.inputs, task.targets)
        os.kill(int((tmp_path / "1").read_text()), signal.SIGKILL)


def test_a_call_that_another_rank_has_ended_still_ends_after_that_rank_s_next_one_fails():
    mailbox = Mailbox(0, 60, [0, 1, 2])
    mailbox.fail(2, "PlanError", "no plan"), mailbox.fail(None, "PeerLostError", "no plan")

    def arrive_late():
        while not (mailbox.waiting or done.is_set()):
            time.sleep(0.001)
        mailbox.put(1, 2, "summary", "late")

    done = threading.Event()
    threading.Thread(target=arrive_late).start()
    try:
        assert mailbox.take(1, 2, "summary") == "late"
    finally:
        done.set()
    with pytest.raises(loftnn.PlanError):
        mailbox.check(2)
