"""When one rank fails, every rank learns which and why."""

import copy
import os
import signal
import socket
import struct
import time

import models
import psutil
import pytest
import torch
import torch.distributed as dist
from models import build
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_step,
    plan_of,
    prepare,
    trainer_for,
    wrapper_for,
)

import loftnn
from loftnn.errors import InputError, RankFailedError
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


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_rank_killed_in_mid_transfer_ends_the_others_and_is_named(victim):
    @on_ranks(4, dying=[victim])
    def ends(rank):
        layers = [torch.nn.Linear(6, 6), *(torch.nn.Tanh() for _ in range(3))]
        inputs = torch.randn(4, 500_000, 6)
        task = models.Task(
            torch.nn.Sequential(*layers), inputs, inputs[:, 0], lambda o, _: o.mean()
        )
        trainer = trainer_for(task, plan_of([1, 2, 3], [[1]] * 4, 2))
        dist.barrier()  # so that none is still building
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


def test_a_forked_worker_does_not_hide_the_death_of_its_rank():
    @on_ranks(2, dying=[1], TIMEOUT_SECONDS="30")
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([], [[1, 1]], 1))
        pids = [None, None]
        if rank == 1 and not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        dist.all_gather_object(pids, worker if rank == 1 else None)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            with pytest.raises(loftnn.PeerLostError, match="Rank 1 died"):
                trainer.evaluate(task.inputs, task.targets)
        finally:
            os.kill(pids[1], signal.SIGKILL)


def test_ctrl_c_on_one_rank_ends_the_others():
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


def test_a_rank_that_leaves_early_is_named():
    @on_ranks(3)
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([2, 4], [[1]] * 3, 2))
        trainer.step(task.inputs, task.targets)
        if rank != 1:
            with pytest.raises(loftnn.PeerLostError, match="Rank 1 left while rank . still needed"):
                trainer.step(task.inputs, task.targets)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_arrives_is_named(absent):
    @on_ranks(3, absent=[absent], TIMEOUT_SECONDS="2")
    def _(rank):
        with pytest.raises(loftnn.PeerLostError, match=f"Rank {absent} (of 3 )?did not arrive"):
            trainer_for(build(models.mlp), None)


def test_a_bad_plan_is_an_error_on_every_rank_before_any_transfer():
    @on_ranks(3)
    def results(rank):
        task, sends, send = build(models.gpt), [], Link.send
        twin = copy.deepcopy(task.model)
        config = loftnn.HybridPipelineConfiguration("ecs", 2, task.inputs[:4], task.loss_fn)
        net = loftnn.HybridPipelineParallel(
            task.model, loftnn.ProcessConfiguration.from_env(), config
        )
        Link.send = lambda *args: sends.append(1) or send(*args)
        one_each = [{0: 4}, {1: 4}, {2: 4}]
        for arguments, message in [
            (([5, 25], [1, 2], one_each), "no layer 25.*from 1 to 24"),
            (([9, 5], [1, 2], one_each), "layer 9, layer 5.*rising split points from 1 to 24"),
            (([-1, 5], [1, 2], one_each), "whole number of 0 or more, not -1"),
            ((["block.1", 20], [1, 2], one_each), "no module 'block.1'. Did you mean 'blocks.1'"),
            (([1, 2, 3], [1, 2, 3], one_each), "4 stages.*3 ranks. Give at most 2"),
            (([5], [3], one_each[:2]), "rising ranks from 1 to 2"),
            (([5], [2], one_each[:2]), r"that stage has the ranks \[0, 1\]"),
            (([5], [2], [{0: 4, 1: 0}, {2: 4}]), "Rank 1 has a share of 0.*leave it out"),
            (([5, 9], [1, 2], one_each, [1.0]), "budgets has 1 entries"),
            (([5, 9], [1, 2], one_each, [1.0, 2, 0]), "budget of 2.*from 0 to 1"),
        ]:
            with pytest.raises(loftnn.PlanError, match=message):
                net.prepare_schedule(*arguments)
        with pytest.raises(InputError, match="differ in the plan"):
            prepare(net, [5 + rank], [[1, 1], [1]])
        assert not sends
        prepare(net, [5], [[1, 1], [1]])
        net(task.inputs, task.targets)
        backward(task, twin)
        return assert_same_gradients(net.named_parameters(), twin)

    assert_covered(results)


def test_bad_batches_and_losses_say_what_would_work():
    @on_ranks(2)
    def _(rank):
        task = build(models.mlp)
        losses = [task.loss_fn]
        task.loss_fn = lambda outputs, targets: losses[-1](outputs, targets)
        trainer = trainer_for(task, plan_of([2], [[1], [1]], 2))
        for inputs, targets, message in [
            (task.inputs.numpy(), task.targets, "ndarray without a tensor"),
            (task.inputs[:0], task.targets[:0], "batch is empty"),
            (task.inputs, task.targets[:5], "8 rows, but no target tensor has"),
            (task.inputs.clone().requires_grad_(), task.targets, "requires a gradient"),
            (task.inputs[:, :5], task.targets, "cannot be multiplied.*\n.*takes these inputs"),
        ]:
            with pytest.raises(loftnn.LoftError, match=message):
                trainer.step(inputs, targets)
        for loss_fn, message in [
            (lambda o, _: o.mean(1), r"returned shape \[4\]"),
            (lambda o, _: o.mean().detach(), "no trainable parameter"),
            (lambda o, _: o.mean() + task.model[0].weight.sum(), "another stage holds"),
        ]:
            losses.append(loss_fn)
            with pytest.raises(InputError, match=message):
                trainer.step(task.inputs, task.targets)
        assert trainer.steps == 0
        trainer.close()
        with pytest.raises(loftnn.LoftError, match="closed"):
            trainer.step(task.inputs, task.targets)


def test_a_plan_for_more_ranks_than_there_are_is_refused():
    @on_ranks(2)
    def _(rank):
        with pytest.raises(loftnn.PlanError, match="uses rank 2.*ranks 0 to 1"):
            trainer_for(build(models.mlp), plan_of([2, 4], [[1]] * 3, 2))


def test_a_local_job_listens_on_loopback_and_junk_on_its_ports_changes_nothing():
    def framed(body):
        return struct.pack("<IQ", len(body), 0) + body

    junk = [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 64, b"\xff" * 12]
    junk += map(framed, [b"[]", b"[" * 500, b'{"rank":0,"token":"x","life":"y"}', b'{"token":1}'])

    @on_ranks(2)
    def _(rank):
        task, idle = build(models.mlp), []
        twin = copy.deepcopy(task.model)
        with trainer_for(task, plan_of([2], [[1], [1]], 2), recovery=loftnn.Recovery()) as trainer:
            check_step(task, trainer, twin)
            found = psutil.Process().net_connections()
            addresses = [entry.laddr for entry in found if entry.status == psutil.CONN_LISTEN]
            assert len(addresses) >= 3 and {address.ip for address in addresses} == {"127.0.0.1"}
            for address in addresses:
                idle.append(socket.create_connection(address))
                for message in junk:
                    with socket.create_connection(address) as stray:
                        stray.sendall(message)
            for _ in range(3):
                check_step(task, trainer, twin)
            assert trainer.ranks == [0, 1]


def test_without_recovery_a_silent_rank_is_named_at_the_timeout(tmp_path):
    @on_ranks(2, dying=[1], TIMEOUT_SECONDS="4")
    def _(rank):
        task = build(models.mlp)
        trainer = trainer_for(task, plan_of([], [[1, 1]], 1))
        (tmp_path / str(rank)).write_text(str(os.getpid()))
        dist.barrier()  # its last message to a rank that still builds may not have left yet
        if rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(loftnn.PeerLostError, match="Rank 1 has been silent to rank 0 for 4 s"):
            trainer.step(task.inputs, task.targets)
        os.kill(int((tmp_path / "1").read_text()), signal.SIGKILL)
