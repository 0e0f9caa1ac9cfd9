"""How ranks meet, and what they say if they cannot."""

import logging
import os
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, wait_for_file
from threads import on_threads
from tiers import long, slow
from unbroken import assert_unbroken, new_trainer, pipeline, train

import loftnn
from loftnn import ProcessConfiguration, Recovery
from loftnn.comm import addresses
from loftnn.comm.all_reduce import all_reduce
from loftnn.comm.job import Job
from loftnn.comm.rendezvous import Rendezvous
from loftnn.comm.summand import Summand
from loftnn.comm.torch_store import job_store
from loftnn.errors import InputError
from loftnn.net import dialling

TOKEN = "0123456789abcdef" * 4


def new_job():
    return Job(ProcessConfiguration.from_env(), torch.device("cpu"))


@pytest.mark.faults
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("recovery", [None, pytest.param(Recovery(), marks=pytest.mark.slow)])
def test_a_rank_that_restarts_while_the_job_gathers_takes_its_place(
    tmp_path, carrier, victim, recovery
):
    @on_ranks(3, restarting=[victim])
    def _(rank):
        def die_once_heard(rendezvous, peer, note):
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        if rank == victim and (tmp_path / "died").exists():
            (tmp_path / "back").touch()
        elif rank == victim:
            Rendezvous.on_note = die_once_heard
        elif rank == 2:
            wait_for_file(tmp_path / "back")
        with new_trainer(pipeline(3), recovery=recovery) as trainer:
            assert_unbroken(trainer, train(trainer, 2))


def test_ranks_of_different_versions_name_both(carrier):
    @on_ranks(2)
    def _(rank):
        dialling.VERSION = f"{rank + 1}.0"
        with pytest.raises(InputError, match=r"Rank . runs LoftNN .\.0, and rank . runs .\.0"):
            new_job()


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_rank_of_the_first_release_is_named(tmp_path, earlier):
    @on_ranks(2)
    def _(rank):
        if rank == earlier:
            while (store := job_store(ProcessConfiguration.from_env())) is None:
                time.sleep(0.01)
            store.add(f"loftnn/meetings/{rank}", 1)  # as that release begins
            return wait_for_file(tmp_path / "told")
        with pytest.raises(InputError, match=rf"protocol 4\), and rank {earlier} runs 0\.1\.0"):
            new_job()
        (tmp_path / "told").touch()


def test_a_master_port_from_which_the_same_port_follows_works():
    def is_free(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    port = next(p for p in range(20000, 29000) if p == 20000 + 131 * p % 9000 and is_free(p))

    @on_ranks(2, MASTER_PORT=str(port))
    def _(rank):
        with new_trainer(pipeline(2), recovery=Recovery()) as trainer:
            assert_unbroken(trainer, train(trainer, 2))


@pytest.mark.parametrize(
    ("token", "message"),
    [(TOKEN[::-1], "Rank 0 does not accept the token of rank 1"), (None, "rank 1 has none")],
    ids=["another", "none"],
)
def test_a_rank_with_the_wrong_token_is_told_and_may_try_again(token, message):
    @on_ranks(2, LOFTNN_TOKEN=TOKEN)
    def _(rank):
        if rank:
            os.environ.update(LOFTNN_TOKEN=token) if token else os.environ.pop("LOFTNN_TOKEN")
            with pytest.raises(InputError, match=message) as caught:
                new_job()
            assert TOKEN not in str(caught.value) and TOKEN[::-1] not in str(caught.value)
            os.environ["LOFTNN_TOKEN"] = TOKEN
        assert new_job().global_ranks == [0, 1]


@pytest.mark.parametrize("token", ["", "secret", " " * 40])
def test_a_short_token_is_refused(monkeypatch, token):
    monkeypatch.setenv("LOFTNN_TOKEN", token)
    with pytest.raises(InputError, match="needs 32 or more"):
        new_trainer()


def test_ranks_with_different_world_sizes_name_both(carrier):
    @on_ranks(2)
    def _(rank):
        os.environ["WORLD_SIZE"] = str(2 + rank)
        with pytest.raises(InputError, match="WORLD_SIZE of 2, and rank 1 has 3"):
            new_job()


def test_with_a_token_what_needs_torch_s_groups_is_refused_by_name():
    @on_ranks(2, LOFTNN_TOKEN=TOKEN)
    def _(rank):
        process, model = ProcessConfiguration.from_env(), torch.nn.Linear(1, 1)
        nccl = ProcessConfiguration(rank, rank, 2, "nccl")
        for name, attempt in {
            "all_reduce='backend'": lambda: loftnn.DataParallel(
                model, process, all_reduce="backend"
            ),
            "backend='nccl'": lambda: loftnn.DataParallel(model, nccl),
            "ParallelContext": loftnn.ParallelContext.from_torch,
            "The strategy 'ddp'": loftnn.strategies.TorchDDPStrategy().init,
        }.items():
            with pytest.raises(loftnn.LoftError, match=f"{name} needs a process group"):
                attempt()
        (strategy := loftnn.strategies.LoftStrategy()).init()
        net, *_ = strategy.distributed(model, torch.optim.SGD(model.parameters()))
        (net(torch.ones(1, 1)).sum() * rank).backward()
        assert model.bias.grad.item() == 0.5
        strategy.clean_up()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(InputError, match="do not call torch.distributed.init_process_group"):
            new_job()


def test_jobs_that_overlap_share_a_port_and_leave_it_when_the_last_ends(carrier):
    @on_ranks(2)
    def _(rank):
        for _ in range(2):
            first, second = new_job(), new_job()
            assert first.rendezvous is second.rendezvous
            first.transport.barrier("one"), second.leave(), first.transport.barrier("two")
            first.leave()
            assert "loftnn-network" not in [thread.name for thread in threading.enumerate()]


def test_a_job_without_a_token_that_listens_beyond_loopback_says_so_once(monkeypatch, caplog):
    hosts = []
    monkeypatch.setattr(addresses, "Node", lambda rank, address, *_: hosts.append(address[0]))
    monkeypatch.setattr(addresses, "route_to", lambda host: host)
    addresses._warn_of_open_ports.cache_clear()
    for master, count in (("127.0.0.1", 0), ("10.0.0.1", 1), ("10.0.0.1", 1)):
        monkeypatch.setenv("MASTER_ADDR", master)
        with caplog.at_level(logging.WARNING):
            addresses.open_node(ProcessConfiguration(0, 0, 2), None, "")
        assert hosts[-1] == master and caplog.text.count("has no token") == count


def test_a_busy_rank_is_not_probed_again_while_its_answer_is_due(carrier):
    probes = []

    def prepare(nodes):
        first, second = (node.reactor for node in nodes)
        first.soon(time.sleep, 1.5)
        probe = second.probe
        second.probe = lambda *args, **options: (probes.append(1), probe(*args, **options))

    assert max(on_threads(2, lambda _: len(probes), prepare=prepare)) < 8  # else ten a second


@pytest.mark.parametrize("count", [slow(16), long(64)])
def test_many_ranks_meet_and_sum_their_gradients(carrier, count):
    def step(transport):
        weight = torch.ones(64, requires_grad=True)
        (weight * transport.rank).sum().backward()
        with transport.call("a step") as call:
            all_reduce(call, [[rank] for rank in call.ranks], "sum", Summand(weight.grad))
            call.exchange()
        return set(weight.grad.tolist())

    assert on_threads(count, step, timeout_seconds=120) == [{sum(range(count))}] * count


def test_nodes_of_torchrun_whose_restart_counts_differ_meet():
    @on_ranks(2)
    def _(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        new_job()
        dist.barrier()
